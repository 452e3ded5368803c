"""The engine's one entry."""

from scheduler_app.engine.core.data_plans import Leases
from scheduler_app.engine.core.failures import MergerLost
from scheduler_app.engine.core.hurrying import Hurrying
from scheduler_app.engine.core.situation import Situation
from scheduler_app.engine.core.state import RunState
from scheduler_app.engine.driver import Driver
from scheduler_app.engine.policy import policy_of
from scheduler_app.engine.ports import Assignment, Placer, Recorder
from scheduler_app.engine.script_driver import ScriptDriver, StartingOver
from scheduler_app.errors import RunFailed


async def train(assignment: Assignment, placer: Placer, recorder: Recorder) -> str:
    """Returns a closing message or raises RunFailed. Even if cancelled, it checkpoints and ends workers."""
    driver = _driver_for(assignment, placer, recorder)
    try:
        while True:
            try:
                return await driver.run()
            except StartingOver as starting_over:
                assert isinstance(driver, ScriptDriver)
                driver = await driver.successor(starting_over.lender)
            except MergerLost as loss:
                driver = _driver_for(driver.assignment_after(loss), placer, recorder)
    except OSError as error:
        raise RunFailed.full_disk(assignment.folder, error.strerror or error) from None


def _driver_for(assignment: Assignment, placer: Placer, recorder: Recorder) -> Driver:
    run = Situation(policy_of(assignment))
    if assignment.settings.is_script:
        return ScriptDriver(assignment, placer, recorder, run)
    leases = Leases(run)
    return Driver(assignment, placer, recorder, RunState(run, Hurrying(run, leases), leases))
