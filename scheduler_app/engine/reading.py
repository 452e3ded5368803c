"""Reading frames from a stream that may end, or lie, at any byte."""

from collections.abc import Awaitable, Callable

from scheduler_app.wire import frames

Read = Callable[[int], Awaitable[bytes]]


async def read_header(read: Read) -> tuple[int, int]:
    return frames.parse_header(await read_exactly(read, frames.HEADER.size))


async def read_exactly(read: Read, size: int) -> bytes:
    chunks = []
    while size:
        chunks.append(await read_some(read, size))
        size -= len(chunks[-1])
    return b"".join(chunks)


async def read_some(read: Read, limit: int) -> bytes:
    if not (chunk := await read(limit)):
        raise EOFError
    return chunk
