import signal
import tempfile
import threading
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from scheduler_app.backends.cloud.vast.standin import Fault, StandIn
from scheduler_app.errors import BadInput, suggestion
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.overview import typed
from scheduler_app.units import counted

BOOT_SECONDS = 5.0


class Command(RoundhouseCommand):
    help = "Serve a stand-in for vast.ai on this machine, to rehearse a rented run for free."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--port", type=int, default=0, help="On 127.0.0.1; a free one by default")
        parser.add_argument(
            "--fail",
            metavar="FAULT[=TIMES]",
            action="append",
            default=[],
            help=f"Make something go wrong (repeatable): {', '.join(Fault)}",
        )

    def handle(self, port: int, fail: list[str], **options: Any) -> None:
        faults = dict(map(_read_fault, fail))
        ended = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: ended.set())
        with tempfile.TemporaryDirectory(prefix="roundhouse-standin-") as folder:
            try:
                standin = StandIn(Path(folder), port=port, boot_seconds=BOOT_SECONDS)
            except (OSError, OverflowError) as error:
                raise BadInput(f"Cannot listen on port {port}: {error}. Choose another.") from None
            for fault, times in faults.items():
                standin.faults.arm(fault, times)
            with standin:
                self.screen.write(
                    "In another terminal (the last two lines keep the rehearsal out of your own records):\n\n"
                    f"export VAST_URL={standin.url}\n"
                    f"export VAST_API_KEY={standin.key}\n"
                    "unset ROUNDHOUSE_SERVER\n"
                    f"export ROUNDHOUSE_HOME={Path(folder, 'home')}\n\n"
                    f"Then: {typed('train mnist --backend vast --gpu-type RTX_4090 --budget 2')}\n"
                    "Ctrl-C ends it, and deletes all of that.\n"
                )
                ended.wait()
                self.screen.say(
                    f"\nIt rented out {counted(len(standin.history), 'instance')} for a pretend "
                    f"${standin.spent():.3f}, and {len(standin.instances)} still existed."
                )


def _read_fault(text: str) -> tuple[Fault, int]:
    name, _, times = text.lower().replace("-", "_").partition("=")
    if name not in list(Fault):
        raise BadInput(f"There is no fault called {name}.{suggestion(name, Fault) or ' --help lists them.'}")
    if times and not times.isdecimal():
        raise BadInput(f"--fail {text} needs a whole number of times, such as {name}=3.")
    return Fault(name), int(times or 1)
