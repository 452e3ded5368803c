"""The Channels consumer that claims queued runs, runs their round loops and pushes their events."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from asgiref.sync import async_to_sync
from channels.consumer import AsyncConsumer
from channels.layers import get_channel_layer
from channels.worker import Worker

from scheduler_app.database import db
from scheduler_app.models import Coordinator
from scheduler_app.publisher import LAYER_SECONDS, Publisher
from scheduler_app.runner.scheduler import Scheduler

CHANNEL = "scheduler"
WAKE = {"type": "scheduler.wake"}


class SchedulerConsumer(AsyncConsumer):
    """Channels may replace an instance at any time, so the scheduler belongs to the class."""

    running: tuple[Scheduler, asyncio.Task[None]] | None = None

    async def scheduler_wake(self, message: dict[str, Any]) -> None:
        (await self.start()).wake()

    @classmethod
    async def start(cls) -> Scheduler:
        if cls.running is None:
            scheduler = Scheduler(await db(Coordinator.for_this_process, takes_queue=True))
            # Handlers take turns, so the runs get a task of their own, tied to no request's context.
            cls.running = scheduler, asyncio.create_task(cls._run(scheduler), context=contextvars.Context())
        return cls.running[0]

    @staticmethod
    async def _run(scheduler: Scheduler) -> None:
        publishing = asyncio.create_task(Publisher().run(), name="publisher")
        try:
            await scheduler.run()
        finally:
            await _cancel(publishing)

    @classmethod
    async def shut_down(cls) -> None:
        if cls.running:
            (scheduler, task), cls.running = cls.running, None
            scheduler.shut_down()
            await asyncio.shield(task)


async def host(application: Any) -> None:
    """Runs the consumer until cancelled. Its runs then checkpoint and go back to the queue."""
    await SchedulerConsumer.start()
    worker = Worker(application, [CHANNEL], get_channel_layer())

    async def listen() -> None:
        while True:
            # The scheduler also polls the database, so a channel layer that is down only slows it.
            with suppress(Exception):
                await worker.listener(CHANNEL)
            await asyncio.sleep(1)

    listening = asyncio.create_task(listen(), name="channel layer")
    try:
        await worker.application_checker()
    finally:
        await _cancel(listening)
        await SchedulerConsumer.shut_down()


async def _cancel(task: asyncio.Task[None]) -> None:
    while task.cancel():  # on Python 3.11, Redis's client can swallow a cancellation
        await asyncio.wait([task], timeout=0.1)


def nudge() -> None:
    """Saves a new run the wait for the scheduler's next look at the queue."""
    _try_layer(lambda layer: layer.send(CHANNEL, WAKE))  # a full channel or no Redis only means that wait


def layer_answers() -> bool:
    return _try_layer(lambda layer: layer.group_discard("nobody", "nothing"))


@async_to_sync
async def _try_layer(request: Callable[[Any], Awaitable[None]]) -> bool:
    with suppress(Exception):
        layer = get_channel_layer()  # the first call imports it, which is not Redis's time
        async with asyncio.timeout(LAYER_SECONDS):
            await request(layer)
        return True
    return False
