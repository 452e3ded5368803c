"""Releases the runs of dead coordinators while a web server is up, so that no request has to."""

import asyncio
import contextvars
import logging
from typing import Any

from dashboard.consumers import query
from scheduler_app import actions

SWEEP_SECONDS = 2.0
logger = logging.getLogger(__name__)
_task: asyncio.Task[None] | None = None


def start() -> asyncio.Task[None]:
    """The process has one sweeper, however often this is called."""
    global _task
    if _task is None or _task.done():
        _task = asyncio.create_task(_sweep(), name="sweeper", context=contextvars.Context())
    return _task


def with_sweeper(application: Any) -> Any:
    """Daphne tells an application nothing when it starts, so without `serve` the first connection does."""

    async def started(scope: Any, receive: Any, send: Any) -> None:
        start()
        await application(scope, receive, send)

    return started


async def _sweep() -> None:
    reported = ""
    while True:
        try:
            await query(actions.release_abandoned)
            reported = ""
        except Exception as error:  # the database may be back, or the disk have room, by the next sweep
            if reported != (reported := str(error)):
                logger.warning("Could not release the runs of coordinators that are gone: %s", error)
        await asyncio.sleep(SWEEP_SECONDS)
