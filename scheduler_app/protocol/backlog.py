"""What one end of a stream has written, and the other is not known to have read.

After a cut each end says how many bytes it has read, and the other sends the rest again.
"""

from __future__ import annotations

from collections import deque

from scheduler_app.protocol.frames import Bytes, ProtocolError


class Backlog:
    def __init__(self) -> None:
        self.writes: deque[tuple[Bytes, ...]] = deque()  # nothing may change their bytes meanwhile
        self.start = 0  # the place of the first in the stream
        self.end = 0

    def __len__(self) -> int:
        return self.end - self.start

    def add(self, *parts: Bytes) -> None:
        self.writes.append(parts)
        self.end += sum(map(len, parts))

    def confirm(self, received: int) -> None:
        """Forgets the writes that have arrived whole."""
        while self.writes:
            end_of_first = self.start + sum(map(len, self.writes[0]))
            if end_of_first > received:
                return
            self.writes.popleft()
            self.start = end_of_first

    def check(self, received: int) -> None:
        if not self.start <= received <= self.end:
            raise ProtocolError("a count of bytes that it cannot have read")

    def after(self, received: int) -> list[memoryview]:
        """All that follows so many bytes, and has not been confirmed since."""
        rest = []
        to_skip = max(0, received - self.start)
        for parts in self.writes:
            for part in parts:
                if to_skip < len(part):
                    rest.append(memoryview(part)[to_skip:])
                to_skip = max(0, to_skip - len(part))
        return rest
