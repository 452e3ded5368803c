"""It takes the name of Django's own command, which it still is when no worker is named."""

import asyncio
import os
import re
import shutil
import sys
import termios
import threading
import tty
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from django.core.management.commands import shell as django_shell

from scheduler_app.backends.inventory import machine_for
from scheduler_app.backends.launch import start_terminal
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
        size = shutil.get_terminal_size() if sys.stdin.isatty() else os.terminal_size((0, 0))
        try:
            stream = await start_terminal(machine, worker.pid or 0, os.environ.get("TERM", "xterm"), size)
        except NodeError as error:
            raise NodeError(str(error) if self.caller.is_staff else error.public or str(error)) from None

        def pass_input() -> None:
            keys = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
            with suppress(OSError, RuntimeError):
                while typed := cast(Any, keys).read(1 << 16):
                    asyncio.run_coroutine_threadsafe(stream.write(typed), loop).result()
                asyncio.run_coroutine_threadsafe(stream.write(b"\nexit\n"), loop).result()

        threading.Thread(target=pass_input, daemon=True).start()
        while shown := await stream.read(1 << 16):
            sys.stdout.buffer.write(shown)
            sys.stdout.flush()
        ending = await stream.close()
        await machine.close()
        if (status := getattr(stream, "exit_status", 0)) is None:
            raise NodeError(f"The shell did not end by itself: {ending or 'its connection ended'}.")
        return status
