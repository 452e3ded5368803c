"""The coordinator's end of one worker's stream, which may end, or lie, at any byte."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn, TypeVar

from pydantic import TypeAdapter, ValidationError

from scheduler_app.engine.ports import Stream
from scheduler_app.protocol import frames
from scheduler_app.protocol.frames import Bytes, ProtocolError
from scheduler_app.protocol.messages import FilePart, FromWorker, Notice, ToWorker, storable

Model = TypeVar("Model")
_adapter_for = cache(TypeAdapter)


def validated(kind: type[Model], fields: dict[str, Any]) -> Model:
    try:
        return _adapter_for(kind).validate_python(fields)  # type: ignore[arg-type]
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise ProtocolError(f"a message with a bad {storable(where)[:100]}") from None


def read_untrusted(body: bytes) -> FromWorker:
    fields = frames.parse_message(body)
    if fields["type"] not in FromWorker.kinds:
        raise ProtocolError("a message of an unknown type")
    return validated(FromWorker.kinds[fields["type"]], fields)


class Link:
    """One task reads. Reading raises EOFError at the stream's end, and ProtocolError."""

    def __init__(self, stream: Stream, on_notice: Callable[[Notice], None] = lambda notice: None) -> None:
        self.stream, self.on_notice = stream, on_notice
        self.on_file: Callable[[FilePart, bytes], Awaitable[None]] | None = None  # while files are asked for
        self.bytes_read = self.bytes_written = self.data_read = 0
        self.is_listening = False  # silence counts only then
        self._unread = 0  # of the current data frame
        self._writing = asyncio.Lock()

    async def send(self, message: ToWorker, data: Iterable[Bytes] = ()) -> None:
        """Only one task may send data, but another may send messages that have none."""
        await self._write(message.frame())
        for header, body in frames.data_frames(data):
            await self._write(header, body)

    async def receive(self) -> FromWorker:
        """The next message that is not a notice."""
        if self._unread or (message := await self._next_frame()) is None:
            raise ProtocolError("more data than it announced")
        return message

    async def discard(self) -> NoReturn:
        """From here on only notices and files are taken."""
        while True:
            await self._read_exactly(self._unread)
            self._unread = 0
            await self._next_frame()

    async def data(self, size: int) -> AsyncIterator[bytes]:
        while size:
            if not self._unread and await self._next_frame():
                raise ProtocolError("less data than it announced")
            chunk = await self._read(min(size, self._unread))
            size, self._unread = size - len(chunk), self._unread - len(chunk)
            self.data_read += len(chunk)
            yield chunk

    async def _next_frame(self) -> FromWorker | None:
        """None at the start of a data frame."""
        while True:
            kind, length = frames.parse_header(await self._read_exactly(frames.HEADER.size))
            if kind == frames.DATA:
                self._unread = length
                await asyncio.sleep(0)  # a node that floods us must not starve the others
                return None
            message = read_untrusted(await self._read_exactly(length))
            if isinstance(message, FilePart) and self.on_file:
                await self.on_file(message, await self._file_data(message))
            elif isinstance(message, Notice):
                self.on_notice(message)
            else:
                return message
            await asyncio.sleep(0)

    async def _file_data(self, part: FilePart) -> bytes:
        length = min(frames.CHUNK, part.size - part.offset)
        if part.size and frames.parse_header(await self._read_exactly(frames.HEADER.size)) != (
            frames.DATA,
            length,
        ):
            raise ProtocolError("files of the wrong size")
        return await self._read_exactly(max(0, length))

    async def _read_exactly(self, size: int) -> bytes:
        chunks = []
        while size:
            chunks.append(await self._read(size))
            size -= len(chunks[-1])
        return b"".join(chunks)

    async def _read(self, limit: int) -> bytes:
        self.is_listening = True
        chunk = await self.stream.read(limit)
        self.is_listening, self.bytes_read = False, self.bytes_read + len(chunk)
        if not chunk:
            raise EOFError
        return chunk

    async def _write(self, *parts: Bytes) -> None:
        async with self._writing:
            with suppress(OSError):  # the reader finds out why
                for part in parts:
                    await self.stream.write(memoryview(part))
                    self.bytes_written += len(part)
