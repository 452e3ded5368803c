"""Tells which of a script's files belong to a save that is not finished. There is no I/O here.

The files that come back may be all that the script's successor has to go on from, so half a save must never
pass for a whole one. A script does not say where a save ends. These are the signs that it has not:

- a file is open for writing, or was when the script was killed;
- a new folder holds such a file, or has only some of the files of the one before it (step-2 after step-1);
- a new folder that is like no other is still getting files;
- a file was overwritten, and the weights that followed it last time have not been yet.

A folder may also be one of samples that never stands still, or hold a database that is never closed. So each
wait has a limit.
"""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from scheduler_app.protocol.files import Entry, folder_times, folders_of, is_weights, target_of

LOG_SUFFIXES = (".log", ".txt", ".out", ".csv", ".tsv", ".jsonl", ".wandb")
DATABASE = re.compile(r"\.(db|sqlite3?)(-journal|-wal|-shm)?$")
NUMBER = re.compile(r"[0-9]+")
GROWING_SECONDS = 30.0  # that a new folder waits while files are added, from when one was last found open
WRITING_SECONDS = 600.0  # that it waits in all
EXIT_SECONDS = 4.0  # from an error to the script's end
PAUSE_SECONDS = 120.0  # the longest between two files of one save


@dataclass
class Look:
    """A script's folder at one moment."""

    found: dict[str, Entry]
    kept: dict[str, Entry]  # what the coordinator has
    changed: set[str]
    busy: set[str]  # those of the changed that are being written
    time: float
    lasting: frozenset[str] = frozenset()  # busy for so long that they are no part of a save
    has_failed: bool = False  # with an error of its own, so it had not merely paused

    @property
    def saving(self) -> set[str]:
        return self.busy - self.lasting

    @cached_property
    def contents(self) -> dict[str, dict[str, Entry]]:
        """Of each folder, by relative name, with what the script has removed from it."""
        contents: dict[str, dict[str, Entry]] = defaultdict(dict)
        for name, entry in (self.kept | self.found).items():
            for folder in folders_of(name):
                contents[folder][name[len(folder) + 1 :]] = entry
        return contents

    @cached_property
    def earlier_folder(self) -> dict[str, str]:
        """Of each folder that follows another with the same name but for its numbers."""
        times = folder_times(self.kept | self.found)
        latest: dict[str, str] = {}  # by pattern
        earlier = {}
        for folder in sorted(times, key=lambda folder: (times[folder], len(folder), folder)):
            pattern = pattern_of(folder)
            if pattern in latest:
                earlier[folder] = latest[pattern]
            latest[pattern] = folder
        return earlier

    def age_of(self, entry: Entry) -> float:
        """Seconds since the file was written."""
        return self.time - entry.modified / 1e9

    def may_be_pause(self, entry: Entry, last_pause: float) -> bool:
        """Whether the time since that file was written may be part of a save, which last had that pause."""
        longest = min(PAUSE_SECONDS, EXIT_SECONDS + 3 * last_pause) if self.has_failed else PAUSE_SECONDS
        return last_pause < PAUSE_SECONDS and self.age_of(entry) < longest


class Saves:
    def __init__(self) -> None:
        self._last_found: set[str] = set()
        self._first_found_at: dict[str, float] = {}  # of new folders, like the next
        self._last_busy_at: dict[str, float] = {}
        self._first_closed: dict[str, Entry] = {}  # of each changed file

    def under_way(self, look: Look) -> set[str]:
        """The files that are to wait, while the script runs."""
        added = look.changed - self._last_found
        self._last_found = set(look.found)
        self._note_closed_files(look)
        new = _new_folders(look)
        return self._unfinished(look, self._being_written(look, new, added) | _short_folders(look, new))

    def _note_closed_files(self, look: Look) -> None:
        closed = {name: look.found[name] for name in look.changed - look.busy}
        unsent = {name: entry for name, entry in self._first_closed.items() if entry != look.kept.get(name)}
        self._first_closed = {name: unsent.get(name, entry) for name, entry in closed.items()}

    def _being_written(self, look: Look, new: set[str], added: set[str]) -> set[str]:
        """Those of the new folders that hold an open file, or are still getting files."""
        busy = _folders(look.saving)
        with_added_files = _folders(added)
        followed = set(look.earlier_folder.values())  # a later save shows that these are over
        waiting = set()
        for folder in new:
            first_found_at = self._first_found_at.setdefault(folder, look.time)
            if folder in busy or folder not in self._last_busy_at:
                self._last_busy_at[folder] = look.time
            is_growing = (
                folder in with_added_files
                and folder not in followed
                and not _is_like_the_last(look, folder)
                and look.time < self._last_busy_at[folder] + GROWING_SECONDS
            )
            if (folder in busy or is_growing) and look.time < first_found_at + WRITING_SECONDS:
                waiting.add(folder)
        return waiting

    def cut_short(self, look: Look) -> set[str]:
        """The files of saves that will never be finished, if the script goes no further."""
        new = _new_folders(look)
        numbered = {folder for folder in _folders(look.saving) if _is_numbered(folder)}
        # A folder of epoch-1.pt and epoch-2.pt is a row of saves, and not one.
        single = _folders({name for name in look.busy if is_weights(name) and not _is_numbered(name)})
        return self._unfinished(look, (new & (numbered | single)) | _short_folders(look, new))

    def _unfinished(self, look: Look, folders: set[str]) -> set[str]:
        # A file that is overwritten once more shows that the save before was whole.
        saved_again = {
            name
            for name, first in self._first_closed.items()
            if first not in (look.found.get(name), look.kept.get(name))
        }
        held = look.busy | (_half_overwritten(look) - saved_again)
        held |= {name for name in look.changed if not folders.isdisjoint(folders_of(name))}
        # A link waits too, if it points to something that the coordinator will not have yet.
        absent = held | (_folders(held) - _folders(set(look.kept)))
        links = {name: look.found[name].link for name in look.changed if look.found[name].link}
        return held | {name for name, link in links.items() if target_of(name, link) in absent}


