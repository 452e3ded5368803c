"""All that another machine can run in a depot: it puts chunks into one folder, and gets chunks from it.

    python -I -S door.py FOLDER

A parcel is a row of chunks, NAME.0, NAME.1 and so on, so that several connections can carry it at once.
Names are secrets, and nothing lists them. After GREETING, which sets our bytes off from a login's:

    put NAME.N SIZE, and then the bytes  ->  DONE
    get NAME.N                           ->  the size in 4 bytes, and the bytes, once they are there

A run's `data` is not copied into the folder. Its chunks only say where the bytes lie, and nobody can put one.

The other end is a stranger, and anything else ends the program. It needs only the standard library, so that
it starts at once.
"""

from __future__ import annotations

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

CHUNK = 2 << 20  # what one SSH channel has under way at most
GREETING = b"roundhouse door 1\n"
DONE = b"+"
REQUEST_BYTES = 128  # filled up with spaces
SIZE_BYTES = 4
POLL_SECONDS = 0.002
LONGEST_POLL = 0.05
ABANDONED_SECONDS = 900  # without the depot's heartbeat, which touches its folder
INCOMING = "in-"  # begins every name that may be put. The depot's own begin otherwise
OFFERED = "data-"  # begins the name of a parcel whose chunks are lists of a path, an offset and a length
PUT = re.compile(rb"put (in-[a-z\d-]{1,80}\.\d{1,9}) (\d{1,7})")
GET = re.compile(rb"get ([a-z\d-]{1,90}\.\d{1,9})")


def chunks_of(parcel: str, size: int) -> list[tuple[str, int]]:
    """The name and size of each."""
    return [(f"{parcel}.{start // CHUNK}", min(CHUNK, size - start)) for start in range(0, size, CHUNK)]


def in_chunks(parts: Iterable[bytes | bytearray | memoryview]) -> Iterator[bytes]:
    chunk = bytearray()
    for part in parts:
        rest = memoryview(part)
        while rest:
            room = CHUNK - len(chunk)
            chunk += rest[:room]
            rest = rest[room:]
            if len(chunk) == CHUNK:
                yield bytes(chunk)
                chunk.clear()
    if chunk:
        yield bytes(chunk)


def next_pause(waited: float) -> float:
    """Between two looks for a chunk. It costs a wait a fiftieth of its length."""
    return min(LONGEST_POLL, max(POLL_SECONDS, waited / 50))


def write_chunk(path: Path, data: bytes | bytearray | memoryview) -> None:
    """Nobody sees it until it is whole."""
    draft = path.with_name(f"_{os.getpid()}-{path.name}")
    draft.write_bytes(data)
    draft.replace(path)


def request(text: str) -> bytes:
    return text.ljust(REQUEST_BYTES).encode()


def serve(folder: Path, read: Callable[[int], bytes | bytearray], write: Callable[[bytes], object]) -> None:
    """`read` gives fewer bytes only at the end."""
    write(GREETING)
    while True:
        asked = bytes(read(REQUEST_BYTES)).rstrip(b" ")
        if (put := PUT.fullmatch(asked)) and int(put[2]) <= CHUNK:
            data = read(int(put[2]))
            if len(data) < int(put[2]):
                return
            write_chunk(folder / put[1].decode(), data)
            write(DONE)
        elif get := GET.fullmatch(asked):
            name = get[1].decode()
            data = _awaited(folder / name)
            if name.startswith(OFFERED):
                data = b"".join(_read_span(*span) for span in json.loads(data))
            write(len(data).to_bytes(SIZE_BYTES, "little") + data)
        else:
            return


def _awaited(path: Path) -> bytes:
    """Raises FileNotFoundError once the depot has closed."""
    began = time.monotonic()
    while not path.exists() and path.parent.exists():
        time.sleep(next_pause(time.monotonic() - began))
    return path.read_bytes()


def _read_span(path: str, offset: int, length: int) -> bytes:
    with Path(path).open("rb", buffering=0) as file:
        return os.pread(file.fileno(), length, offset)


def _answer(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    own_folder = Path(sys.argv[1])
    try:
        # A depot that was killed has left its key behind.
        if time.time() - own_folder.stat().st_mtime > ABANDONED_SECONDS:
            sys.exit("The depot has closed")
        serve(own_folder, sys.stdin.buffer.read, _answer)
    except OSError as error:
        sys.exit(f"The depot's folder failed: {error.strerror}")
