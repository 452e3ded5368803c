"""Messages to people, by e-mail or webhook. `post` stores one, and the scheduler's `chore` sends it."""

from concurrent.futures import ThreadPoolExecutor

from channels.db import database_sync_to_async

from scheduler_app.notify.endings import announce_endings
from scheduler_app.notify.outbox import deliver_due, post

__all__ = ["chore", "post", "send_messages"]


def send_messages() -> None:
    announce_endings()
    deliver_due()


# Sending blocks, so it has its own thread. With only one, the last pass waits for any that is under way.
chore = database_sync_to_async(
    send_messages, thread_sensitive=False, executor=ThreadPoolExecutor(1, "notify")
)
