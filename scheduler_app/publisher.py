"""Pushes the events that this process stores to their run's channel-layer group.

Events go out only after their commit, so nobody sees one that the database lacks. A push may be lost: each
batch says which event it follows, and a subscriber that finds a gap fills it from the database.
"""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from channels.db import database_sync_to_async
from channels.layers import get_channel_layer
from django.db import transaction
from django.db.models.signals import post_save

from scheduler_app.models import LIVE, JobRun
from scheduler_app.reports.exports.event_batches import read_batch

LAYER_SECONDS = 1.0  # that anything waits for Redis
PAUSE_SECONDS = 0.02  # in which further commits join the next push
logger = logging.getLogger(__name__)

# Not the runner's thread, where encoding would hold up the writes of every run.
_read_batch = database_sync_to_async(
    read_batch, thread_sensitive=False, executor=ThreadPoolExecutor(1, "publisher")
)


def group_of(run_id: int) -> str:
    return f"run.{run_id}"


class Publisher:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._cursors: dict[int, int] = {}  # the last event that was pushed of each live run
        self._saved: dict[int, tuple[int, bool]] = {}  # each changed run's last event, and whether it is live
        self._woken = asyncio.Event()

    async def run(self) -> None:
        post_save.connect(self._on_save, JobRun)  # whatever adds events saves the run, for its `last_seq`
        try:
            while await self._woken.wait():
                self._woken.clear()
                saved, self._saved = self._saved, {}
                for run_id, (last, live) in saved.items():
                    await self._push(run_id, self._cursors.pop(run_id, max(0, last - 1)), last)
                    if live:
                        self._cursors[run_id] = last
                await asyncio.sleep(PAUSE_SECONDS)
        finally:
            post_save.disconnect(self._on_save, JobRun)

    def _on_save(self, instance: JobRun, **_: Any) -> None:
        """Runs on the thread that saves."""
        news = instance.pk, instance.last_seq, instance.state in LIVE
        transaction.on_commit(lambda: self._loop.call_soon_threadsafe(self._note, *news), robust=True)

    def _note(self, run_id: int, last: int, live: bool) -> None:
        self._saved[run_id] = last, live
        self._woken.set()

    async def _push(self, run_id: int, cursor: int, last: int) -> None:
        try:
            while cursor < last and (batch := await _read_batch(run_id, cursor, last)):
                message = {"type": "run.events", "batch": list(batch)}
                async with asyncio.timeout(LAYER_SECONDS):
                    await get_channel_layer().group_send(group_of(run_id), message)
                cursor = batch.last
        except Exception as error:
            logger.info("Could not push events, which subscribers will read for themselves: %r", error)
