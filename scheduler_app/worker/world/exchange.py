"""Swaps bytes with the other machines, through the coordinator (engine/core/collectives.py).

They go up as notices, so they never wait behind an update. The answers come through a named pipe from the
supervisor, since the process's channel may have no reader yet, or be in the middle of some weights.
"""

from __future__ import annotations

import base64
import os
import threading
from collections.abc import Callable
from pathlib import Path

from scheduler_app.protocol import messages as m
from scheduler_app.worker.channel import Channel

LAST, MORE = b"\0", b"\1"  # the first byte of each part
PROGRESS_SECONDS = 1.0
Wait = Callable[[Callable[[], bool]], bool]


class Exchange:
    def __init__(self, channel: Channel, setup: m.Setup, folder: Path) -> None:
        self.channel = channel
        self.rank = setup.rank
        self.nodes = setup.training["nodes"]
        # A run that has joined puts these in, so that it goes on answering the coordinator while it waits.
        self.wait_until: Wait = lambda has_answer: False
        self.wake: Callable[[], None] = lambda: None
        self._answers = Channel(os.open(folder / m.ANSWERS_PIPE, os.O_RDONLY), -1)
        self._worlds = folder / "worlds"  # a byte for each that any process of this worker has opened
        self._world = 0
        self._number = m.LEAVING
        self._answer: m.Collected | None = None
        self._has_answer = threading.Event()

    def open(self) -> None:
        with self._worlds.open("ab") as worlds:
            self._world = worlds.tell()
            worlds.write(b".")
        self._number = -1
        self.swap(b"")  # the roll call

    def leave(self) -> None:
        """The others wait for this machine no more, until it opens another world."""
        if self._number != m.LEAVING:
            self._number = m.LEAVING
            self.channel.send(m.Collective(self._world, m.LEAVING, ""))

    def swap(self, data: bytes) -> list[bytes | None]:
        """What each machine has sent. None for one that is gone."""
        size = m.collective_part_bytes(self.nodes)
        received: list[list[bytes] | None] = [[] for _ in range(self.nodes)]
        start, has_more = 0, True
        while has_more:
            mark = MORE if start + size < len(data) else LAST
            parts = self._swap_part(mark + data[start : start + size])
            start += size
            has_more = any(part and part.startswith(MORE) for part in parts)
            for rank, part in enumerate(parts):
                earlier = received[rank]
                received[rank] = None if part is None or earlier is None else [*earlier, part[1:]]
        return [None if parts is None else b"".join(parts) for parts in received]

    def _swap_part(self, part: bytes) -> list[bytes | None]:
        self._number += 1
        self._has_answer.clear()
        threading.Thread(target=self._read_answer, name="collective", daemon=True).start()
        self.channel.send(m.Collective(self._world, self._number, base64.b64encode(part).decode()))
        if not self.wait_until(self._has_answer.is_set):
            while not self._has_answer.wait(PROGRESS_SECONDS):
                self.channel.send(m.Progressing())  # waiting for another machine is no stall
        assert self._answer
        parts = [None if text is None else base64.b64decode(text) for text in self._answer.parts]
        parts[self.rank] = part
        return parts

    def _read_answer(self) -> None:
        """A coordinator that has taken over may answer an earlier collective again."""
        while True:
            answer = self._answers.expect(m.Collected)
            if (answer.world, answer.number) == (self._world, self._number):
                break
        self._answer = answer
        self._has_answer.set()
        self.wake()
