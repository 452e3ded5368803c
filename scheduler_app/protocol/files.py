"""What travels of a file beside its bytes, and how a folder of such files is read and written safely.

A stranger names these files and links, so two rules keep all inside the folder. Nothing is ever written
through a link. And a link's target goes up only at its start, no higher than the folder, and then only down.
Since the link lies in real folders, going up stays inside, and going down can only meet other such links.
"""

from __future__ import annotations

import os
import posixpath
import stat
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

MAX_DEPTH = 32
CROWDED = 1000  # files in one folder, which is then a data set or samples
WEIGHTS_SUFFIXES = (
    ".pt",
    ".pth",
    ".ckpt",
    ".safetensors",
    ".bin",
    ".pkl",
    ".pth.tar",
    ".distcp",
    ".onnx",
    ".gguf",
)


@dataclass(frozen=True)
class Entry:
    """One version of a file, or of a link."""

    size: int
    modified: int  # in nanoseconds
    mode: int
    link: str = ""  # its target

    @classmethod
    def of(cls, status: os.stat_result) -> Entry:
        return cls(status.st_size, max(0, status.st_mtime_ns), status.st_mode & 0o777)


def entries(root: Path, left_out: Collection[str] = ()) -> Iterator[tuple[str, Entry]]:
    """The files and links under `root`, by name. No link is followed, and files may vanish meanwhile."""
    prefixes = [""]
    for prefix in prefixes:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for found in list(os.scandir(root / prefix)):
                name = prefix + found.name
                if name in left_out or found.name == "__pycache__":
                    continue
                if found.is_dir(follow_symlinks=False):
                    prefixes.append(f"{name}/")
                elif entry := entry_at(found.path):
                    yield name, entry


def entry_at(path: Path | str) -> Entry | None:
    """None unless it is a file or a link."""
    with suppress(OSError):
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            return Entry(0, max(0, status.st_mtime_ns), 0o777, os.readlink(path))  # noqa: PTH115 (as written)
        if stat.S_ISREG(status.st_mode):
            return Entry.of(status)
    return None


def stays_inside(name: str, link: str = "") -> bool:
    path = PurePosixPath(name)
    target = PurePosixPath(link)
    if path.is_absolute() or ".." in path.parts or not 0 < len(path.parts) <= MAX_DEPTH:
        return False
    ups = target.parts.count("..")
    return not target.is_absolute() and ".." not in target.parts[ups:] and ups < len(path.parts)


def target_of(name: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), link))


def make_way(root: Path, name: str) -> Path:
    """The path at which to write `name`. Any link on the way there is removed."""
    path = root
    for part in PurePosixPath(name).parts:
        path.mkdir(parents=True, exist_ok=True)
        path /= part
        if path.is_symlink():
            path.unlink()
    return path


def write_link(root: Path, name: str, entry: Entry) -> None:
    path = make_way(root, name)
    path.unlink(missing_ok=True)
    path.symlink_to(entry.link)
    stamp(path, entry)


def stamp(path: Path, entry: Entry) -> None:
    """Gives it the entry's time and mode. Its owner can always read it."""
    if not entry.link:
        path.chmod(entry.mode & 0o777 | stat.S_IRUSR)
    os.utime(path, ns=(entry.modified, entry.modified), follow_symlinks=False)


def folder_times(files: dict[str, Entry]) -> dict[str, int]:
    """A folder is as old as the newest file in it, so the newest checkpoint is still the newest folder."""
    times: dict[str, int] = {}
    for name, entry in files.items():
        for folder in folders_of(name):
            times[folder] = max(times.get(folder, 0), entry.modified)
    return times


def stamp_folders(root: Path, files: dict[str, Entry]) -> None:
    for folder, modified in folder_times(files).items():
        os.utime(root / folder, ns=(modified, modified), follow_symlinks=False)


def folders_of(name: str) -> list[str]:
    """From the outermost to the innermost."""
    return [name[:index] for index, character in enumerate(name) if character == "/"]


def is_weights(name: str) -> bool:
    return name.endswith(WEIGHTS_SUFFIXES)


def by_worth(files: dict[str, Entry]) -> list[str]:
    """For when not all fit. Checkpoints lead, crowded folders trail, and otherwise the newer is first."""
    counts = Counter(map(posixpath.dirname, files))
    checkpoints = {posixpath.dirname(name) for name in files if is_weights(name)} - {""}

    def worth(name: str) -> tuple[bool, bool, int]:
        folder = posixpath.dirname(name)
        is_checkpoint = is_weights(name) or (folder in checkpoints and counts[folder] < CROWDED)
        return is_checkpoint, is_checkpoint or counts[folder] < CROWDED, files[name].modified

    return sorted(sorted(files), key=worth, reverse=True)
