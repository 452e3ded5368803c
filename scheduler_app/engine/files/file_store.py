"""A run's files on the coordinator's disk.

    files/                       what the job has written, with its times, modes and links
    versions/before-restart-N/   what a restarted worker then replaced or removed
    versions/unfinished/         the parts of saves that were cut off
    files.json                   for each file, its hash and the start of a worker that wrote it

A start is told by its time. So a file of another start than the delivery's is from before a restart, or else
the delivery is: a node may hold files for long, while the run goes on elsewhere.
"""

import errno
import hashlib
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from scheduler_app.engine.files.delivery import NO_ROOM, Arrival, Delivery
from scheduler_app.protocol.contract import MAX_OUTPUT_DIR_BYTES, MAX_OUTPUT_DIR_FILES, MAX_SCRIPT_BYTES
from scheduler_app.protocol.files import (
    Entry,
    by_worth,
    entries,
    entry_at,
    folders_of,
    make_way,
    stamp,
    write_link,
)
from scheduler_app.protocol.frames import CHUNK
from scheduler_app.spec.settings import Settings

UNFINISHED = "unfinished"


def most_file_bytes(settings: Settings) -> int:
    return MAX_SCRIPT_BYTES if settings.is_script else MAX_OUTPUT_DIR_BYTES


class Origin(BaseModel):
    rank: int = 0
    start: float = 0.0
    digest: str = ""
    size: int = 0  # with the next, what the file was like when it had that digest
    modified: int = 0


class Index(BaseModel):
    format: int = 1
    restarted: list[float] = []  # the starts that have versions
    origins: dict[str, Origin] = {}
    spare: dict[str, None] = {}  # these go when room is needed, in their order


class Room:
    """What a folder may still take."""

    def __init__(self, folder: Path, most_bytes: int, most_files: int) -> None:
        self.sizes = {name: entry.size for name, entry in entries(folder)}
        self.bytes_left = most_bytes - sum(self.sizes.values())
        self.most_files = most_files

    def take(self, name: str, size: int) -> bool:
        growth = size - self.sizes.get(name, 0)
        files = len(self.sizes) if name in self.sizes else len(self.sizes) + 1
        if growth > self.bytes_left or files > self.most_files:
            return False
        self.sizes[name] = size
        self.bytes_left -= growth
        return True

    def free(self, name: str) -> None:
        self.bytes_left += self.sizes.pop(name, 0)


