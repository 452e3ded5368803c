"""One slow link that all workers share: a relay on loopback with a rate each way and a latency.

    python -m benchmarks.support.link UP DOWN SECONDS NEAR:FAR ...

Connections take turns in small chunks, as on a router with fair queueing. The relay ends TCP at both sides,
so it has no slow start and no loss. `up` is from the side that connects.
"""

import asyncio
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

CHUNK = 8192
FRAMING = 1.045  # bytes on an Ethernet line for each one of TCP payload
AHEAD_SECONDS = 0.004  # sleeps are coarse, so a sender may run this far ahead of the line


@dataclass(frozen=True)
class Line:
    up_mbit: float  # from the coordinator
    down_mbit: float
    round_trip: float

    def __str__(self) -> str:
        return f"{self.down_mbit:g} Mbit/s down, {self.up_mbit:g} up, {1000 * self.round_trip:g} ms"


class Direction:
    def __init__(self, mbit: float, latency: float) -> None:
        self.seconds_per_byte, self.latency, self.free_at = 8 * FRAMING / (mbit * 1e6), latency, 0.0

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            while chunk := await reader.read(CHUNK):
                self.free_at = max(self.free_at, loop.time()) + len(chunk) * self.seconds_per_byte
                loop.call_at(self.free_at + self.latency, _deliver, writer, chunk)
                await writer.drain()
                await asyncio.sleep(self.free_at - AHEAD_SECONDS - loop.time())
        loop.call_at(max(self.free_at, loop.time()) + self.latency + AHEAD_SECONDS, writer.close)


def _deliver(writer: asyncio.StreamWriter, chunk: bytes) -> None:
    if not writer.is_closing():
        writer.write(chunk)


async def relay(up: Direction, down: Direction, ports: list[list[int]]) -> None:
    async def connect(far: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", far)
        except OSError:
            writer.close()
            return
        await asyncio.gather(up.carry(reader, far_writer), down.carry(far_reader, writer))

    servers = [await asyncio.start_server(partial(connect, far), "127.0.0.1", near) for near, far in ports]
    print("listening", flush=True)
    await asyncio.gather(*(server.serve_forever() for server in servers))


if __name__ == "__main__":
    up_mbit, down_mbit, round_trip = map(float, sys.argv[1:4])
    pairs = [list(map(int, pair.split(":"))) for pair in sys.argv[4:]]
    asyncio.run(relay(Direction(up_mbit, round_trip / 2), Direction(down_mbit, round_trip / 2), pairs))
