"""Our end of a shell on a node. worker/boot/terminal.py is the other, and describes the frames."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from scheduler_app.engine.ports import Stream
from scheduler_app.errors import NodeError
from scheduler_app.worker.boot.terminal import EXIT, HEAD, RESIZE, TEXT, frame

LARGEST_FRAME = 1 << 16


class Terminal:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._sending = asyncio.Lock()

    async def type(self, keys: bytes) -> None:
        """No keys at all end the input."""
        await self._send(frame(TEXT, keys))

    async def resize(self, size: os.terminal_size) -> None:
        await self._send(frame(RESIZE, b"%d %d" % (size.columns, size.lines)))

    async def follow(self, show: Callable[[bytes], None]) -> int:
        """Shows the shell's output until it ends, and returns its exit status."""
        try:
            with suppress(EOFError):
                while True:
                    kind, payload = await self._receive()
                    if kind == EXIT and payload[:3].isdigit():
                        return int(payload[:3])
                    show(payload)
        finally:
            ending = await self._stream.close()
        raise NodeError(f"The shell did not end by itself: {ending or 'its connection ended'}.")

    async def _send(self, data: bytes) -> None:
        async with self._sending:
            with suppress(OSError):  # `follow` says why it has gone.
                await self._stream.write(data)

    async def _receive(self) -> tuple[bytes, bytes]:
        kind, length = HEAD.unpack(await self._read(HEAD.size))
        if length > LARGEST_FRAME:
            raise NodeError("The node sent something other than its shell's output. Check its login scripts.")
        return kind, await self._read(length)

    async def _read(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            if not (more := await self._stream.read(length - len(data))):
                raise EOFError
            data += more
        return data
