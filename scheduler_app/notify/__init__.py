"""Messages to people, by e-mail or webhook. `post` stores one, and the scheduler's `chore` sends it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from django.db import connection

from scheduler_app.notify.endings import announce_endings
from scheduler_app.notify.outbox import deliver_due, post

__all__ = ["chore", "post", "send_news"]

# Its own, because sending blocks; and only one, so that the last pass waits for one under way.
_thread = ThreadPoolExecutor(1, thread_name_prefix="notify")


def send_news() -> None:
    announce_endings()
    deliver_due()


async def chore() -> None:
    def work() -> None:
        try:
            send_news()
        finally:
            connection.close()

    await asyncio.get_running_loop().run_in_executor(_thread, work)
