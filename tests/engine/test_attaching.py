"""The decisions about scripts that an earlier coordinator has left past their training."""

from scheduler_app.engine.core import commands, events
from scheduler_app.engine.core.data_plans import Shares
from scheduler_app.engine.core.in_step import InStep
from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.core.schedule import Length
from scheduler_app.engine.core.situation import Policy, Situation
from scheduler_app.engine.core.state import RunState


def test_the_run_waits_for_a_worker_that_is_slower_to_attach():
    length = Length(rounds=1, local_steps=2, is_open=True)
    run = Situation(Policy(length, nodes=2, min_nodes=1, max_restarts=3, node_wait=60, resumes=True))
    shares = Shares(run)
    state = RunState(run, InStep(run, shares), shares)

    def finishes_with(*told):
        return any(
            isinstance(command, commands.Finish) for event in told for command in state.handle(event, 0)
        )

    assert not finishes_with(
        events.TimePassed(),
        events.ModelLoaded(Progress(), 1),
        events.ScriptPastTraining(0),
        events.ScriptEnded(0),
    )
    assert finishes_with(events.ScriptPastTraining(1), events.ScriptEnded(1))
