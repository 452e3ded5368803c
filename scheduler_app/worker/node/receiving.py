"""Reads a file that the coordinator sends: a message with its size, and then that many bytes of data."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from scheduler_app.protocol import frames

NextFrame = Callable[[], tuple[int, bytearray]]


def receive_file(next_frame: NextFrame) -> Iterator[bytearray]:
    _, announcement = next_frame()
    yield from announced_data(announcement, next_frame)


def announced_data(announcement: bytearray, next_frame: NextFrame) -> Iterator[bytearray]:
    left = frames.parse_message(announcement)["size"]
    while left:
        _, chunk = next_frame()
        yield chunk
        left -= len(chunk)
