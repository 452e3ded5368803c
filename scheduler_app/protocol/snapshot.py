"""A snapshot's zip: unpacking it, and making it from an earlier one and the bytes that differ.

A zip is its members' records, end to end, and then a directory of them. A record has the same bytes in each
snapshot that has that version of the file. So a node asks for the directory first, copies the records that
it has, and asks for the rest. The hash of the whole then shows that the result is right.
"""

from __future__ import annotations

import os
import shutil
import stat
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from scheduler_app.protocol.files import make_way, stays_inside

COPY_BYTES = 1 << 20
MAX_LINK_BYTES = 4096


class Record(NamedTuple):
    identity: str
    offset: int
    size: int


def records_of(snapshot: Path) -> list[Record]:
    """They cover the whole file. The last is the directory, which no other snapshot has."""
    with zipfile.ZipFile(snapshot) as archive:
        members = sorted(archive.infolist(), key=lambda member: member.header_offset)
        offsets = [*(member.header_offset for member in members), archive.start_dir]
    sizes = [
        end - offset for offset, end in zip(offsets, [*offsets[1:], snapshot.stat().st_size], strict=True)
    ]
    identities = [*(f"{member.CRC:x} {member.file_size} {member.filename}" for member in members), ""]
    return list(map(Record, identities, offsets, sizes))


def extract(
    archive: zipfile.ZipFile, members: Iterable[zipfile.ZipInfo], place_of: Callable[[str], tuple[Path, str]]
) -> None:
    """`place_of` gives a member's folder, and its name from there. A link that leads out is left out."""
    for member in members:
        folder, name = place_of(member.filename)
        path = make_way(folder, name)
        mode = member.external_attr >> 16
        if member.is_dir():
            path.mkdir(exist_ok=True)
        elif stat.S_ISLNK(mode):
            with archive.open(member) as reader:
                link = os.fsdecode(reader.read(MAX_LINK_BYTES))
            if stays_inside(name, link):
                path.symlink_to(link)
        else:
            with archive.open(member) as reader, path.open("wb") as writer:
                shutil.copyfileobj(reader, writer, COPY_BYTES)
            if mode & stat.S_IXUSR:
                path.chmod(0o755)


def read_ranges(path: Path, ranges: Iterable[tuple[int, int]], most: int) -> Iterator[bytes]:
    """The bytes of each offset and size, end to end, in pieces of up to `most`."""
    piece = bytearray()
    with path.open("rb") as file:
        for offset, size in ranges:
            file.seek(offset)
            while size and (part := file.read(min(size, most - len(piece)))):
                size -= len(part)
                piece += part
                if len(piece) == most:
                    yield bytes(piece)
                    piece.clear()
    if piece:
        yield bytes(piece)
