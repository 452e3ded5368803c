"""Frames over file descriptors, for the blocking code on a node."""

from __future__ import annotations

import os
import select
import threading
from collections.abc import Iterable
from typing import Any

from scheduler_app.wire import frames
from scheduler_app.wire.frames import Bytes


class Channel:
    """Any thread may write; one reads. Reading raises EOFError at the end, or after `patience` of silence."""

    def __init__(self, reads: int, writes: int) -> None:
        self.reads, self.writes = reads, writes
        self.patience: float | None = None
        self._writing = threading.Lock()
        self._data_left = 0

    def send(self, type: str, data: Iterable[Bytes] = (), **fields: Any) -> None:
        self.write(frames.message_frame(type, **fields))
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

    def read_frame(self) -> tuple[int, bytearray]:
        kind, length = self._read_header()
        body = bytearray(length)
        self._fill(memoryview(body))
        return kind, body

    def forward(self, kind: int, body: Bytes) -> None:
        self.write(frames.HEADER.pack(kind, len(body)), body)

    def receive(self) -> dict[str, Any]:
        return frames.parse_message(self.read_frame()[1])

    def receive_into(self, target: memoryview) -> None:
        """Fills `target` with the next bytes of the data that follows a message."""
        while target:
            if not self._data_left:
                _, self._data_left = self._read_header()
            count = min(len(target), self._data_left)
            self._fill(target[:count])
            target, self._data_left = target[count:], self._data_left - count

    def _read_header(self) -> tuple[int, int]:
        header = bytearray(frames.HEADER.size)
        self._fill(memoryview(header))
        return frames.parse_header(header)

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
            target = target[count:]
