"""Makes the manifest of a file or folder where it lies, and tells whether it still fits.

A piece's hash is remembered under a stamp of its files' names, sizes and times. So only what was touched is
read again. The time of the last change of status is among them, as no program can set that back.
"""

import json
import os
import stat
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from scheduler_app.errors import BadInput
from scheduler_app.protocol.data_store import write_whole
from scheduler_app.protocol.manifest import Manifest, Piece, cut, hash_of, read_piece, walk

# Other hidden files go along, since formats such as Zarr need theirs.
LEFT_OUT = frozenset([".git", ".env", ".DS_Store", ".ipynb_checkpoints", "__pycache__"])
THREADS = min(8, os.cpu_count() or 1)
OnProgress = Callable[[int, int], None]  # takes the bytes that are done, and all of them
OnTask = Callable[[str, int, int], None]  # the same, after what is being done


def unseen(what: str, done: int, total: int) -> None:
    """The OnTask of a caller who shows nothing."""


def survey(path: Path, memory: Path, on_progress: OnProgress = lambda done, total: None) -> Manifest:
    """`memory` is a folder in which hashes are remembered."""
    try:
        source = Source(path, memory)
        if not source.files:
            raise BadInput(f"data names {path}, which holds no file.", "data")
        return Manifest(source.files, list(source.hashes(on_progress)), source.is_file)
    except FileNotFoundError as error:
        where = Path(error.filename or path)
        fault = "a link that leads nowhere" if where.is_symlink() else "no file or folder"
        raise BadInput(f"data names {where}, which is {fault}. Check the path.", "data") from None
    except OSError as error:
        raise BadInput(f"data cannot read {error.filename or path}: {error.strerror}.", "data") from None


def what_changed(path: Path, manifest: Manifest, memory: Path, on_progress: OnProgress) -> str | None:
    """The first difference from the manifest, in a few words."""
    try:
        source = Source(path, memory)
        if source.files != manifest.files:
            name = min(name for name, _ in source.files.items() ^ manifest.files.items())
            how = "is new" if name not in manifest.files else "differs" if name in source.files else "is gone"
            return f"{name!a} {how}"
        with closing(source.hashes(on_progress)) as hashes:
            for found, expected, piece in zip(hashes, manifest.hashes, manifest.pieces, strict=True):
                if found != expected:
                    latest = max((name for name, _, _ in piece.spans), key=source.changed_at)
                    return f"{latest!a} differs"
    except OSError as error:
        return f"{error.filename or path!a}: {error.strerror}"
    return None


def root_of(path: Path, manifest: Manifest) -> str:
    return str(path.parent if manifest.is_file else path)


class FileFacts(NamedTuple):
    size: int
    modified_at: int  # This and the next are nanoseconds.
    changed_at: int


class Source:
    def __init__(self, path: Path, memory: Path) -> None:
        top = path.stat()
        self.is_file = not stat.S_ISDIR(top.st_mode)
        if self.is_file and not stat.S_ISREG(top.st_mode):
            raise OSError(0, "it is a device or a pipe, not a file")
        self.root = str(path.parent if self.is_file else path)
        found = [(path.name, top)] if self.is_file else walk(self.root, LEFT_OUT)
        self._facts = {
            name: FileFacts(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in found
        }
        self.files = {name: self._facts[name].size for name in sorted(self._facts)}
        self._memory = memory / hash_of(os.fsencode(path))

    def changed_at(self, name: str) -> int:
        return self._facts[name].changed_at

    def hashes(self, on_progress: OnProgress) -> Generator[str, None, None]:
        pieces = {self._stamp(piece): piece for piece in cut(self.files)}
        remembered = self._recall()
        known = {}
        new = {stamp: piece for stamp, piece in pieces.items() if stamp not in remembered}
        done = 0
        total = sum(piece.size for piece in new.values())
        with closing(self._hashed(list(new.values()))) as fresh:
            for stamp, piece in pieces.items():
                known[stamp] = remembered.get(stamp) or next(fresh)
                if stamp in new:
                    on_progress(done := done + piece.size, total)
                yield known[stamp]
        if known != remembered:
            with suppress(OSError):  # it only saves time
                write_whole(self._memory, json.dumps(known).encode())

    def _hashed(self, pieces: list[Piece]) -> Generator[str, None, None]:
        """Threads take the large files. On small ones they would only fight over the interpreter."""
        pool = ThreadPoolExecutor(THREADS, "hash")
        try:
            futures = [pool.submit(self._hash, piece) if len(piece.spans) == 1 else None for piece in pieces]
            for piece, future in zip(pieces, futures, strict=True):
                yield future.result() if future else self._hash(piece)
        finally:
            pool.shutdown(cancel_futures=True)

    def _hash(self, piece: Piece) -> str:
        content = read_piece(self.root, piece)
        if len(content) != piece.size:
            raise OSError(0, "it changed while it was read")
        return hash_of(content)

    def _stamp(self, piece: Piece) -> str:
        return hash_of(
            ascii([(name, offset, tuple(self._facts[name])) for name, offset, _ in piece.spans]).encode()
        )[:32]

    def _recall(self) -> dict[str, str]:
        with suppress(OSError, ValueError):
            return dict(json.loads(self._memory.read_bytes()))
        return {}
