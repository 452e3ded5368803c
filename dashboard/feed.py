"""A run's events over a websocket: each exactly once and in order, from any cursor.

One query tells which watched runs have news, and one poller per run reads and encodes each batch once.
A client keeps nothing but its cursor, and one that falls behind the poller's few batches reads the
database for itself.
"""

import asyncio
import contextvars
import itertools
import json
import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qs

from channels.db import DatabaseSyncToAsync
from channels.generic.websocket import AsyncWebsocketConsumer
from django.db import DatabaseError

from scheduler_app import actions
from scheduler_app.errors import BadInput
from scheduler_app.models import JobRun
from scheduler_app.reports.clock import Clock
from scheduler_app.reports.log import event_line

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.1
POLLS_PER_OWNER_CHECK = 20
BATCH_EVENTS = 1000
BATCH_BYTES = 1 << 19  # many clients refuse a message over 1 MiB
KEPT_BATCHES = 20
BAD_CURSOR, NO_SUCH_RUN, TRY_AGAIN = 4400, 4404, 4500  # close codes
FIELDS = ("seq", "kind", "time", "round", "rank", "duration", "bytes", "error", "data", "superseded")

# Channels' own thread is shared by every consumer, and one slow call there would delay them all.
THREADS = ThreadPoolExecutor(4, thread_name_prefix="feed")
T = TypeVar("T")


class Batch(NamedTuple):
    after: int
    last: int
    text: str


def read_batch(
    run_id: int, after: int, until: int | None = None, full_at: float = BATCH_BYTES
) -> Batch | None:
    """The next events, or None if there are none yet. Raises DoesNotExist once the run is deleted."""
    run = JobRun.objects.get(pk=run_id)
    last = min(run.last_seq, after + BATCH_EVENTS, run.last_seq if until is None else until)
    if last <= after:
        return None
    clock = Clock.of(run)
    encoded, size = [], 0
    for event in run.events.filter(seq__gt=after, seq__lte=last).iterator(100):
        fields = {field: getattr(event, field) for field in FIELDS} | {"line": event_line(event, clock)}
        encoded.append(json.dumps(fields, separators=(",", ":")))
        size += len(encoded[-1])
        if size >= full_at:
            last = event.seq
            break
    return Batch(after, last, '{"events":[' + ",".join(encoded) + "]}")


def last_numbers(run_ids: list[int]) -> dict[int, int]:
    return dict(JobRun.objects.filter(pk__in=run_ids).order_by().values_list("pk", "last_seq"))


async def query(function: Callable[..., T], *arguments: Any) -> T:
    return await DatabaseSyncToAsync(function, thread_sensitive=False, executor=THREADS)(*arguments)


class Poller:
    watching: dict[int, "Poller"] = {}
    lookout: asyncio.Task[None]  # lives while any run is watched

    def __init__(self, run: JobRun) -> None:
        self.run_id, self.cursor = run.pk, run.last_seq
        self.batches: deque[Batch] = deque(maxlen=KEPT_BATCHES)
        self.due, self.news = asyncio.Event(), asyncio.Event()
        self.clients = 0
        self.task = asyncio.create_task(self._poll(), name=f"feed-{run}", context=contextvars.Context())
        self.task.add_done_callback(lambda _: self.news.set())

    @classmethod
    @contextmanager
    def of(cls, run: JobRun) -> Iterator["Poller"]:
        """The run's poller, which lives while it has a client."""
        if not cls.watching:
            cls.lookout = asyncio.create_task(cls._look_out(), name="feed", context=contextvars.Context())
        if run.pk not in cls.watching:
            cls.watching[run.pk] = cls(run)
        poller = cls.watching[run.pk]
        poller.clients += 1
        try:
            yield poller
        finally:
            poller.clients -= 1
            if not poller.clients:
                cls.watching.pop(run.pk).task.cancel()
            if not cls.watching:
                cls.lookout.cancel()

    async def batch_after(self, cursor: int) -> Batch | None:
        while cursor >= self.cursor:
            if self.task.done():
                self.task.result()
            await self.news.wait()
        shared = next((batch for batch in reversed(self.batches) if batch.after == cursor), None)
        # Reading no further than the poller brings a late client into step with the shared batches.
        return shared or await query(read_batch, self.run_id, cursor, self.cursor)

    @classmethod
    async def _look_out(cls) -> None:
        for polls in itertools.count():
            try:
                if polls % POLLS_PER_OWNER_CHECK == 0:
                    await query(actions.release_abandoned)
                last = await query(last_numbers, list(cls.watching))
            except Exception as error:  # every feed depends on this loop
                logger.warning("The live feed could not read the database: %s", error)
            else:
                for poller in cls.watching.values():
                    if last.get(poller.run_id) != poller.cursor:
                        poller.due.set()
            await asyncio.sleep(POLL_SECONDS)

    async def _poll(self) -> None:
        while await self.due.wait():
            self.due.clear()
            with suppress(DatabaseError):  # the lookout reports it, and calls again
                await self._catch_up()

    async def _catch_up(self) -> None:
        while batch := await query(read_batch, self.run_id, self.cursor):
            self.batches.append(batch)
            self.cursor = batch.last
            self.news.set()
            self.news = asyncio.Event()
            if batch.last - batch.after < BATCH_EVENTS and len(batch.text) < BATCH_BYTES:
                return


class RunFeed(AsyncWebsocketConsumer):
    channel_layer_alias = None  # nothing reaches it but through the database

    async def __call__(self, *arguments: Any) -> None:
        self.following: asyncio.Task[None] | None = None
        try:
            await super().__call__(*arguments)
        finally:
            if self.following:
                self.following.cancel()

    async def connect(self) -> None:
        after = parse_qs(self.scope["query_string"].decode("latin-1")).get("after", ["0"])[-1]
        if not (after.isascii() and after.isdigit() and len(after) < 19):
            return await self.close(BAD_CURSOR)
        try:
            run = await query(JobRun.find, self.scope["url_route"]["kwargs"]["label"])
        except BadInput:
            return await self.close(NO_SUCH_RUN)
        await self.accept()
        self.following = asyncio.create_task(self._follow(run, int(after)), name=f"follow-{run}")
        return None

    async def _follow(self, run: JobRun, cursor: int) -> None:
        try:
            with Poller.of(run) as poller:
                while batch := await poller.batch_after(cursor):
                    await self.send(batch.text)  # waits while the client is not reading
                    cursor = batch.last
        except JobRun.DoesNotExist:
            await self.close(NO_SUCH_RUN)
        except Exception:
            logger.exception("The live feed of run %s failed", run)
            await self.close(TRY_AGAIN)


async def refuse(scope: Any, receive: Any, send: Any) -> None:
    """Answers a websocket at an unknown path, for which the router would raise."""
    await receive()
    await send({"type": "websocket.close"})
