import asyncio
import signal
from contextlib import suppress
from typing import Any

from channels.routing import ChannelNameRouter

from scheduler_app.consumers import CHANNEL, SchedulerConsumer, host
from scheduler_app.management.base import RoundhouseCommand


class Command(RoundhouseCommand):
    help = "Run queued experiments, without serving the dashboard."

    def handle(self, *args: Any, **options: Any) -> None:
        asyncio.run(self.schedule())
        self.warn_of_billing()

    async def schedule(self) -> None:
        task = asyncio.create_task(host(ChannelNameRouter({CHANNEL: SchedulerConsumer.as_asgi()})))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        self.stdout.write("The scheduler is taking queued runs. Ctrl-C checkpoints them and leaves.")
        self.stdout.flush()
        with suppress(asyncio.CancelledError):
            await task
