"""The engine's front door.

This module does not import torch, so workers start up while the coordinator is still doing that.
"""

import asyncio

from scheduler_app.engine.assignment import Assignment
from scheduler_app.engine.clock import AwakeClock
from scheduler_app.engine.crew import Crew
from scheduler_app.engine.ports import Placer, Recorder
from scheduler_app.engine.tasks import alongside, uninterrupted
from scheduler_app.wire.imports import import_quickly


async def train(assignment: Assignment, placer: Placer, recorder: Recorder) -> str:
    """Returns a closing message or raises RunFailed. Even if cancelled, it checkpoints and ends workers."""
    clock = AwakeClock()
    crew = Crew(assignment, placer, recorder, clock)
    ending = "KILLED"
    try:
        ranks = range(assignment.settings.nodes)
        message = await alongside(_conduct(crew), clock.keep_running(), *map(crew.keep, ranks))
        ending = "FINISHED"
        return message
    finally:
        await uninterrupted(crew.dismiss_all(ending))


async def load_engine() -> None:
    await asyncio.to_thread(import_quickly, "scheduler_app.engine.attempt")


async def _conduct(crew: Crew) -> str:
    await load_engine()
    from scheduler_app.engine.attempt import conduct

    return await conduct(crew)
