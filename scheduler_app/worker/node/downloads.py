"""The snapshots that a node is sent once, and keeps by their SHA-256."""

from __future__ import annotations

import hashlib
import json
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from scheduler_app.protocol import messages as m
from scheduler_app.protocol.frames import CHUNK
from scheduler_app.protocol.snapshot import Record, read_ranges, records_of
from scheduler_app.worker import folders, processes
from scheduler_app.worker.node.environment import BuildFailed
from scheduler_app.worker.node.receiving import NextFrame, receive_file

EARLIER_SNAPSHOTS = 4  # that are searched for unchanged files
DAMAGED = "The job's files are damaged in the coordinator's data folder. Submit it again."


@dataclass
class Stretch:
    """Bytes of an earlier snapshot here, or else of the wanted one on the coordinator."""

    earlier: Path | None
    offset: int
    size: int


class Downloads:
    def __init__(self, home: Path, send: Callable[[m.FromWorker], None], next_frame: NextFrame) -> None:
        self.folder = home / "downloads"
        self.send = send
        self.next_frame = next_frame

    def snapshot(self, digest: str) -> Path:
        path = self.folder / digest
        with processes.locked(path):
            if not path.exists():
                draft = path.with_suffix(".part")
                # The second try is for when an earlier snapshot is not what its directory says.
                hashes = (write_hashed(draft, self._assembled(known)) for known in (self._earlier(), {}))
                if digest not in hashes:
                    raise BuildFailed(DAMAGED)
                draft.rename(path)
            folders.in_use(path)
        return path

    def left_behind(self) -> list[m.LeftBehind]:
        self.send(m.NeedLeftBehind())
        return list(json.loads(self._receive()))

    def _earlier(self) -> dict[str, Stretch]:
        """The records of the snapshots that were used last, by their identities."""
        snapshots = filter(zipfile.is_zipfile, self.folder.glob("[0-9a-f]" * 64))
        known: dict[str, Stretch] = {}
        for path in sorted(snapshots, key=lambda path: path.stat().st_mtime)[-EARLIER_SNAPSHOTS:]:
            with suppress(zipfile.BadZipFile):
                known |= {
                    record.identity: Stretch(path, record.offset, record.size) for record in records_of(path)
                }
        known.pop("", None)
        return known

    def _assembled(self, known: dict[str, Stretch]) -> Iterator[bytes]:
        self.send(m.NeedRecords())
        records = [Record(*fields) for fields in json.loads(self._receive())]
        stretches = _stretches(records, known)
        self.send(m.NeedRanges([(part.offset, part.size) for part in stretches if not part.earlier]))
        arrived = b""
        for part in stretches:
            if part.earlier:
                yield from read_ranges(part.earlier, [(part.offset, part.size)], CHUNK)
                continue
            left = part.size
            while left:
                arrived = arrived or self._receive()
                piece = arrived[:left]
                arrived = arrived[left:]
                left -= len(piece)
                yield piece

    def _receive(self) -> bytes:
        return zlib.decompress(b"".join(receive_file(self.next_frame)))


def write_hashed(target: Path, chunks: Iterable[bytes | bytearray]) -> str:
    """Returns the SHA-256."""
    received = hashlib.sha256()
    with target.open("wb") as file:
        for chunk in chunks:
            received.update(chunk)
            file.write(chunk)
    return received.hexdigest()


def _stretches(records: list[Record], known: dict[str, Stretch]) -> list[Stretch]:
    """Neighbours from one source are joined."""
    stretches: list[Stretch] = []
    for record in records:
        own = known.get(record.identity)
        part = own if own and own.size == record.size else Stretch(None, record.offset, record.size)
        last = stretches[-1] if stretches else None
        if last and last.earlier == part.earlier and last.offset + last.size == part.offset:
            last.size += part.size
        else:
            stretches.append(Stretch(part.earlier, part.offset, part.size))
    return stretches
