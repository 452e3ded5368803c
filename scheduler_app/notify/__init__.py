"""Messages to people, by e-mail or webhook. `post` stores one, and the scheduler's `chore` sends it."""

from concurrent.futures import ThreadPoolExecutor

from channels.db import database_sync_to_async

from scheduler_app.notify.endings import announce_endings
from scheduler_app.notify.outbox import deliver_due, post

__all__ = ["chore", "post", "send_news"]


def send_news() -> None:
    announce_endings()
    deliver_due()


# A thread of its own, because sending blocks; and only one, so that the last pass waits for one under way.
chore = database_sync_to_async(send_news, thread_sensitive=False, executor=ThreadPoolExecutor(1, "notify"))
