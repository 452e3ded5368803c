"""A remote process, on one SSH channel."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import asyncssh

CHUNK = 256 << 10  # encrypting more at once stalls the event loop
STDERR_KEPT = 4000
CLOSE_SECONDS = 3.0


class TimedProcess(asyncssh.SSHClientProcess[bytes]):
    """It is made once its channel is open, and has started one request later."""

    def __init__(self) -> None:
        super().__init__()
        self._asked_at = time.monotonic()
        self.round_trip = 0.0

    def session_started(self) -> None:
        self.round_trip = time.monotonic() - self._asked_at
        super().session_started()


class SshStream:
    def __init__(
        self, connection: asyncssh.SSHClientConnection, process: TimedProcess, hang_up: Callable[[], None]
    ) -> None:
        self.connection = connection
        self.round_trip = process.round_trip
        self._process = process
        self._hang_up = hang_up
        self._stderr = b""
        self._dropped = ""
        self._ended = False  # by itself, before `close`
        self._closing: asyncio.Task[str] | None = None
        # Unread stderr shares the channel's window, and would freeze stdout.
        self._draining = asyncio.create_task(self._drain_stderr(), name="ssh-stderr")

    @property
    def was_cut(self) -> bool:
        return bool(self._dropped) and self._process.returncode is None

    def cut(self) -> None:
        self._dropped = self._dropped or "the SSH connection was given up"
        self._hang_up()

    async def read(self, limit: int) -> bytes:
        try:
            data = await self._process.stdout.read(limit)
        except (OSError, asyncssh.Error) as error:
            self._note_drop(error)
            data = b""
        self._ended = self._ended or not (data or self._closing)
        return data

    async def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data).cast("B")
        try:
            for start in range(0, len(view), CHUNK):
                if start:
                    await asyncio.sleep(0)
                self._process.stdin.write(view[start : start + CHUNK])  # type: ignore[arg-type]
                await self._process.stdin.drain()
        except asyncssh.Error as error:
            self._note_drop(error)
            raise ConnectionError(self._dropped) from None

    def end_input(self) -> None:
        with suppress(OSError, asyncssh.Error):
            self._process.stdin.write_eof()

    async def wait_closed(self) -> None:
        await self._process.wait_closed()

    async def close(self) -> str:
        self._closing = self._closing or asyncio.create_task(self._close(), name="ssh-close")
        return await asyncio.shield(self._closing)

    async def _close(self) -> str:
        process = self._process
        ended = self._ended or process.returncode is not None
        try:
            self.end_input()
            with suppress(OSError, asyncssh.Error):
                async with asyncio.timeout(CLOSE_SECONDS):
                    await asyncio.shield(self._draining)
                    await process.wait_closed()
        finally:
            self._draining.cancel()
            self._hang_up()
        if ended and process.exit_signal:
            how = f"killed by signal {abs(process.returncode or 0)}"
        else:
            how = f"exit status {process.returncode}" if ended and process.returncode else self._dropped
        return ": ".join(filter(None, [how, self._stderr.decode(errors="replace").strip()]))

    async def _drain_stderr(self) -> None:
        try:
            while data := await self._process.stderr.read(CHUNK):
                self._stderr = (self._stderr + data)[-STDERR_KEPT:]
        except (OSError, asyncssh.Error) as error:
            self._note_drop(error)

    def _note_drop(self, error: Exception) -> None:
        self._dropped = self._dropped or f"the SSH connection dropped ({error})"
