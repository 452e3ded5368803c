import asyncio
from contextlib import suppress

from channels.layers import get_channel_layer

from scheduler_app import consumers
from scheduler_app.models import Coordinator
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
