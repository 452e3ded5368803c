"""A run's events over a websocket: each exactly once and in order, from any cursor.

The scheduler pushes batches of events to the run's channel-layer group. A web process joins that group once,
as a `Subscription`, and all its clients of the run share the last few batches. A client keeps nothing but its
cursor, so one that reads slowly costs no memory: when it falls behind those batches, it reads the database.

The database stays the truth. A channel layer drops messages, and without Redis it does not reach other
processes. So a batch is taken only if it follows the cursor, and a gap is filled from the database. One query
a second finds, for all subscriptions, the events that nobody pushed. It comes faster while it finds some.
"""

import asyncio
import contextvars
import logging
import math
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import parse_qs

from channels.db import DatabaseSyncToAsync
from channels.generic.websocket import AsyncWebsocketConsumer
from channels.layers import get_channel_layer
from django.db import DatabaseError

from scheduler_app.errors import BadInput
from scheduler_app.models import JobRun
from scheduler_app.publisher import LAYER_SECONDS, group_of
from scheduler_app.reports.exports.event_batches import EventBatch, read_batch

logger = logging.getLogger(__name__)

SHORTEST_POLL, LONGEST_POLL = 0.1, 1.0  # seconds
REJOIN_SECONDS = 30  # a group forgets its members after a day, and when Redis restarts
KEPT_BATCHES = 20
BAD_CURSOR, NO_SUCH_RUN, TRY_AGAIN = 4400, 4404, 4500  # close codes

# Channels' own thread is shared by every consumer, and one slow call there would delay them all.
THREADS = ThreadPoolExecutor(4, thread_name_prefix="events")
T = TypeVar("T")


async def query(function: Callable[..., T], *arguments: Any) -> T:
    return await DatabaseSyncToAsync(function, thread_sensitive=False, executor=THREADS)(*arguments)


def _last_events(run_ids: list[int]) -> dict[int, int]:
    return dict(JobRun.objects.filter(pk__in=run_ids).order_by().values_list("pk", "last_seq"))


def _shared_task(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """It outlives the client that started it, so it takes none of that client's context."""
    return asyncio.create_task(work, name="subscription", context=contextvars.Context())


class Subscription:
    by_run: dict[int, "Subscription"] = {}
    polling: asyncio.Task[None]  # lives while there is any subscription

    def __init__(self, run: JobRun) -> None:
        self.run_id = run.pk
        self.cursor = run.last_seq
        self.batches: deque[EventBatch] = deque(maxlen=KEPT_BATCHES)
        self.behind = asyncio.Event()
        self.advanced = asyncio.Event()
        self.clients = 0
        self.listening, self.catching_up = _shared_task(self._listen()), _shared_task(self._catch_up())
        self.catching_up.add_done_callback(lambda _: self.advanced.set())

    @classmethod
    @contextmanager
    def to(cls, run: JobRun) -> Iterator["Subscription"]:
        """The run's subscription, which lives while it has a client."""
        if not cls.by_run:
            cls.polling = _shared_task(cls._poll())
        if run.pk not in cls.by_run:
            cls.by_run[run.pk] = cls(run)
        subscription = cls.by_run[run.pk]
        subscription.clients += 1
        try:
            yield subscription
        finally:
            subscription.clients -= 1
            if not subscription.clients:
                del cls.by_run[run.pk]
                subscription.listening.cancel()
                subscription.catching_up.cancel()
            if not cls.by_run:
                cls.polling.cancel()

    async def batch_after(self, cursor: int) -> EventBatch | None:
        while cursor >= self.cursor:
            if self.catching_up.done():
                self.catching_up.result()
            await self.advanced.wait()
        shared = next((batch for batch in reversed(self.batches) if batch.after == cursor), None)
        # Reading no further than our own cursor brings a late client into step with the shared batches.
        return shared or await query(read_batch, self.run_id, cursor, self.cursor)

    def _take(self, batch: EventBatch) -> None:
        if batch.after == self.cursor:
            self.batches.append(batch)
            self.cursor = batch.last
            self.advanced.set()
            self.advanced = asyncio.Event()
        elif batch.last > self.cursor:
            self.behind.set()

    async def _listen(self) -> None:
        layer = get_channel_layer()
        group = group_of(self.run_id)
        channel = await layer.new_channel()
        try:
            while self.clients:  # on Python 3.11, Redis's client can swallow a cancellation
                with suppress(Exception):  # time to rejoin, or Redis is down and polling stands in
                    async with asyncio.timeout(REJOIN_SECONDS):
                        await layer.group_add(group, channel)
                        while self.clients:
                            self._take(EventBatch(*(await layer.receive(channel))["batch"]))
                await asyncio.sleep(LAYER_SECONDS)
        finally:
            with suppress(Exception):
                async with asyncio.timeout(LAYER_SECONDS):
                    await layer.group_discard(group, channel)

    async def _catch_up(self) -> None:
        while await self.behind.wait():
            self.behind.clear()
            with suppress(DatabaseError):  # the poll reports it, and asks again
                while batch := await query(read_batch, self.run_id, self.cursor):
                    self._take(batch)
                    if not batch.is_full:
                        break

    @classmethod
    async def _poll(cls) -> None:
        pause = SHORTEST_POLL
        while True:
            pause = min(pause * 1.5, LONGEST_POLL)
            try:
                last = await query(_last_events, list(cls.by_run))
            except Exception as error:  # every subscription depends on this loop
                logger.warning("The event stream could not read the database: %s", error)
            else:
                for run_id, subscription in cls.by_run.items():
                    if last.get(run_id, math.inf) > subscription.cursor:  # catching up finds a run deleted
                        subscription.behind.set()
                        pause = SHORTEST_POLL
            await asyncio.sleep(pause)


class RunEventsConsumer(AsyncWebsocketConsumer):
    channel_layer_alias = None  # its subscription is in the group, so a failing Redis closes no websocket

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
            with Subscription.to(run) as subscription:
                while batch := await subscription.batch_after(cursor):
                    await self.send(batch.text)  # waits while the client is not reading
                    cursor = batch.last
        except JobRun.DoesNotExist:
            await self.close(NO_SUCH_RUN)
        except Exception:
            logger.exception("The event stream of run %s failed", run)
            await self.close(TRY_AGAIN)


async def refuse(scope: Any, receive: Any, send: Any) -> None:
    """Answers a websocket at an unknown path, for which the router would raise."""
    await receive()
    await send({"type": "websocket.close"})
