"""The runner's own database thread, and the check that makes a write the owner's."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import ParamSpec, TypeVar

from django.db import Error, connection, transaction
from django.db.models import QuerySet

from scheduler_app.errors import RoundhouseError
from scheduler_app.models import JobRun
from scheduler_app.models.connections import wait_for_database
from scheduler_app.models.locks import lock

SHARED_SECONDS = 0.1
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Not Channels' sync thread: every websocket message waits for that one.
_thread = ThreadPoolExecutor(1, thread_name_prefix="runner-database")
# Renewing a lease must not wait behind other work, or a busy process would seem dead.
_lease_thread = ThreadPoolExecutor(1, thread_name_prefix="runner-lease")
_turnstile = ThreadPoolExecutor(1, thread_name_prefix="runner-turnstile")


async def db(work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    return await asyncio.wrap_future(_thread.submit(_connected, lambda: work(*args, **kwargs)))


async def db_in_turn(work: Callable[[], Result]) -> Result:
    """For the writes that every live run keeps making. Other calls wait for one of them, and not for all."""
    return await asyncio.wrap_future(_turnstile.submit(lambda: _thread.submit(_connected, work).result()))


async def in_lease_thread(work: Callable[[], Result]) -> Result:
    return await asyncio.wrap_future(_lease_thread.submit(_connected, work))


def _connected(work: Callable[[], Result]) -> Result:
    wait_for_database()
    try:
        return work()
    except Error:
        connection.close()  # the next call connects afresh
        raise


class LeaseLost(RoundhouseError):
    """The run has another owner now, or none."""


@dataclass(frozen=True)
class Lease:
    """One claim of one run."""

    run_id: int
    owner_id: int
    attempt: int

    def rows(self) -> QuerySet[JobRun]:
        return JobRun.objects.filter(pk=self.run_id, owner_id=self.owner_id, attempt=self.attempt)

    def stop_requested(self) -> bool:
        """Raises LeaseLost. Every run keeps asking, so one query answers for all that may simply go on."""
        if (self.run_id, self.attempt) in _undisturbed(self.owner_id, time.monotonic() // SHARED_SECONDS):
            return False
        if (requested := self.rows().values_list("stop_requested", flat=True).first()) is None:
            raise LeaseLost
        return requested

    @contextmanager
    def writing(self, *, durable: bool = False) -> Iterator[JobRun]:
        """A transaction that holds the run's row, or LeaseLost. A `durable` one survives a power cut."""
        # Ordinarily SQLite may lose its last commits to a power cut, which spares it a flush for each.
        flushing = durable and connection.vendor == "sqlite"
        if flushing:
            connection.cursor().execute("PRAGMA synchronous=FULL")
        try:
            with transaction.atomic():
                if not (held := lock(self.rows())):
                    raise LeaseLost
                yield held[0]
        finally:
            if flushing:
                connection.cursor().execute("PRAGMA synchronous=NORMAL")


@lru_cache(maxsize=1)
def _undisturbed(owner_id: int, moment: float) -> set[tuple[int, int]]:
    runs = JobRun.objects.filter(owner_id=owner_id, stop_requested=False)
    return set(runs.order_by().values_list("pk", "attempt"))
