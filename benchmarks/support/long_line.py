"""A long, fast line: a relay on loopback that delays all bytes, and bounds each connection as TCP does.

    python -m benchmarks.support.long_line SECONDS PORT

It prints the port that leads to PORT. It has no slow start, no loss and no limit of its own to the rate.
"""

import asyncio
import sys
from contextlib import suppress

CHUNK = 256 << 10
IN_FLIGHT = 4 << 20  # Linux's largest send buffer, `tcp_wmem`


class LongLine:
    def __init__(self, round_trip: float, far_port: int) -> None:
        self.round_trip = round_trip
        self.far_port = far_port
        self.connections: list[Connection] = []

    async def listen(self) -> int:
        self.server = await asyncio.start_server(self._connect, "127.0.0.1", 0, limit=CHUNK)
        return int(self.server.sockets[0].getsockname()[1])

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.far_port, limit=CHUNK)
        up = Direction(self.round_trip, reader, far_writer)
        down = Direction(self.round_trip, far_reader, writer)
        self.connections.append(Connection(up, down))
        await asyncio.gather(up.carry(), down.carry())


class Direction:
    def __init__(self, round_trip: float, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.round_trip = round_trip
        self.reader = reader
        self.writer = writer
        self.carried = 0
        self._in_flight = 0
        self._has_room = asyncio.Event()
        self._on_the_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def carry(self) -> None:
        await asyncio.gather(self._take(), self._deliver())

    async def _take(self) -> None:
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            while chunk := await self.reader.read(min(CHUNK, IN_FLIGHT - self._in_flight)):
                self._on_the_way.put_nowait((loop.time() + self.round_trip / 2, chunk))
                self._in_flight += len(chunk)
                while self._in_flight == IN_FLIGHT:
                    self._has_room.clear()
                    await self._has_room.wait()
        self._on_the_way.put_nowait((0.0, b""))

    async def _deliver(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            due, chunk = await self._on_the_way.get()
            await asyncio.sleep(due - loop.time())
            if not chunk:
                self.writer.close()
                return
            if not self.writer.is_closing():
                self.writer.write(chunk)
                with suppress(OSError):
                    await self.writer.drain()
            self.carried += len(chunk)
            loop.call_later(self.round_trip / 2, self._acknowledge, len(chunk))

    def _acknowledge(self, count: int) -> None:
        self._in_flight -= count
        self._has_room.set()


class Connection:
    def __init__(self, up: Direction, down: Direction) -> None:
        self.up = up
        self.down = down

    def reset(self) -> None:
        """What is on its way is lost."""
        self.up.writer.transport.abort()
        self.down.writer.transport.abort()


async def serve(line: LongLine) -> None:
    print(await line.listen(), flush=True)
    await line.server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(LongLine(float(sys.argv[1]), int(sys.argv[2]))))
