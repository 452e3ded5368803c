"""The websocket on which a laptop runs a command here. scheduler_app/management/remote explains the whole.

Each command gets a process, so that it can be interrupted or ended as in a shell, and cannot hold up the
server. This only passes frames between the two. The process checks the user's role.
"""

import asyncio
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from typing import Any

from channels.generic.websocket import AsyncWebsocketConsumer
from django.conf import settings

from dashboard.children import child_environment
from scheduler_app.bundled import PACKAGES_DIR
from scheduler_app.management.remote.frames import Kind, frame

MOST_FOR_A_USER, MOST_IN_ALL = 12, 32  # Each takes about 80 MB, and a connection to the database.
LAST_SECONDS = 15  # for a process to end by itself once its caller has left
PROGRAM = "from dashboard.manage import host; host()"


class CommandConsumer(AsyncWebsocketConsumer):
    running: Counter[int] = Counter()  # by user
    tasks: set[asyncio.Task[None]] = set()
    process: asyncio.subprocess.Process | None = None
    has_left = False

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        if not bytes_data or (self.process is None and bytes_data[0] != Kind.START):
            return await self.close()
        if self.process is None and not await self._start():
            return await self._end(1, "The server is running too many commands at once. End one, or wait.")
        assert self.process and self.process.stdin
        with suppress(ConnectionError, RuntimeError):  # It has ended.
            self.process.stdin.write(len(bytes_data).to_bytes(4) + bytes_data)
            await self.process.stdin.drain()
        return None

    async def disconnect(self, code: int) -> None:
        self.has_left = True
        if self.process and self.process.stdin:
            self.process.stdin.close()
            asyncio.get_running_loop().call_later(LAST_SECONDS, self._kill)

    async def _start(self) -> bool:
        user: Any = self.scope["user"]
        if self.running[user.pk] >= MOST_FOR_A_USER or self.running.total() >= MOST_IN_ALL:
            return False
        scratch = tempfile.TemporaryDirectory(dir=settings.ROUNDHOUSE_HOME, prefix="command-")
        self.running[user.pk] += 1
        try:
            self.process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", PROGRAM, str(user.pk), scratch.name),
                cwd=PACKAGES_DIR,
                env=child_environment(),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,  # Ctrl-C on `serve` is not its caller's, and must stop no run.
            )
        except BaseException:
            self.running[user.pk] -= 1
            raise
        # The task outlives this consumer, to count the process until it is gone.
        self.tasks.add(task := asyncio.create_task(self._relay(user.pk, scratch), name="command"))
        task.add_done_callback(self.tasks.discard)
        return True

    async def _relay(self, user_id: int, scratch: tempfile.TemporaryDirectory[str]) -> None:
        assert self.process and self.process.stdout
        output = self.process.stdout
        try:
            with suppress(asyncio.IncompleteReadError):
                while True:
                    await self._send(await output.readexactly(int.from_bytes(await output.readexactly(4))))
            status = await self.process.wait()
        finally:
            self._kill()
            self.running[user_id] -= 1
            await asyncio.to_thread(scratch.cleanup)
        killed = f"The command was ended on the server by signal {-status}, perhaps for lack of memory."
        await (self._end(status) if status >= 0 else self._end(1, killed))

    async def _end(self, status: int, problem: str = "") -> None:
        if problem:
            await self._send(frame(Kind.ERR, f"Error: {problem}\n".encode()))
        await self._send(frame(Kind.EXIT, b"%d" % status))

    async def _send(self, message: bytes) -> None:
        if not self.has_left:
            await self.send(bytes_data=message)

    def _kill(self) -> None:
        if self.process and self.process.returncode is None:
            with suppress(ProcessLookupError):
                self.process.kill()
