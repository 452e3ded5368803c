"""What the scheduler does for the history, every few seconds."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from django.db import connection
from django.utils import timezone

from scheduler_app import notify
from scheduler_app.history import news, runs, schedules
from scheduler_app.models import Coordinator, Message
from scheduler_app.models.coordinators import this_host

Answer = TypeVar("Answer")

# Not the runner's: reading a long run's samples must not hold up the runs that are training.
_thread = ThreadPoolExecutor(1, thread_name_prefix="history")


async def record_results() -> None:
    def work() -> bool:
        runs.record_finished(runs.unrecorded())
        news.announce()
        return Message.objects.filter(tries=0).exists()

    # On the way out, the outbox may have had its last turn already.
    if await _in_thread(work):
        await notify.chore()


async def fire_schedules() -> None:
    def work() -> None:
        # A `train` would queue what it never runs, and has not the server's environment.
        if Coordinator.objects.filter(host=this_host(), pid=os.getpid(), takes_queue=True).exists():
            schedules.fire_due(timezone.now())

    await _in_thread(work)


async def _in_thread(work: Callable[[], Answer]) -> Answer:
    def run() -> Answer:
        try:
            return work()
        finally:
            connection.close()

    return await asyncio.get_running_loop().run_in_executor(_thread, run)
