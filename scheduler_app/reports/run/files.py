"""A run's files, and the versions of them that were set aside. Nodes named them, and some are links."""

import os
from dataclasses import dataclass
from pathlib import Path

from scheduler_app.models import JobRun
from scheduler_app.protocol.files import Entry, by_worth, entries, stays_inside
from scheduler_app.reports.formats import natural


@dataclass(frozen=True)
class Listing:
    """For a page, which has room only for those that are worth most."""

    shown: list[tuple[str, Entry]]
    count: int

    def __bool__(self) -> bool:
        return bool(self.count)


def folder_of(run: JobRun, *, versions: bool) -> Path:
    return run.folder / "versions" if versions else run.files_folder


def files_in(folder: Path) -> dict[str, Entry]:
    """By folder, and then by name, with numbers in their order."""

    def place(name: str) -> tuple[object, ...]:
        *folders, own = map(natural, name.split("/"))
        return folders, own

    found = {name: entry for name, entry in entries(folder) if stays_inside(name, entry.link)}
    return {name: found[name] for name in sorted(found, key=place)}


def listing(folder: Path, most: int) -> Listing:
    files = files_in(folder)
    chosen = set(by_worth(files)[:most])
    return Listing([(name, entry) for name, entry in files.items() if name in chosen], len(files))


def file_in(folder: Path, name: str) -> Path | None:
    """Links are followed, but never out of the folder."""
    try:
        path = Path(os.path.realpath(folder / name))
        return path if path.is_relative_to(folder.resolve()) and path.is_file() else None
    except (OSError, ValueError):  # no file can have that name
        return None
