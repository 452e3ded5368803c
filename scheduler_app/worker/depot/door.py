"""All that another machine can run in a depot: it puts chunks into one folder, and gets chunks from it.

    python -I -S door.py FOLDER

A parcel is a row of chunks, NAME.0, NAME.1 and so on, so that several connections can carry it at once.
Names are secrets, and nothing lists them. After GREETING, which sets our bytes off from a login's:

    put NAME.N SIZE, a newline, the bytes   ->  DONE
    get NAME.N, a newline                   ->  the size in 4 bytes, and the bytes. It waits until they are
    there

The other end is a stranger, and anything else ends the program. It needs only the standard library, so that
it starts at once.
"""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from io import BufferedReader, BufferedWriter
from pathlib import Path

CHUNK = 2 << 20  # what one SSH channel has under way at most
GREETING = b"roundhouse door 1\n"
DONE = b"+"
SIZE_BYTES = 4
POLL_SECONDS = 0.002
LONGEST_POLL = 0.05
INCOMING = "in-"  # begins every name that may be put. The depot's own begin otherwise
PUT = re.compile(rb"put (in-[a-z\d-]{1,80}\.\d{1,9}) (\d{1,7})\n")
GET = re.compile(rb"get ([a-z\d-]{1,90}\.\d{1,9})\n")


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


def serve(folder: Path, requests: BufferedReader, answers: BufferedWriter) -> None:
    answers.write(GREETING)
    answers.flush()
    while line := requests.readline(200):
        if (put := PUT.fullmatch(line)) and int(put[2]) <= CHUNK:
            data = requests.read(int(put[2]))
            if len(data) < int(put[2]):
                return
            write_chunk(folder / put[1].decode(), data)
            answers.write(DONE)
        elif get := GET.fullmatch(line):
            data = _awaited(folder / get[1].decode())
            answers.write(len(data).to_bytes(SIZE_BYTES, "little"))
            answers.write(data)
        else:
            return
        answers.flush()


def _awaited(path: Path) -> bytes:
    """Raises FileNotFoundError once the depot has closed."""
    began = time.monotonic()
    while not path.exists() and path.parent.exists():
        time.sleep(next_pause(time.monotonic() - began))
    return path.read_bytes()


if __name__ == "__main__":
    try:
        with open(0, "rb") as requests, open(1, "wb") as answers:
            serve(Path(sys.argv[1]), requests, answers)
    except OSError as error:
        sys.exit(f"The depot's folder failed: {error.strerror}")
