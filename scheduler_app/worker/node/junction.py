"""Moves a stream's descriptors over to its lanes, once it has any. protocol/stripes.py has the theory."""

from __future__ import annotations

import os
import select
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass, replace

from scheduler_app.protocol.frames import CHUNK, Bytes
from scheduler_app.worker.channel import Channel

OFFSET = struct.Struct("<Q")
READER, WRITER = b"r", b"w"  # what the holder says first to the hub
LOOK_EVERY = 1 << 20


@dataclass
class Position:
    """How far a stream has come. It goes along when the descriptors are handed over."""

    hub: str = ""  # the socket that its hub would have, in the current folder
    read: int = 0
    written: int = 0


class Junction:
    """One thread at a time may read, and one may write. The descriptors keep their numbers."""

    def __init__(self, reads: int, writes: int) -> None:
        self.position = Position()
        self._reads = reads
        self._writes = writes
        self._reader: socket.socket | None = None
        self._reads_lanes = False
        self._main_output = writes

    def __del__(self) -> None:
        if self._reader:
            self._reader.close()
        if self._writes_lanes:
            os.close(self._main_output)

    def read_into(self, target: memoryview) -> int | None:
        """0 at the end. None if it has turned to the lanes, and is to be asked again."""
        try:
            count = os.readv(self._reads, [target])
        except ConnectionError:
            count = 0
        if self._reader and not (count or self._reads_lanes):
            self._read_lanes(self._reader)
            return None
        self.position.read += count
        if not self._reader and _is_time_to_look(self.position.read, count):
            self._reader = self._join(READER)
        return count

    def note_written(self, count: int) -> None:
        self.position.written += count
        if self._writes_lanes or not _is_time_to_look(self.position.written, count):
            return
        if writer := self._join(WRITER + OFFSET.pack(self.position.written)):
            with writer:
                self._write_lanes(writer)

    def is_hung_up(self, seconds: float) -> bool:
        """Whether the main channel or the hub goes away within that time."""
        watch = select.poll()
        watch.register(self._main_output, 0)
        if self._reader:
            watch.register(self._reader, 0)
        return bool(watch.poll(1000 * seconds))

    @property
    def _writes_lanes(self) -> bool:
        return self._main_output != self._writes

    def _join(self, greeting: bytes) -> socket.socket | None:
        if not self.position.hub:
            return None
        hub = socket.socket(socket.AF_UNIX)
        try:
            hub.connect(self.position.hub)
            hub.sendall(greeting)
        except OSError:
            hub.close()
            return None
        return hub

    def _read_lanes(self, reader: socket.socket) -> None:
        with suppress(OSError):  # the next read finds that the hub has gone
            reader.sendall(OFFSET.pack(self.position.read))
        os.dup2(reader.fileno(), self._reads, inheritable=False)
        self._reads_lanes = True

    def _write_lanes(self, writer: socket.socket) -> None:
        writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK)
        writer.setblocking(os.get_blocking(self._writes))
        self._main_output = os.dup(self._writes)  # closing it would tell the coordinator that we have gone
        os.dup2(writer.fileno(), self._writes, inheritable=False)


def _is_time_to_look(total: int, latest: int) -> bool:
    return total % LOOK_EVERY < latest


class StripedChannel(Channel):
    """A stream from the coordinator. Its first frame never takes the lanes, as it may yet be handed over."""

    def __init__(self, reads: int, writes: int, hub: str) -> None:
        super().__init__(reads, writes)
        self.junction = Junction(reads, writes)
        self._hub = hub
        self._counting = threading.Lock()

    def read_frame(self) -> tuple[int, bytearray]:
        frame = super().read_frame()
        self.junction.position.hub = self._hub
        return frame

    def write(self, *parts: Bytes) -> None:
        with self._counting:
            super().write(*parts)
            self.junction.note_written(sum(map(len, parts)))

    def _fill(self, target: memoryview) -> None:
        while target:
            if self.patience and not select.select([self.reads], [], [], self.patience)[0]:
                raise EOFError
            count = self.junction.read_into(target)
            if count == 0:
                raise EOFError
            if count:
                target = target[count:]
                self.received += count


def position_of(channel: Channel) -> Position:
    """For whoever takes its descriptors over, right after its first frame."""
    return replace(channel.junction.position) if isinstance(channel, StripedChannel) else Position()
