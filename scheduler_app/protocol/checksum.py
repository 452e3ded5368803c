"""An update's data ends with its CRC-32, so that bytes which were spoiled on the way are never merged."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator

from scheduler_app.protocol.frames import Bytes

CHECKSUM_BYTES = 4


class Checksum:
    def __init__(self) -> None:
        self._value = 0

    def add(self, data: Bytes) -> None:
        self._value = zlib.crc32(data, self._value)

    def __bytes__(self) -> bytes:
        return self._value.to_bytes(CHECKSUM_BYTES, "little")


def with_checksum(parts: Iterable[memoryview]) -> Iterator[memoryview]:
    checksum = Checksum()
    for part in parts:
        checksum.add(part)
        yield part
    yield memoryview(bytes(checksum))
