"""A run that kills its scheduler is found out, and the others go on."""

import signal

import pytest

from scheduler_app import actions
from scheduler_app.models import Coordinator, JobRun
from scheduler_app.runner import claims
from scheduler_app.runner.batch import Batch
from tests.support import until
from tests.training import source, tools

pytestmark = pytest.mark.usefixtures("transactional_db")


def test_the_culprit_fails_and_the_run_beside_it_finishes(spawn, write_job, tmp_path):
    killing = """
        def make_model():
            wait_for("pid")
            os.kill(int((SCRATCH / "pid").read_text()), signal.SIGKILL)
            wait_for("never")
    """
    held = 'def lr_scale(progress): wait_for("go"); return 1'
    for name, code in (("innocent.py", held), ("culprit.py", killing)):
        job = actions.snapshot(write_job(source(tools(tmp_path), code), name))
        actions.submit(job, {"nodes": 1, "rounds": 2, "local_steps": 1})
    innocent, culprit = JobRun.objects.all()

    for death in range(3):
        if death == 2:  # so far it has saved no round either, and is as much a suspect
            (tmp_path / "go").touch()
        (tmp_path / "pid").unlink(missing_ok=True)
        scheduler = spawn("scheduler")
        awaited = JobRun.objects.filter(pk=innocent.pk, state="FINISHED" if death == 2 else "RUNNING")
        until(awaited.exists)
        (tmp_path / "next").write_text(str(scheduler.pid))
        (tmp_path / "next").rename(tmp_path / "pid")
        assert scheduler.wait(120) == -signal.SIGKILL
        actions.release_abandoned()

    culprit.refresh_from_db()
    assert (culprit.state, culprit.reason, culprit.attempt) == ("FAILED", "system_error", 3)
    assert "died 3 times in a row" in culprit.message


@pytest.mark.parametrize("count", [1, 2, 9])
@pytest.mark.parametrize("place", [0, -1])
def test_no_other_run_is_blamed_however_slowly_they_save_rounds(write_job, count, place):
    job = actions.snapshot(write_job())
    runs = [actions.submit(job, {"nodes": 1}).runs.get() for _ in range(count)]
    culprit = runs[place]

    for _ in range(8):
        scheduler = Coordinator.objects.create(host="far", pid=1, process_start="1", takes_queue=True)
        # Innocent runs save a round only where the culprit is not running to cut them short.
        while list(claims.claim_share(scheduler)) and not scheduler.runs.filter(pk=culprit.pk):
            for run in scheduler.runs.all():
                Batch(run={"checkpoints": [{"rounds": run.rounds_saved + 1}]}).write(run)
        if not scheduler.runs.filter(pk=culprit.pk):
            break
        Coordinator.objects.update(lease_until="2020-01-01T00:00Z")
        actions.release_abandoned()

    assert list(JobRun.objects.filter(state="FAILED")) == [culprit]
    assert JobRun.objects.filter(state="STARTING").count() == count - 1
