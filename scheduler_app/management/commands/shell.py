"""It takes the name of Django's own command, which it still is when no worker is named."""

import asyncio
import os
import re
import shutil
import signal
import sys
import termios
import threading
import tty
from argparse import ArgumentParser
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any, cast

from django.core.management.commands import shell as django_shell

from scheduler_app.backends.inventory import machine_for
from scheduler_app.backends.launch import start_terminal
from scheduler_app.backends.terminal import Terminal
from scheduler_app.engine.tasks import alongside
from scheduler_app.errors import BadInput, NodeError
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.models import ENDED, JobRun, Worker

WORKER = re.compile(r"(\d{1,18})(?:\.(\d{1,9})(?:\.(\d{1,9}))?)?", re.ASCII)


class Command(RoundhouseCommand):
    help = "Open a shell on a worker's node, in the job's folder."
    needs = Needs.OWNER_WITH_BACKEND

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("worker", metavar="WORKER", help="Such as 7.1.0, as `monitor` lists them")

    def run_from_argv(self, argv: list[str]) -> None:
        is_ours = argv[2:3] and (argv[2] in ("-h", "--help") or not argv[2].startswith("-"))
        if is_ours or self.caller.is_remote:
            return super().run_from_argv(argv)
        return django_shell.Command().run_from_argv(argv)

    def parse(self, argv: list[str]) -> dict[str, Any]:
        options = super().parse(argv)
        return options | {"id": ".".join(options["worker"].split(".")[:2])}

    @contextmanager
    def reading_input(self) -> Iterator[None]:
        """Every key goes to the node as it is typed, Ctrl-C too."""
        if self.caller.is_remote or not sys.stdin.isatty():
            yield
            return
        before = termios.tcgetattr(sys.stdin)
        tty.setraw(sys.stdin, termios.TCSADRAIN)
        try:
            yield
        finally:
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)

    def handle(self, worker: str, id: str, **options: Any) -> None:
        if not (named := WORKER.fullmatch(worker)):
            raise BadInput(f"{worker} is not a worker. Name one, such as 7.1.0.")
        live = JobRun.find(id).workers.exclude(state__in=ENDED).exclude(node=None).select_related("node")
        if not (found := live.filter(rank=named[3] or 0).last()):
            raise BadInput(
                f"Worker {worker} is not running on a machine that we can log in to. See `monitor`."
            )
        with self.reading_input():
            status = asyncio.run(self._converse(found))
        sys.exit(status)

    async def _converse(self, worker: Worker) -> int:
        assert worker.node
        machine = machine_for(worker.node)
        loop = asyncio.get_running_loop()
        resized = asyncio.Event()
        if sys.stdin.isatty():
            loop.add_signal_handler(signal.SIGWINCH, resized.set)
        term = os.environ.get("TERM", "xterm")
        try:
            terminal = await start_terminal(machine, worker.pid or 0, term, self._size())
        except NodeError as error:
            raise NodeError(str(error) if self.caller.is_staff else error.public or str(error)) from None

        async def pass_sizes() -> None:
            while await resized.wait():
                resized.clear()
                await terminal.resize(self._size())

        threading.Thread(target=_pass_input, args=[terminal, loop], daemon=True).start()
        try:
            return await alongside(terminal.follow(_show), pass_sizes())
        finally:
            await machine.close()

    def _size(self) -> os.terminal_size:
        if not sys.stdin.isatty():
            return os.terminal_size((0, 0))
        if not self.caller.is_remote and all(size := os.get_terminal_size(sys.stdin.fileno())):
            return size
        return shutil.get_terminal_size()  # On a server, COLUMNS and LINES follow the laptop's terminal.


def _pass_input(terminal: Terminal, loop: asyncio.AbstractEventLoop) -> None:
    keys = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
    with suppress(OSError, RuntimeError, CancelledError):
        while typed := cast(Any, keys).read(1 << 16):
            asyncio.run_coroutine_threadsafe(terminal.type(typed), loop).result()
        asyncio.run_coroutine_threadsafe(terminal.type(b""), loop).result()


def _show(output: bytes) -> None:
    sys.stdout.buffer.write(output)
    sys.stdout.flush()
