"""Sends back what a job or script has written since it was last asked.

A script's files leave while it runs, and may be all that its successor has to go on from. So what may be a
part of a checkpoint is held back:

- a file that is open for writing, or whose writer was killed, which closes it too;
- a file that has shrunk when the script fails, since the error may have come in the middle of a save;
- all of a new folder while a file in it is held back, or files are still being added to it.

A new folder may also be one of samples that never stands still, or hold a database that is never closed. So
its wait has limits.
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from scheduler_app.protocol import frames
from scheduler_app.protocol.contract import MAX_OUTPUT_DIR_FILES, files_limit
from scheduler_app.protocol.messages import FilePart, FilesSent, SendFiles, Setup, Warn
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.processes import files_being_written
from scheduler_app.worker.spawn import Trainer

LOG_SUFFIXES = (".log", ".txt", ".out", ".csv", ".tsv", ".jsonl", ".wandb")
GROWING_SECONDS = 30.0  # that a new folder waits while files are added, from when one was last found open
WRITING_SECONDS = 600.0  # that it waits in all
Version = tuple[int, int]  # the size and the time of the last change


class Outputs:
    def __init__(self, folder: Path, scratch: Path, setup: Setup, trainers: list[Trainer]) -> None:
        """What is in the folder by now came from the coordinator."""
        self.folder, self.scratch, self.most_bytes = folder.resolve(), scratch, setup.most_file_bytes
        self.left_out = {self.folder / each["name"] for each in setup.data}
        self.sent = dict(self._versions())
        self.given, self.trainers = dict(self.sent), trainers
        self.last_found = set(self.sent)
        self.first_found_at: dict[Path, float] = {}  # of new folders, like the next
        self.last_busy_at: dict[Path, float] = {}

    def send(self, channel: Channel, request: SendFiles) -> None:
        found = dict(self._versions())
        own = [version[0] for name, version in found.items() if self.given.get(name) != version]
        if len(own) > MAX_OUTPUT_DIR_FILES or sum(own) > self.most_bytes:
            limit = files_limit(self.most_bytes)
            channel.send(Warn(f"output_dir is over the limit of {limit}, so it was not brought back."))
            return channel.send(FilesSent([]))
        changed = {name for name, version in found.items() if self.sent.get(name) != version}
        held = self._unfinished(channel, changed, found) if request.finished_only else set()
        self.last_found, skipped = set(found), set(request.skip)
        for name in sorted(changed - held):
            if not name.isprintable():
                channel.send(Warn(f"{Path(name).name!a} is not brought back. Give it a plain name."))
            elif name not in skipped and not self._send_file(channel, name, found[name], request):
                held.add(name)
                continue
            self.sent[name] = found[name]
        # An old checkpoint must stay until the one that replaces it is there.
        removed = [] if held else sorted(self.sent.keys() - found.keys())[:MAX_OUTPUT_DIR_FILES]
        for name in removed:
            del self.sent[name]
        return channel.send(FilesSent(removed))

    def _versions(self) -> Iterator[tuple[str, Version]]:
        for parent, folders, files in os.walk(self.folder):
            folders[:] = [
                name for name in folders if name != "__pycache__" and Path(parent, name) not in self.left_out
            ]
            for path in filter(Path.is_file, {Path(parent, name) for name in files} - self.left_out):
                with suppress(FileNotFoundError):  # the job goes on meanwhile, and may remove its files
                    yield path.relative_to(self.folder).as_posix(), _version(path)

    def _unfinished(self, channel: Channel, changed: set[str], found: dict[str, Version]) -> set[str]:
        written = files_being_written()
        was_killed = any(each.may_be_killed() for each in self.trainers)  # asked second, to miss no death
        saves = {name for name in changed if not _is_log(name)}
        busy = {name for name in saves if was_killed or self.folder / name in written}
        if was_killed or not any(each.exit_code for each in self.trainers):
            waiting = self._waiting_folders(busy, changed - self.last_found)
        else:  # this is the last request
            waiting = _folders(busy) - _folders(self.sent)
            for name in sorted(saves & self.sent.keys()):
                if found[name][0] < self.sent[name][0]:
                    busy.add(name)
                    channel.send(
                        Warn(f"{name!r} may be cut short by the error, so its last version is kept.")
                    )
        return busy | {name for name in changed if not waiting.isdisjoint(Path(name).parents)}

    def _waiting_folders(self, busy: set[str], added: set[str]) -> set[Path]:
        new, now = _folders(busy | added) - _folders(self.sent), time.monotonic()
        self.first_found_at = dict.fromkeys(new, now) | self.first_found_at
        self.last_busy_at = dict.fromkeys(new, now) | self.last_busy_at | dict.fromkeys(_folders(busy), now)
        return {
            each
            for each in new
            if now
            < min(self.last_busy_at[each] + GROWING_SECONDS, self.first_found_at[each] + WRITING_SECONDS)
        }

    def _send_file(self, channel: Channel, name: str, version: Version, request: SendFiles) -> bool:
        path, size = self.folder / name, version[0]
        try:
            if request.finished_only and not _is_log(name):  # the link may be slower than the next save
                copy = shutil.copyfile(path, self.scratch)
                if _version(path) != version:
                    return False
                path = copy
            file = path.open("rb")
        except FileNotFoundError:
            return False
        except OSError as error:
            channel.send(Warn(f"{name} could not be brought back: {error.strerror}."))
            return False
        finally:
            self.scratch.unlink(missing_ok=True)
        with file:
            for offset in range(0, size or 1, frames.CHUNK):
                count = min(frames.CHUNK, size - offset)
                data = file.read(count).ljust(count, b"\0")  # a background writer may have shortened it
                header = frames.HEADER.pack(frames.DATA, count) if count else b""
                channel.write(FilePart(name, size, offset).frame() + header + data)
        return True


def _folders(names: Iterable[str]) -> set[Path]:
    return {folder for name in names for folder in Path(name).parents}


def _version(path: Path) -> Version:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


def _is_log(name: str) -> bool:
    """A log only grows, so any beginning of it is of use."""
    return name.endswith(LOG_SUFFIXES) or "tfevents" in name
