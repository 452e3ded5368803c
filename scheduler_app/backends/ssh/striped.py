"""The coordinator's end of a stream that takes more lanes. protocol/stripes.py has the theory."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from scheduler_app.backends.ssh.stream import SshStream
from scheduler_app.protocol import frames, stripes
from scheduler_app.protocol.stripes import Record

SHORTEST_ROUND_TRIP = 0.01  # below this one channel carries all that we can encrypt
FULL = 1 << 20  # in a round trip; a line that carries less is slow, and lanes would only lengthen its queue
STRETCH = 6 << 20  # well over the window, which takes its fill at once

UseLane = Callable[[SshStream], Awaitable[None]]
OpenLanes = Callable[[UseLane], Coroutine[Any, Any, None]]


class Gauge:
    """Tells when one direction is held up by a window, and not by the line or a lack of data."""

    def __init__(self, round_trip: float) -> None:
        self._round_trip = round_trip
        self._began = 0.0
        self._count = 0

    def is_full_after(self, count: int, now: float) -> bool:
        if not self._count:
            self._began = now
        self._count += count
        if self._count < STRETCH:
            return False
        carried, self._count = self._count, 0
        is_far = self._round_trip >= SHORTEST_ROUND_TRIP
        return is_far and carried * self._round_trip >= FULL * (now - self._began)


class Reassembly:
    """Pieces come from any channel, and are read in the order of their offsets."""

    def __init__(self) -> None:
        self._pieces: dict[int, tuple[bytes, asyncio.Event]] = {}
        self._changed = asyncio.Event()
        self._offset = 0
        self._rest = memoryview(b"")
        self._is_over = False

    async def put(self, offset: int, data: bytes) -> None:
        """Waits for its turn, so that each channel has only one piece here."""
        is_taken = asyncio.Event()
        self._pieces[offset] = data, is_taken
        self._changed.set()
        await is_taken.wait()

    def end(self) -> None:
        self._is_over = True
        self._changed.set()

    async def read(self, limit: int) -> bytes:
        while not self._rest:
            if self._offset in self._pieces:
                piece, is_taken = self._pieces.pop(self._offset)
                is_taken.set()
                self._rest = memoryview(piece)
                self._offset += len(piece)
            elif self._is_over:
                return b""
            else:
                self._changed.clear()
                await self._changed.wait()
        data, self._rest = self._rest[:limit], self._rest[limit:]
        return bytes(data)


class StripedStream:
    """`open_lanes` is run at most once. It awaits its argument for each lane, and hangs up when cancelled."""

    def __init__(self, main: SshStream, open_lanes: OpenLanes) -> None:
        self._main = main
        self._open_lanes = open_lanes
        self._up = Gauge(main.round_trip)
        self._down = Gauge(main.round_trip)
        self._incoming = Reassembly()
        self._lanes: set[SshStream] = set()  # that have not yet said END
        self._idle: asyncio.Queue[SshStream | None] = asyncio.Queue()  # None wakes a writer to its failure
        self._written = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_widened = False
        self._is_invited = False
        self._takes_writes = True
        self._main_has_ended = False
        self._lost_lane = False
        self._closing: asyncio.Task[str] | None = None
        self._start(self._read_main())

    @property
    def was_cut(self) -> bool:
        return self._lost_lane or self._main.was_cut

    def cut(self) -> None:
        self._main.cut()
        self._stop()

    async def read(self, limit: int) -> bytes:
        return await self._incoming.read(limit)

    async def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), stripes.MOST_BYTES):
            if start:
                await asyncio.sleep(0)
            piece = view[start : start + stripes.MOST_BYTES]
            if self._is_invited:
                await self._write_to_a_lane(piece)
            else:
                self._written += len(piece)
                await self._main.write(piece)
                self._measure(self._up, len(piece))

    async def close(self) -> str:
        self._closing = self._closing or asyncio.create_task(self._close(), name="stripes-close")
        return await asyncio.shield(self._closing)

    async def _close(self) -> str:
        self._refuse_writes()
        self._tell_lanes(Record.END.packed(self._written))
        try:
            ending = await self._main.close()
        finally:
            self._stop()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        return "one of its SSH connections dropped" if self._lost_lane else ending

    def _measure(self, gauge: Gauge, count: int) -> None:
        if not self._has_widened and gauge.is_full_after(count, time.monotonic()) and self._takes_writes:
            self._has_widened = True
            self._start(self._open_lanes(self._use_lane))
            self._start(self._refuse_writes_after_exit())

    # Reading.

    async def _read_main(self) -> None:
        offset = 0
        while data := await self._main.read(frames.CHUNK):
            self._measure(self._down, len(data))
            await self._incoming.put(offset, data)
            offset += len(data)
        self._main_has_ended = True
        if self._main.was_cut:
            self._stop()
            return
        self._tell_lanes(Record.EXITED.packed())
        self._end_if_all_is_read()

    async def _use_lane(self, lane: SshStream) -> None:
        if self._main_has_ended or self._closing:
            return
        self._lanes.add(lane)
        try:
            await lane.write(stripes.GO)
            await self._read_lane(lane)
        except (OSError, EOFError):
            self._lost_lane = not self._closing
            self.cut()
            return
        self._lanes.discard(lane)
        self._end_if_all_is_read()
        await asyncio.Future()  # hanging up would end the hub, and other lanes may have more to bring

    async def _read_lane(self, lane: SshStream) -> None:
        """Until its END. A node is a stranger, so a record that makes no sense counts as the lane's loss."""
        is_invited = False
        while True:
            header = b""
            while missing := stripes.HEADER.size - len(header):
                header += await _read_some(lane, missing)
            kind, offset, length = stripes.HEADER.unpack(header)
            if kind == Record.END:
                return
            if kind == Record.INVITED and not is_invited:
                is_invited = self._is_invited = True
                self._idle.put_nowait(lane)
            elif kind == Record.DATA and 0 < length <= stripes.MOST_BYTES:
                end = offset + length
                while offset < end:
                    data = await _read_some(lane, end - offset)
                    await self._incoming.put(offset, data)
                    offset += len(data)
            else:
                raise EOFError

    def _end_if_all_is_read(self) -> None:
        if self._main_has_ended and not self._lanes:
            self._incoming.end()

    # Writing.

    async def _write_to_a_lane(self, piece: memoryview) -> None:
        self._main.end_input()
        lane = await self._idle.get() if self._takes_writes else None
        if not (lane and self._takes_writes):
            raise BrokenPipeError("the stream has ended")
        self._start(self._send(lane, Record.DATA.packed(self._written, piece)))
        self._written += len(piece)

    async def _send(self, lane: SshStream, record: bytes) -> None:
        try:
            await lane.write(record)
        except OSError:  # its reader finds out why
            self._refuse_writes()
        else:
            self._idle.put_nowait(lane)

    def _tell_lanes(self, record: bytes) -> None:
        """A lane writes so little in one go, so this never lands within another record."""

        async def tell(lane: SshStream) -> None:
            with suppress(OSError):
                await lane.write(record)

        for lane in self._lanes:
            self._start(tell(lane))

    async def _refuse_writes_after_exit(self) -> None:
        await self._main.wait_closed()
        self._refuse_writes()

    def _refuse_writes(self) -> None:
        self._takes_writes = False
        self._idle.put_nowait(None)

    # Tasks.

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work, name="stripes")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _stop(self) -> None:
        self._refuse_writes()
        self._incoming.end()
        self._lanes.clear()
        for task in self._tasks:
            task.cancel()


async def _read_some(lane: SshStream, limit: int) -> bytes:
    if not (data := await lane.read(limit)):
        raise EOFError
    return data
