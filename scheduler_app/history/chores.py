"""What the scheduler does for the history, every few seconds."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from channels.db import database_sync_to_async
from django.utils import timezone

from scheduler_app import notify
from scheduler_app.history import alerts, runs, schedules
from scheduler_app.models import Coordinator, Message
from scheduler_app.models.coordinators import this_host

# These have their own thread, since reading a long run's samples must not hold up training.
in_own_thread = partial(
    database_sync_to_async, thread_sensitive=False, executor=ThreadPoolExecutor(1, "history")
)


async def record_results() -> None:
    # At shutdown the outbox may have been sent for the last time already, so send it again.
    if await in_own_thread(_record_and_find_messages)():
        await notify.chore()


def _record_and_find_messages() -> bool:
    runs.record_finished(runs.unrecorded())
    alerts.announce()
    return Message.objects.filter(tries=0).exists()


@in_own_thread
def fire_schedules() -> None:
    # Only a scheduler may do it: `train` would never run what it queued, and lacks the server's environment.
    if Coordinator.objects.filter(host=this_host(), pid=os.getpid(), takes_queue=True).exists():
        schedules.fire_due(timezone.now())
