"""Hosts the scheduler in a command, for that command's own runs."""

import asyncio
import signal
import threading

from scheduler_app.actions.control import end_as_stopped
from scheduler_app.models import Coordinator
from scheduler_app.runner.scheduler import Scheduler, handed_back

ENDINGS = {signal.SIGINT: end_as_stopped, signal.SIGTERM: handed_back, signal.SIGHUP: handed_back}


def run_to_end(coordinator: Coordinator) -> signal.Signals | None:
    """Returns the signal that cut it short, if one did. Its runs have then been checkpointed."""
    received: list[signal.Signals] = []

    async def host() -> None:
        scheduler = Scheduler(coordinator)

        def interrupt(number: signal.Signals) -> None:
            received.append(number)
            scheduler.shut_down(ENDINGS[number])

        if threading.current_thread() is threading.main_thread():
            for number in ENDINGS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
        await scheduler.run()

    asyncio.run(host())
    return received[0] if received else None
