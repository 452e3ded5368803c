import time

import pytest

from scheduler_app.models import JobRun
from scheduler_app.reports.run.safekeeping import safekeeping_facts


@pytest.mark.parametrize(
    ("state", "pointer", "shown"),
    [
        ("RUNNING", {"steps": 1200, "at": -9000}, "step 1,200, 2h old"),
        ("FINISHED", {"steps": 1200, "at": -9000}, "step 1,200"),
        ("RUNNING", {"steps": 1200}, "step 1,200"),
        ("RUNNING", {}, "round 2"),
    ],
)
def test_the_newest_checkpoint_is_shown_with_what_its_release_stored(state, pointer, shown):
    pointer = pointer | ({"at": time.time() + pointer["at"]} if "at" in pointer else {})
    checkpoints = [{"rounds": 3} | pointer, {"rounds": 2, "steps": 800, "at": 0}]
    run = JobRun(state=state, settings={"backend": "vast"}, rounds_done=5, checkpoints=checkpoints)

    assert safekeeping_facts(run) == {"Merged on": "the coordinator", "Checkpoint": shown}
