"""Sends back what a job or script has written, and knows what has not come back yet.

A file counts as back only once the coordinator says that it has kept it. Until then it is sent again, and the
worker's folder stays on the node. Of a running script, saves.py holds back what is not finished. Of one that
is cut off, that is sent too, but marked, so that it replaces nothing.
"""

from __future__ import annotations

import os
import posixpath
import shutil
import sys
import time
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from scheduler_app.protocol import frames
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.contract import MAX_OUTPUT_DIR_FILES
from scheduler_app.protocol.files import Entry, by_worth, entries, entry_at, is_weights, stays_inside
from scheduler_app.protocol.outside import OUTSIDE, entries_around, path_for, place_of
from scheduler_app.worker import processes
from scheduler_app.worker.node.file_ledger import Ledger
from scheduler_app.worker.node.saves import Look, Saves, is_database, is_log, superseded
from scheduler_app.worker.remote_files import remote_files

SAVE_SECONDS = 10.0  # that a stop waits for a save that is being written
SMALL = 16 << 20  # bytes
LASTING_SECONDS = 5.0  # no save takes that long over a small file
Write = Callable[[bytes], None]


@dataclass
class Shipment:
    """What was sent, until the coordinator answers."""

    is_complete: bool = False  # it is all that the job wrote
    whole: dict[str, Entry] = field(default_factory=dict)
    unfinished: dict[str, Entry] = field(default_factory=dict)
    gone: list[str] = field(default_factory=list)


