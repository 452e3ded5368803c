"""Saves a run's files for the user, whether they come over HTTP, over a command's link or from this disk."""

import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from scheduler_app.errors import RoundhouseError
from scheduler_app.protocol.files import (
    Entry,
    entries,
    make_way,
    stamp,
    stamp_folders,
    stays_inside,
    write_link,
)


class Destination:
    """A folder that receives files with their times, modes and links. Nothing is written outside it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._saved: dict[str, Entry] = {}

    def save(self, name: str, entry: Entry, write_at: Callable[[Path], object]) -> None:
        """`write_at` makes the file's content, and is not called for a link. "." is the root as one file."""
        is_root = name == "." and not entry.link
        if not (is_root or stays_inside(name, entry.link)):
            raise RoundhouseError(f"A file was sent that lies outside {self.root}.")
        if entry.link:
            write_link(self.root, name, entry)
        else:
            path = make_way(self.root, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_at(path)
            stamp(path.resolve(), entry)
        self._saved[name] = entry

    def finish(self) -> None:
        """Folders get their times last, since each new file would change them."""
        stamp_folders(self.root, self._saved)


def copy_files(source: Path, target: Path) -> None:
    destination = Destination(target)
    for name, entry in entries(source):
        if stays_inside(name, entry.link):
            with suppress(FileNotFoundError):  # A live run has removed it meanwhile.
                destination.save(name, entry, partial(_copy, source / name))
    destination.finish()


def _copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, replacing(target) as copy:
        shutil.copyfileobj(original, copy)


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """Gives a file that takes the place of `target` once it is whole. A broken link leaves no half of one."""
    target = target.resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            yield file
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
