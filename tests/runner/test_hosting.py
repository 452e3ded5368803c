import asyncio
from contextlib import suppress

from channels.layers import get_channel_layer
from django.db import connection

from scheduler_app import consumers
from scheduler_app.database import db
from scheduler_app.models import Coordinator
from scheduler_app.runner.scheduler import Scheduler
from tests.reports.stored import store_run
from tests.support import PATIENCE, eventually


async def test_the_scheduler_leaves_although_its_channel_layer_swallows_a_cancellation(
    transactional_db, monkeypatch
):
    waits = []

    async def receive(channel):
        with suppress(asyncio.CancelledError):
            waits.append(channel)
            await asyncio.Future()
        await asyncio.Future()

    monkeypatch.setattr(get_channel_layer(), "receive", receive)
    hosting = asyncio.create_task(consumers.host(None))
    await eventually(lambda: waits)
    hosting.cancel()
    await asyncio.wait([hosting], timeout=PATIENCE)
    assert hosting.cancelled() and not await Coordinator.objects.aexists()


async def test_a_scheduler_with_only_ended_runs_looks_for_work_in_one_query(transactional_db):
    await db(store_run)
    scheduler = Scheduler(await db(Coordinator.for_this_process, takes_queue=True))
    queries = []

    def note(execute, sql, *rest):
        queries.append(sql)
        return execute(sql, *rest)

    await db(lambda: connection.execute_wrappers.append(note))
    try:
        await scheduler._look_for_work()
    finally:
        await db(lambda: connection.execute_wrappers.remove(note))
    assert len(queries) == 1