class Outputs:
    def __init__(
        self, folder: Path, scratch: Path, setup: m.Setup, ledger: Ledger, *, is_nested: bool = False
    ) -> None:
        """`is_nested` says that the folders around `folder` are the script's too (protocol/outside.py)."""
        self.is_nested = is_nested
        self.folder = folder.resolve()
        self.scratch = scratch
        self.shared = scratch.with_name(m.SHARED_FOLDER)
        self.ledger = ledger
        self.most_bytes = setup.most_file_bytes
        self.is_script = setup.args is not None
        self.left_out = {data["name"] for data in setup.data}
        self._saves = Saves()
        self._shipment = Shipment()
        self._open_since: dict[str, float] = {}
        self._refused: dict[str, Entry] = {}
        self._has_delivered_all = False
        self._has_told_of_outside = False

    def find(self) -> dict[str, Entry]:
        found = (entries_around if self.is_nested else entries)(self.folder, self.left_out)
        return {name: self._portable(name, entry) for name, entry in found}

    def path_of(self, name: str) -> Path:
        return Path(*place_of(self.folder, name)) if self.is_nested else self.folder / name

    def send(self, write: Write, request: m.SendFiles) -> None:
        """Sends the "finished" files while the job runs, the "last" if it is cut off, or "all" at its end."""
        is_running = request.which == "finished"
        is_final = request.which == "all"
        if request.which == "last":
            self._pause_between_saves()
        look = self._look()
        for name in look.changed.intersection(request.skip):
            self.ledger.given[name] = look.found[name]
            self.ledger.kept.pop(name, None)
        changed = self._sendable(write, look.changed - set(request.skip), look.found)
        fitting = self._fitting(look.found)
        wanted = changed & fitting
        if is_running:
            unfinished = self._saves.under_way(look) | self._shrunk(look)
            refused = {name for name in wanted if self._refused.get(name) == look.found[name]}
            wanted -= unfinished | refused
        else:
            unfinished = set() if is_final else self._unfinished(look)
            wanted -= self._set_aside(look, unfinished)

        self._tell_of_outside(write, wanted)
        shipment = Shipment(is_complete=is_final)
        for save in _by_folder({name: look.found[name] for name in wanted}):
            for name, source in self._sources(write, save, is_moving=is_running):
                if self._send_file(write, name, save[name], source, is_unfinished=name in unfinished):
                    sent = shipment.unfinished if name in unfinished else shipment.whole
                    sent[name] = save[name]

        missing = changed - shipment.whole.keys()
        removed = self._removed(look, shipment, missing, is_final=is_final)
        # The coordinator has these, but files that are worth more need their room.
        spare = sorted((self.ledger.kept.keys() & look.found.keys()) - fitting)[:MAX_OUTPUT_DIR_FILES]
        shipment.gone = [*removed, *spare]
        self._shipment = shipment

        left = len(changed - fitting) + len(spare)  # files that stay on the node
        held_for = 0.0  # the age of the oldest file that waits for the rest of its save
        if is_running:  # a file that could not be sent may only have changed meanwhile
            held = (missing & fitting) - look.busy - self._refused.keys()
            held_for = max([0.0, *(look.age_of(look.found[name]) for name in held)])
        else:
            left += len(wanted - shipment.whole.keys() - shipment.unfinished.keys())
        write(m.FilesSent(self.ledger.start, removed, spare, left, str(self.folder), held_for).frame())

    def confirm(self, receipt: m.FilesKept) -> None:
        shipment = self._shipment
        self._shipment = Shipment()
        if shipment.is_complete:
            self._has_delivered_all = True
        refused = set(receipt.refused)
        for name, entry in (shipment.whole | shipment.unfinished).items():
            if name in refused:
                self._refused[name] = entry
            elif name in shipment.whole:
                self.ledger.kept[name] = entry
            else:
                self.ledger.set_aside[name] = entry
        for name in set(shipment.gone) - refused:
            self.ledger.kept.pop(name, None)

    def note_end(self, *, was_killed: bool) -> None:
        """Call it while the job's processes, or their witness, still have their files open."""
        if was_killed and sys.platform != "linux":
            self.note_unseen_end()
        else:
            look = self._look()
            if was_killed:
                self.ledger.cut_short = {name: look.found[name] for name in look.busy}
            self.ledger.ended_at = look.time

    def note_unseen_end(self) -> None:
        """Nobody saw which files were open, so the one that was written last is not trusted."""
        if self.ledger.ended_at is None:
            look = self._look()
            if saves := [name for name in look.changed if not is_log(name)]:
                newest = max(saves, key=lambda name: look.found[name].modified)
                if not zipfile.is_zipfile(self.path_of(newest)):  # as torch.save's is, once it is whole
                    self.ledger.cut_short = {newest: look.found[newest]}
            self.ledger.ended_at = look.time

    def must_stay(self) -> bool:
        """Also for the news that the script has ended, which would otherwise be run again."""
        return self.has_left_files() or bool(self.ledger.story and not self._has_delivered_all)

    def has_left_files(self) -> bool:
        look = self._look()
        return bool(look.changed - self._set_aside(look, self._unfinished(look)))

    def whole_left_files(self) -> set[str]:
        look = self._look()
        return look.changed - self._unfinished(look)

    # Looking.

    def _look(self) -> Look:
        ledger = self.ledger
        found = self.find()
        for name, remote in remote_files(self.shared).items():  # they come and go here as they are needed
            if name not in found or found[name].modified == remote.modified:
                found.pop(name, None)
                ledger.kept.pop(name, None)
        changed = {
            name
            for name, entry in found.items()
            if entry not in (ledger.given.get(name), ledger.kept.get(name))
        }
        written = set(map(str, processes.files_being_written()))  # asked first, to miss no death
        busy = {
            name
            for name in changed
            if not is_log(name)
            and (str(self.path_of(name)) in written or ledger.cut_short.get(name) == found[name])
        }
        now = ledger.ended_at or time.time()
        self._note_lasting({name for name in busy if _may_be_a_log(name, found[name])}, now)
        lasting = frozenset(ledger.lasting)
        return Look(found, dict(ledger.kept), changed, busy, now, lasting, ledger.has_failed)

    def _note_lasting(self, open_now: set[str], now: float) -> None:
        """Such as a log of an unusual name, which must not hold up the checkpoints beside it."""
        self._open_since = {name: self._open_since.get(name, now) for name in open_now}
        lasting = {name for name, since in self._open_since.items() if now - since >= LASTING_SECONDS}
        self.ledger.lasting = sorted(lasting | open_now.intersection(self.ledger.lasting))

    def _portable(self, name: str, entry: Entry) -> Entry:
        """A link into the folder becomes a relative one, and a link to a file elsewhere that file."""
        if not entry.link or stays_inside(name, entry.link):
            return entry
        path = self.path_of(name)
        target = Path(os.path.realpath(path))
        if target.is_relative_to(self.folder) and path.is_relative_to(self.folder):
            return replace(entry, link=os.path.relpath(target, path.parent))
        return entry_at(target) or entry

    def _pause_between_saves(self) -> None:
        deadline = time.monotonic() + SAVE_SECONDS
        processes.pause_descendants()
        while self.ledger.ended_at is None and self._is_saving() and time.monotonic() < deadline:
            processes.continue_descendants()
            time.sleep(0.05)
            processes.pause_descendants()

    def _is_saving(self) -> bool:
        look = self._look()
        unfinished = self._unfinished(look) - look.lasting
        return any(look.age_of(look.found[name]) < SAVE_SECONDS for name in unfinished)

    def _unfinished(self, look: Look) -> set[str]:
        """If the job went no further."""
        if self.ledger.story:
            return set()
        busy = {name for name in look.busy if not is_database(name)}
        unfinished = self._saves.cut_short(replace(look, busy=busy)) if self.is_script else busy
        return unfinished | self._shrunk(look)

    def _shrunk(self, look: Look) -> set[str]:
        """An error in the middle of a save closes the file."""
        overwritten = look.changed & look.kept.keys() if self.ledger.has_failed else set()
        return {
            name for name in overwritten if not is_log(name) and look.found[name].size < look.kept[name].size
        }

    def _set_aside(self, look: Look, unfinished: set[str]) -> set[str]:
        return {name for name in unfinished if self.ledger.set_aside.get(name) == look.found[name]}

    # Choosing.

    def _sendable(self, write: Write, names: set[str], found: dict[str, Entry]) -> set[str]:
        odd = {name for name in names if not _has_plain_name(name, found[name])}
        for name in sorted(odd):
            write(m.Warn(f"{Path(name).name!a} is not brought back. Give it a plain name.").frame())
        outward = {name for name in names - odd if not stays_inside(name, found[name].link)}
        for name in sorted(outward):
            write(m.Warn(f"The link {name} is not brought back, since it leads out of the folder.").frame())
        self.ledger.given |= {name: found[name] for name in outward}
        return names - odd - outward

    def _fitting(self, found: dict[str, Entry]) -> set[str]:
        own = {name: entry for name, entry in found.items() if self.ledger.given.get(name) != entry}
        fitting = set[str]()
        room = self.most_bytes
        for name in by_worth(own):
            if own[name].size <= room and len(fitting) < MAX_OUTPUT_DIR_FILES:
                fitting.add(name)
                room -= own[name].size
        return fitting

    def _removed(self, look: Look, shipment: Shipment, missing: set[str], *, is_final: bool) -> list[str]:
        removed = {name: entry for name, entry in look.kept.items() if name not in look.found}
        if is_final and not missing:
            return sorted(removed)[:MAX_OUTPUT_DIR_FILES]
        whole = {name: entry for name, entry in look.kept.items() if name in look.found} | shipment.whole
        is_saving = not all(map(is_database, missing))
        return sorted(superseded(removed, whole, is_saving=is_saving))[:MAX_OUTPUT_DIR_FILES]

    # Sending.

    def _tell_of_outside(self, write: Write, names: set[str]) -> None:
        name = min((name for name in names if name.startswith(OUTSIDE)), default=None)
        if name and self.is_nested and not self._has_told_of_outside:
            self._has_told_of_outside = True
            write(m.Note(f"{path_for(name)} is outside the project, so it comes back as {name}.").frame())

    def _sources(
        self, write: Write, save: dict[str, Entry], *, is_moving: bool
    ) -> Iterator[tuple[str, Path]]:
        """The link may be slower than the script's next save, so a folder's files are all copied first."""
        sources = {name: self.path_of(name) for name in save}
        try:
            for number, (name, entry) in enumerate(save.items()):
                if not is_moving or is_log(name) or entry.link:
                    continue
                copy = self.scratch / str(number)
                if self._copy(write, name, entry, copy):
                    sources[name] = copy
                elif is_weights(name):  # the rest is no whole save without it
                    return
                else:
                    del sources[name]
            yield from sources.items()
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def _copy(self, write: Write, name: str, entry: Entry, copy: Path) -> bool:
        """False if it has changed meanwhile. It is then sent later."""
        try:
            self.scratch.mkdir(exist_ok=True)
            shutil.copyfile(self.path_of(name), copy)
            return Entry.of(self.path_of(name).stat()) == entry
        except FileNotFoundError:
            return False
        except OSError as error:
            write(m.Warn(f"{name} cannot come back while the script runs: {error.strerror}.").frame())
            return False

    def _send_file(self, write: Write, name: str, entry: Entry, source: Path, *, is_unfinished: bool) -> bool:
        part = m.FilePart(name, offset=0, is_unfinished=is_unfinished, **vars(entry))
        if not entry.size:
            write(part.frame())
            return True
        try:
            file = source.open("rb")
        except FileNotFoundError:
            return False
        except OSError as error:
            write(m.Warn(f"{name} could not be brought back: {error.strerror}.").frame())
            return False
        with file:
            for offset in range(0, entry.size, frames.CHUNK):
                count = min(frames.CHUNK, entry.size - offset)
                data = file.read(count).ljust(count, b"\0")  # a background writer may have shortened it
                write(replace(part, offset=offset).frame() + frames.HEADER.pack(frames.DATA, count) + data)
        return True


def _by_folder(files: dict[str, Entry]) -> list[dict[str, Entry]]:
    """What is worth most goes first, in case the link or the coordinator's disk gives out."""
    folders: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name in by_worth(files):
        folders[posixpath.dirname(name)][name] = files[name]
    return list(folders.values())


def _has_plain_name(name: str, entry: Entry) -> bool:
    text = name + entry.link
    return text.isprintable() and len(text) <= m.MAX_NAME and stays_inside(name)


def _may_be_a_log(name: str, entry: Entry) -> bool:
    return bool(Path(name).suffix) and not (is_weights(name) or is_database(name)) and entry.size < SMALL
