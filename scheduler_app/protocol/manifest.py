"""What one file or folder of `data` holds. The hash of its manifest is its digest, which names it everywhere.

Data is hashed, sent and verified in pieces. A large file is cut into pieces of its own. Small files share
one, and such a group ends at a file whose name hashes to zero. So a new or changed file leaves nearly all
other pieces as they were, and whoever has the old data has most of the new.

Files are reached through `os` and plain strings, because pathlib would double the time for many small ones.
"""

from __future__ import annotations

import hashlib
import json
import os
import stat
import zlib
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from scheduler_app.protocol.frames import Bytes

PIECE = 4 << 20
GROUP = 256  # small files in a piece, on average
BLOCK = 4096  # what a file may take on a disk beyond its size
Span = tuple[str, int, int]  # a file's name, an offset and a length


class Piece(NamedTuple):
    spans: list[Span]
    size: int


@dataclass(frozen=True)
class Manifest:
    files: dict[str, int]  # sizes, by sorted relative path
    hashes: list[str]  # of the pieces
    is_file: bool  # the data is that one file, and not the folder around it

    @classmethod
    def decode(cls, encoded: bytes) -> Manifest:
        return cls(**json.loads(encoded))

    @cached_property
    def encoded(self) -> bytes:
        fields = {"files": self.files, "hashes": self.hashes, "is_file": self.is_file}
        return json.dumps(fields, separators=(",", ":")).encode()

    @cached_property
    def digest(self) -> str:
        return hash_of(self.encoded)

    @cached_property
    def size(self) -> int:
        return sum(self.files.values())

    @cached_property
    def pieces(self) -> list[Piece]:
        """A manifest that is wrong about its hashes gives at most one too many."""
        return list(islice(cut(self.files), len(self.hashes) + 1))

    def room_for(self, pieces: list[int]) -> int:
        return sum(self.pieces[piece].size + BLOCK * len(self.pieces[piece].spans) for piece in pieces)


def hash_of(content: Bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def cut(files: dict[str, int]) -> Iterator[Piece]:
    group: list[Span] = []
    total = 0
    for name, size in files.items():
        is_large = size >= PIECE // 2
        if group and (is_large or total + size > PIECE):
            yield Piece(group, total)
            group = []
            total = 0
        if is_large:
            for offset in range(0, size, PIECE):
                length = min(PIECE, size - offset)
                yield Piece([(name, offset, length)], length)
            continue
        group.append((name, 0, size))
        total += size
        if zlib.crc32(name.encode(errors="surrogatepass")) % GROUP == 0:
            yield Piece(group, total)
            group = []
            total = 0
    if group:
        yield Piece(group, total)


def read_piece(root: str, piece: Piece) -> bytes:
    """It comes out short, and so with another hash, if a file has shrunk."""
    parts = []
    for name, offset, length in piece.spans:
        descriptor = os.open(f"{root}/{name}", os.O_RDONLY | os.O_NONBLOCK)  # a pipe there must not hang us
        try:
            parts.append(os.pread(descriptor, length, offset))
        finally:
            os.close(descriptor)
    return b"".join(parts)


def walk(root: str, left_out: Container[str] = ()) -> Iterator[tuple[str, os.stat_result]]:
    """The regular files under `root`. Links are followed, except those that lead back."""
    waiting: list[tuple[str, tuple[tuple[int, int], ...]]] = [("", ())]
    while waiting:
        prefix, above = waiting.pop()
        folder = os.stat(f"{root}/{prefix}")  # noqa: PTH116
        identity = (folder.st_dev, folder.st_ino)
        if identity in above:
            continue
        with os.scandir(f"{root}/{prefix}") as entries:
            for entry in entries:
                if entry.name in left_out:
                    continue
                found = entry.stat()
                if stat.S_ISREG(found.st_mode):
                    yield prefix + entry.name, found
                elif stat.S_ISDIR(found.st_mode):
                    waiting.append((f"{prefix}{entry.name}/", (*above, identity)))
