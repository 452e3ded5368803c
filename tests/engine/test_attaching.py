"""The decisions about scripts that an earlier coordinator has left past their training."""

from scheduler_app.engine.core import vocabulary as v
from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.core.schedule import Length
from scheduler_app.engine.core.script_state import ScriptState
from scheduler_app.engine.core.state import Policy


def test_the_run_waits_for_a_worker_that_is_slower_to_attach():
    length = Length(rounds=1, local_steps=2, is_open=True)
    state = ScriptState(Policy(length, nodes=2, min_nodes=1, max_restarts=3, node_wait=60, resumes=True))

    def finishes_with(*events):
        return any(isinstance(command, v.Finish) for event in events for command in state.handle(event, 0))

    assert not finishes_with(
        v.TimePassed(), v.ModelLoaded(Progress(), 1), v.ScriptPastTraining(0), v.ScriptEnded(0)
    )
    assert finishes_with(v.ScriptPastTraining(1), v.ScriptEnded(1))