class FileStore:
    """One thread at a time may use it."""

    def __init__(self, run_folder: Path, most_bytes: int, workers: int, *, is_script: bool) -> None:
        self.folder = run_folder / "files"
        self.versions = run_folder / "versions"
        self.limits = (most_bytes * workers, MAX_OUTPUT_DIR_FILES * workers)
        self.is_script = is_script
        self._index_path = run_folder / "files.json"
        self._versions_room: Room | None = None
        self.has_dropped_versions = False
        try:
            self.index = Index.model_validate_json(self._index_path.read_bytes())
        except (FileNotFoundError, ValidationError):  # its files then count as from before a restart
            self.index = Index()

    def names_of(self, ranks: set[int]) -> set[str]:
        return {name for name, origin in self.index.origins.items() if origin.rank in ranks}

    def listing(self, rank: int, *, is_whole: bool = False) -> dict[str, dict[str, int | str]]:
        """What a start of `rank` gets back: its own files, and on rank 0 or if `is_whole` all."""
        own = self.names_of({rank})
        return {
            name: vars(entry) | {"digest": "" if entry.link else self._digest(name, entry)}
            for name, entry in entries(self.folder)
            if rank == 0 or is_whole or name in own
        }

    def keep(self, delivery: Delivery, rank: int, taken: set[str]) -> None:
        """Notes in the delivery what it refuses. `taken` are the names that belong to a lower rank."""
        if not (delivery.files or delivery.removed or delivery.spare):
            return
        self.index.spare |= dict.fromkeys(set(delivery.spare) - taken)
        if delivery.refused or delivery.secret:  # what was to replace them may be among those
            delivery.refused |= dict.fromkeys(delivery.removed, "")
        elif self.is_script:  # it removes its old checkpoints, and expects them to be gone
            for name in set(delivery.removed) - taken:
                self._remove(name, rank, delivery.start)
        else:
            self.index.spare |= dict.fromkeys(set(delivery.removed) - taken)
        room = Room(self.folder, *self.limits)
        arrived = {name: file.entry for name, file in delivery.files.items() if name not in taken}
        for name in arrived:
            self.index.spare.pop(name, None)
        for name in by_worth(arrived):
            try:
                if not self._place(name, delivery.files[name], rank, delivery.start, room):
                    delivery.refused[name] = "the run's files are at their limit"
            except OSError as error:
                is_full = error.errno == errno.ENOSPC
                delivery.refused[name] = NO_ROOM if is_full else f"{name}: {error.strerror}"
        draft = self._index_path.with_suffix(".part")
        draft.write_text(self.index.model_dump_json())
        draft.replace(self._index_path)

    def _place(self, name: str, file: Arrival, rank: int, start: float, room: Room) -> bool:
        """Puts a file among the run's, or among the versions. False if there is no room."""
        origin = self.index.origins.get(name, Origin())
        if not file.entry.link:
            stamp(file.path, file.entry)
        if file.is_unfinished:
            return bool(file.entry.link) or self._set_aside(file.path, f"{UNFINISHED}/{name}")
        if origin.rank == rank and origin.start > start:  # it is the delivery that is from before a restart
            is_known = bool(file.entry.link) or file.digest == origin.digest
            return is_known or self._set_aside(file.path, self._before(start, name))
        while not room.take(name, file.entry.size):
            if not self.index.spare:
                return False
            spare = next(iter(self.index.spare))
            del self.index.spare[spare]
            self._unlink(spare)
            room.free(spare)

        if self._is_from_before(name, rank, start) and not _begins_with(file.path, self.folder / name):
            self._set_aside(self.folder / name, self._before(origin.start, name))
        if file.entry.link:
            write_link(self.folder, name, file.entry)
        else:
            file.path.replace(make_way(self.folder, name))
        is_unchanged = origin.rank == rank and origin.digest == file.digest  # so it is still the old version
        self.index.origins[name] = Origin(
            rank=rank,
            start=origin.start if is_unchanged else start,
            digest=file.digest,
            size=file.entry.size,
            modified=file.entry.modified,
        )
        return True

    def _remove(self, name: str, rank: int, start: float) -> None:
        origin = self.index.origins.get(name, Origin())
        if origin.rank < rank or (origin.rank == rank and origin.start > start):
            return
        if self._is_from_before(name, rank, start):
            self._set_aside(self.folder / name, self._before(origin.start, name))
        self._unlink(name)

    def _unlink(self, name: str) -> None:
        self.index.origins.pop(name, None)
        if self._is_behind_a_link(name):
            return
        with suppress(OSError):
            (self.folder / name).unlink(missing_ok=True)
            for folder in reversed(folders_of(name)):
                (self.folder / folder).rmdir()

    def _is_from_before(self, name: str, rank: int, start: float) -> bool:
        origin = self.index.origins.get(name, Origin())
        entry = entry_at(self.folder / name)
        if not entry or entry.link or self._is_behind_a_link(name):
            return False
        # A script's rank takes a name from a lower one only once that is lost.
        return origin.start != start if origin.rank == rank else self.is_script and origin.rank < rank

    def _is_behind_a_link(self, name: str) -> bool:
        return any((self.folder / folder).is_symlink() for folder in folders_of(name))

    def _before(self, start: float, name: str) -> str:
        """Each start that was cut off has a folder for what it wrote."""
        if start not in self.index.restarted:
            self.index.restarted.append(start)
        return f"before-restart-{self.index.restarted.index(start) + 1}/{name}"

    def _set_aside(self, path: Path, name: str) -> bool:
        """False if the versions are at their limit, which is the same as that of the files."""
        self._versions_room = self._versions_room or Room(self.versions, *self.limits)
        if not self._versions_room.take(name, path.stat().st_size):
            self.has_dropped_versions = True
            return False
        path.replace(make_way(self.versions, name))
        return True

    def _digest(self, name: str, entry: Entry) -> str:
        """As it arrived, so that damage since then shows. A file that someone has edited is hashed anew."""
        origin = self.index.origins.get(name, Origin())
        if origin.digest and (origin.size, origin.modified) == (entry.size, entry.modified):
            return origin.digest
        with (self.folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def _begins_with(new: Path, old: Path) -> bool:
    """As a log does that has only grown."""
    with new.open("rb") as new_file, old.open("rb") as old_file:
        return all(new_file.read(len(chunk)) == chunk for chunk in iter(lambda: old_file.read(CHUNK), b""))
