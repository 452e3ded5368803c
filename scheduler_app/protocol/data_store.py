"""Copies of data, by their digest: on a node, and on a server that takes uploads.

    DIGEST/manifest
    DIGEST/files/     the data
    DIGEST/held       a byte for each piece, set once that is written
    DIGEST/seal       a hash of the files' sizes and times, as they were when the copy became whole
    DIGEST.lock       shared by all who use the copy, so that nobody removes it

A copy whose seal still fits is whole. Any other is hashed again, be it half sent or harmed since.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO

from scheduler_app.protocol.frames import Bytes
from scheduler_app.protocol.manifest import Manifest, hash_of, read_piece, walk

READ_ONLY = 0o444


class WrongPiece(Exception):
    pass


class Copy:
    def __init__(self, store: Path, digest: str) -> None:
        self.folder = store / digest
        self.root = str(self.folder / "files")
        self._lock = store / f"{digest}.lock"
        self._made: set[str] = set()

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.decode((self.folder / "manifest").read_bytes())

    @property
    def is_begun(self) -> bool:
        try:
            return hash_of((self.folder / "manifest").read_bytes()) == self.folder.name
        except FileNotFoundError:
            return False

    @property
    def is_sealed(self) -> bool:
        return (self.folder / "seal").exists()

    @property
    def content(self) -> Path:
        """The file or folder that it is a copy of."""
        return Path(self.root, *(self.manifest.files if self.manifest.is_file else ()))

    @property
    def unused_for(self) -> float:
        with suppress(FileNotFoundError):
            return time.time() - self.folder.stat().st_mtime
        return 0.0

    def use(self) -> IO[str]:
        """Nobody removes the copy until the result is closed."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        lock = self._lock.open("w")
        fcntl.flock(lock, fcntl.LOCK_SH)
        Path(self.root).mkdir(parents=True, exist_ok=True)
        os.utime(self.folder)
        return lock

    def begin(self, manifest: bytes) -> None:
        write_whole(self.folder / "manifest", manifest)

    def lacking(self) -> list[int]:
        """The pieces that were never written."""
        held = b""
        with suppress(FileNotFoundError):
            held = (self.folder / "held").read_bytes()
        return [index for index, mark in enumerate(held.ljust(len(self.manifest.hashes), b"\0")) if not mark]

    def verify(self, on_piece: Callable[[], None] = lambda: None) -> list[int]:
        """Removes what does not belong, and returns the pieces that must still be written."""
        found = dict(walk(self.root))
        with suppress(FileNotFoundError):
            if (self.folder / "seal").read_text() == _seal_of(found):
                return []
        (self.folder / "seal").unlink(missing_ok=True)
        for name, entry in found.items():
            if entry.st_size > self.manifest.files.get(name, -1):
                Path(self.root, name).unlink()
        held = bytearray(len(self.manifest.hashes))
        for index in sorted(set(range(len(held))).difference(self.lacking())):
            held[index] = self.read(index) is not None
            on_piece()
        (self.folder / "held").write_bytes(held)
        return self.lacking()

    def read(self, index: int) -> bytes | None:
        """None unless the piece is as it should be."""
        try:
            content = read_piece(self.root, self.manifest.pieces[index])
        except OSError:
            return None
        return content if hash_of(content) == self.manifest.hashes[index] else None

    def write(self, index: int, content: Bytes) -> None:
        if hash_of(content) != self.manifest.hashes[index]:
            raise WrongPiece
        rest = memoryview(content)
        for name, offset, length in self.manifest.pieces[index].spans:
            parent, _, _ = name.rpartition("/")
            if parent not in self._made:
                Path(self.root, parent).mkdir(parents=True, exist_ok=True)
                self._made.add(parent)
            is_whole = length == self.manifest.files[name]
            _write_at(f"{self.root}/{name}", rest[:length], offset, READ_ONLY if is_whole else 0o644)
            rest = rest[length:]
        _write_at(str(self.folder / "held"), memoryview(b"\1"), index, 0o644)

    def seal(self) -> None:
        found = dict(walk(self.root))
        for name, entry in found.items():
            if entry.st_mode & 0o222:
                Path(self.root, name).chmod(READ_ONLY)
        write_whole(self.folder / "seal", _seal_of(found).encode())

    def size_on_disk(self) -> int:
        with suppress(OSError):
            return sum(entry.st_blocks * 512 for _, entry in walk(self.root))
        return 0

    def is_in_use(self) -> bool:
        with self._lock.open("w") as lock:
            return not try_lock(lock)

    def remove(self) -> bool:
        """False if it is in use."""
        with self._lock.open("w") as lock:
            if not try_lock(lock):
                return False
            (self.folder / "seal").unlink(missing_ok=True)
            shutil.rmtree(self.folder, ignore_errors=True)
        return True


def copies(store: Path) -> list[Copy]:
    """The longest unused come first."""
    found = (Copy(store, folder.name) for folder in store.glob("[0-9a-f]" * 64))
    return sorted(found, key=lambda entry: -entry.unused_for)


def borrow(copy: Copy, lacking: list[int]) -> Iterator[int]:
    """Fills in the pieces that other copies in the store have too, and yields each."""
    wanted: dict[str, list[int]] = {}
    for index in lacking:
        wanted.setdefault(copy.manifest.hashes[index], []).append(index)
    for other in reversed(copies(copy.folder.parent)):
        if not wanted or other.folder == copy.folder:
            continue
        try:
            hashes = other.manifest.hashes
        except (OSError, ValueError):
            continue
        for theirs, digest in enumerate(hashes):
            content = other.read(theirs) if digest in wanted else None
            if content is not None:
                for index in wanted.pop(digest):
                    copy.write(index, content)
                    yield index


def write_whole(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(content)
    Path(draft.name).replace(path)


def try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _seal_of(found: dict[str, os.stat_result]) -> str:
    versions = [(name, found[name].st_size, found[name].st_mtime_ns) for name in sorted(found)]
    return hash_of(ascii(versions).encode())


def _write_at(path: str, content: memoryview, offset: int, mode: int) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, mode)
    except PermissionError:  # a harmed copy is being mended
        Path(path).chmod(0o644)
        descriptor = os.open(path, os.O_WRONLY)
    try:
        while content:
            written = os.pwrite(descriptor, content, offset)
            content = content[written:]
            offset += written
    finally:
        os.close(descriptor)
