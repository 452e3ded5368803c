"""Frames over file descriptors, for the blocking code on a node."""

from __future__ import annotations

import logging
import os
import select
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from scheduler_app.protocol import frames
from scheduler_app.protocol.frames import Bytes
from scheduler_app.protocol.messages import Log, Message, ToWorker, read_trusted

Expected = TypeVar("Expected", bound=ToWorker)


class CutShort(Exception):
    """The rest of the data will never come, and this message came instead."""

    def __init__(self, message: ToWorker) -> None:
        self.message = message


class Channel:
    """Any thread may write; one reads. Reading raises EOFError at the end, or after `patience` of silence."""

    def __init__(self, reads: int, writes: int) -> None:
        self.reads, self.writes = reads, writes
        self.patience: float | None = None
        self._writing = threading.Lock()
        self._data_left = self.received = 0

    def send(self, message: Message, data: Iterable[Bytes] = ()) -> None:
        self.write(message.frame())
        for header, body in frames.data_frames(data):
            self.write(header, body)

    def write(self, *parts: Bytes) -> None:
        with self._writing:
            views = [memoryview(part) for part in parts]
            while views:
                written = os.writev(self.writes, views)
                while views and written >= len(views[0]):
                    written -= len(views.pop(0))
                if written:
                    views[0] = views[0][written:]

    def writer(self) -> Callable[[bytes], None]:
        """For an answer of many frames, which is of use only to the one who has asked."""
        return self.write

    def close_in_forks(self) -> None:
        """A data loader's process must not keep the channel open once the trainer is dead."""
        nowhere = os.open(os.devnull, os.O_RDWR)

        def close() -> None:
            os.dup2(nowhere, self.reads, inheritable=False)
            self._writing = threading.Lock()  # the thread that may hold it is not in the fork

        os.register_at_fork(after_in_child=close)

    def confirm(self, received: int) -> None:
        """Takes how much the other side has read."""

    def read_frame(self) -> tuple[int, bytearray]:
        kind, length = self._read_header()
        return kind, self.read(length)

    def read(self, size: int) -> bytearray:
        data = bytearray(size)
        self._fill(memoryview(data))
        return data

    def forward(self, kind: int, body: Bytes) -> None:
        self.write(frames.HEADER.pack(kind, len(body)), body)

    def receive(self) -> ToWorker:
        return read_trusted(self.read_frame()[1])

    def expect(self, kind: type[Expected]) -> Expected:
        message = self.receive()
        assert isinstance(message, kind), message
        return message

    def receive_into(self, target: memoryview) -> None:
        """Fills `target` with the next bytes of the data that follows a message."""
        while target:
            if not self._data_left:
                kind, length = self._read_header()
                if kind == frames.MESSAGE:
                    raise CutShort(read_trusted(self.read(length)))
                self._data_left = length
            count = min(len(target), self._data_left)
            self._fill(target[:count])
            target, self._data_left = target[count:], self._data_left - count

    def _read_header(self) -> tuple[int, int]:
        return frames.parse_header(self.read(frames.HEADER.size))

    def _fill(self, target: memoryview) -> None:
        while target:
            if self.patience and not select.select([self.reads], [], [], self.patience)[0]:
                raise EOFError
            try:
                count = os.readv(self.reads, [target])
            except ConnectionError:
                count = 0
            if not count:
                raise EOFError
            target, self.received = target[count:], self.received + count


def send_logs(channel: Channel) -> None:
    """Our own log lines go to the coordinator's log, and never among what the job prints."""

    class Sender(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            channel.send(Log(record.getMessage()))

    logger = logging.getLogger(__package__)
    logger.addHandler(Sender())
    logger.setLevel(logging.DEBUG)
