"""The engine's one entry."""

from scheduler_app.engine.driver import Driver
from scheduler_app.engine.ports import Assignment, Placer, Recorder
from scheduler_app.engine.script_driver import ScriptDriver, StartingOver
from scheduler_app.errors import RunFailed


async def train(assignment: Assignment, placer: Placer, recorder: Recorder) -> str:
    """Returns a closing message or raises RunFailed. Even if cancelled, it checkpoints and ends workers."""
    try:
        if not assignment.settings.is_script:
            return await Driver(assignment, placer, recorder).run()
        driver = ScriptDriver(assignment, placer, recorder)
        while True:
            try:
                return await driver.run()
            except StartingOver as starting_over:
                driver = await driver.successor(starting_over.lender)
    except OSError as error:
        raise RunFailed.full_disk(assignment.folder, error.strerror or error) from None
