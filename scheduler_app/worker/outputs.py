"""Sends back what a job or script has written since it was last asked.

A script's files leave while it runs, and may be all that its successor has to go on from. So a file that is
still being written is held back, and with it the rest of a new folder, such as one checkpoint's. A closed
file may not be the end: a script may be between two files of a checkpoint, or may have been killed.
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
SETTLING_SECONDS = 30.0  # a new folder that never stands still, such as one of samples, waits this long
Version = tuple[int, int]  # the size and the time of the last change


class Outputs:
    def __init__(self, folder: Path, scratch: Path, setup: Setup, trainers: list[Trainer]) -> None:
        """What is in the folder by now came from the coordinator."""
        self.folder, self.scratch, self.most_bytes = folder.resolve(), scratch, setup.most_file_bytes
        self.left_out = {self.folder / each["name"] for each in setup.data}
        self.sent = dict(self._versions())
        self.given, self.last_found = dict(self.sent), dict(self.sent)
        self.trainers = trainers
        self.first_found: dict[Path, float] = {}  # when, for each new folder

    def send(self, channel: Channel, request: SendFiles) -> None:
        found = dict(self._versions())
        own = [version[0] for name, version in found.items() if self.given.get(name) != version]
        if len(own) > MAX_OUTPUT_DIR_FILES or sum(own) > self.most_bytes:
            limit = files_limit(self.most_bytes)
            channel.send(Warn(f"output_dir is over the limit of {limit}, so it was not brought back."))
            return channel.send(FilesSent([]))
        changed = {name for name, version in found.items() if self.sent.get(name) != version}
        held = self._unfinished(changed) | self._unsettled(changed, found) if request.finished_only else set()
        self.last_found, skipped = found, set(request.skip)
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

    def _unfinished(self, changed: set[str]) -> set[str]:
        written = files_being_written()
        is_cut_short = any(each.may_be_killed() for each in self.trainers)  # asked second, to miss no death
        busy = {
            name for name in changed if (is_cut_short or self.folder / name in written) and not _is_log(name)
        }
        new_folders = {Path(name).parent for name in busy} - {Path(name).parent for name in self.sent}
        return busy | {name for name in changed if Path(name).parent in new_folders}

    def _unsettled(self, changed: set[str], found: dict[str, Version]) -> set[str]:
        """The files of each new folder in which something has changed since the last request."""
        if any(each.exit_code for each in self.trainers):
            return set()
        changing = (
            name for name in changed if self.last_found.get(name) != found[name] and not _is_log(name)
        )
        new_folders, now = _folders(changing) - _folders(self.sent), time.monotonic()
        self.first_found = dict.fromkeys(new_folders, now) | self.first_found
        waiting = {each for each in new_folders if now - self.first_found[each] < SETTLING_SECONDS}
        return {name for name in changed if not waiting.isdisjoint(Path(name).parents)}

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
