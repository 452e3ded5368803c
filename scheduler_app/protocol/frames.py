"""A stream is a row of frames: a kind byte, a length, and that many bytes.

A MESSAGE is a JSON object with a `type`, as messages.py defines them. Any data of it follows in DATA frames.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Iterator
from typing import Any

HEADER = struct.Struct("<BI")
MESSAGE, DATA = 1, 2
CHUNK = 1 << 20
LIMITS = {MESSAGE: 16 << 20, DATA: CHUNK}

Bytes = bytes | bytearray | memoryview


class ProtocolError(Exception):
    """The other side sent something that no version of it should."""


def parse_header(header: Bytes) -> tuple[int, int]:
    kind, length = HEADER.unpack(header)
    if not 0 < length <= LIMITS.get(kind, 0):
        raise ProtocolError(f"a frame of kind {kind} and {length} bytes")
    return kind, length


def parse_message(body: bytes | bytearray) -> dict[str, Any]:
    try:
        message = json.loads(body)
    except (ValueError, RecursionError):
        raise ProtocolError("a message that is not JSON") from None
    if not isinstance(message, dict) or not isinstance(message.get("type"), str):
        raise ProtocolError("a message without a type")
    return message


def data_frames(parts: Iterable[Bytes]) -> Iterator[tuple[bytes, Bytes]]:
    """The headers and bodies that carry `parts`. Large parts are not copied; small ones share a frame.

    A part's memory may be reused once the next part is asked for.
    """
    small = bytearray()
    for part in parts:
        view = memoryview(part)
        is_small = len(view) < CHUNK // 16
        if small and (not is_small or len(small) + len(view) > CHUNK):
            yield HEADER.pack(DATA, len(small)), small
            small = bytearray()
        if is_small:
            small += view
            continue
        for start in range(0, len(view), CHUNK):
            body = view[start : start + CHUNK]
            yield HEADER.pack(DATA, len(body)), body
    if small:
        yield HEADER.pack(DATA, len(small)), small