def superseded(removed: dict[str, Entry], whole: dict[str, Entry], *, is_saving: bool) -> list[str]:
    """Those of the removed files that may go. An old checkpoint stays until a newer one has come back."""
    newest: dict[str, int] = defaultdict(int)
    for name, entry in whole.items():
        newest[pattern_of(name)] = max(newest[pattern_of(name)], entry.modified)
    newest_save = max((entry.modified for name, entry in whole.items() if not is_log(name)), default=0)
    unlike = 0 if is_saving else newest_save
    return [name for name, entry in removed.items() if entry.modified <= (newest[pattern_of(name)] or unlike)]


def is_log(name: str) -> bool:
    """A log only grows, so any beginning of it is of use."""
    return name.endswith(LOG_SUFFIXES) or "tfevents" in name


def is_database(name: str) -> bool:
    """SQLite's files are sound whenever their writer dies."""
    return bool(DATABASE.search(name))


def pattern_of(name: str) -> str:
    return NUMBER.sub("0", name)


def _new_folders(look: Look) -> set[str]:
    """Those that may each be one save. In out/step-1, out only holds the saves."""
    folders = set()
    for name in look.changed:
        around = folders_of(name)
        first = next((index for index, folder in enumerate(around) if _is_numbered(folder)), 0)
        folders.update(around[first:])
    return folders - _folders(set(look.kept))


def _is_like_the_last(look: Look, folder: str) -> bool:
    earlier = look.earlier_folder.get(folder)
    return earlier is not None and look.contents[earlier].keys() == look.contents[folder].keys()


def _short_folders(look: Look, new: set[str]) -> set[str]:
    """The newest of a row of saves, if it lacks files of the one before and may yet get them."""
    short = set()
    last_of_a_row = look.earlier_folder.keys() - set(look.earlier_folder.values())
    for folder in new & last_of_a_row:
        own = look.contents[folder]
        earlier = look.contents[look.earlier_folder[folder]]
        if own.keys() < earlier.keys():
            # How long the earlier save took from this point to its next file.
            saved_at = max(earlier[name].modified for name in own)
            pause = min(earlier[name].modified - saved_at for name in earlier.keys() - own) / 1e9
            if any(look.may_be_pause(entry, max(0, pause)) for entry in own.values()):
                short.add(folder)
    return short


def _half_overwritten(look: Look) -> set[str]:
    """Such as a new model.pt beside the old optimizer.pt. The best so far is not saved every time."""
    rewritten = set(map(pattern_of, look.changed - look.busy))
    awaited: dict[str, list[Entry]] = defaultdict(list)  # by folder
    for name, entry in look.kept.items():
        is_regular = is_weights(name) and name in look.found and "best" not in posixpath.basename(name)
        is_still_old = not _is_numbered(name) and pattern_of(name) not in rewritten
        if is_regular and (name in look.busy or is_still_old):
            awaited[posixpath.dirname(name)].append(entry)

    def is_ahead(name: str) -> bool:
        """Whether one of the awaited files came after it in the last save, and may still do so in this."""
        saved_at = look.kept[name].modified
        others = awaited[posixpath.dirname(name)]
        pauses = ((other.modified - saved_at) / 1e9 for other in others if other.modified >= saved_at)
        return any(look.may_be_pause(look.found[name], pause) for pause in pauses)

    overwritten = (name for name in look.changed & look.kept.keys() if not is_log(name))
    return {name for name in overwritten if is_ahead(name)}


def _is_numbered(name: str) -> bool:
    return bool(NUMBER.search(posixpath.basename(name)))


def _folders(names: set[str]) -> set[str]:
    return {folder for name in names for folder in folders_of(name)}
