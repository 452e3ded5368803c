"""Lets a rank read what another machine has written, as it could on one big machine.

A program saves on rank 0, passes a barrier and loads on every rank; or each rank writes its predictions, and
rank 0 gathers the files. So at a barrier each machine tells the others which of its files have changed.
Nothing travels then. A file is fetched, by way of the run's files on the coordinator, only when a process
here asks for it: opens, moves or removes it, checks that it is there, or lists its folder. Folders and links
are made at once.

A file that this machine writes too stays its own. Any other that has been replaced is removed at once, so
nothing can read it stale.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from scheduler_app.protocol import messages as m
from scheduler_app.protocol.files import Entry, entries, entry_at, stays_inside
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.imports import when_imported
from scheduler_app.worker.patching import around
from scheduler_app.worker.remote_files import Remote, list_remote_files, remote_files

ASK_AGAIN_SECONDS = 10.0  # a new coordinator has not heard the request
LOOK_SECONDS = 0.02


class Changes(NamedTuple):
    """Of one machine, since the last barrier. At the first, all that it has."""

    files: dict[str, int | None]  # by the time of their last change, or None for one that is gone
    links: dict[str, str]
    folders: list[str]


News = dict[str, Remote | None]


class SharedFiles:
    def __init__(self, channel: Channel, rank: int, workspace: m.Workspace) -> None:
        self.channel = channel
        self.rank = rank
        self.root = Path(workspace.folder).resolve()
        self.began = workspace.began
        self._receipts = Path(workspace.rendezvous).with_name(m.SHARED_FOLDER)
        self._remote: dict[str, Remote] = {}  # by their paths here
        self._is_watching = False
        self._ours = threading.local()
        # The rest is the first process's.
        self._entries: dict[str, Entry] = {}  # at the last barrier
        self._folders: set[str] = set()
        self._own: set[str] = set()  # that were written here
        self._theirs = remote_files(
            self._receipts
        )  # an earlier process of the command may have heard of some
        self.learn(dict(self._theirs))

    # At a barrier.

    def changes(self) -> bytes:
        """Of this machine, for the others. A file that it was started with has its time made negative."""
        with self._unwatched():
            now = {name: entry for name, entry in entries(self.root) if not self._is_a_copy(name, entry)}
            folders = {os.path.relpath(folder, self.root) for folder, _, _ in os.walk(self.root)}
        changed = {name: entry for name, entry in now.items() if entry != self._entries.get(name)}
        written = {name for name, entry in changed.items() if entry.modified > self.began}
        removed = self._entries.keys() - now.keys() - self._theirs.keys()
        times = {
            name: entry.modified if name in written else -entry.modified
            for name, entry in changed.items()
            if not entry.link
        }
        links = {name: entry.link for name, entry in changed.items() if entry.link}
        changes = Changes(times | dict.fromkeys(removed), links, sorted(folders - self._folders))
        self._own = (self._own | written) - removed
        self._entries = now
        self._folders = folders
        return json.dumps(changes).encode()

    def sort_out(self, told: list[bytes | None]) -> News:
        """Takes each machine's changes, and returns what the processes here must know."""
        news: News = {}
        with self._unwatched():
            for worker, text in reversed(list(enumerate(told))):  # so that the lowest rank's file counts
                if text and worker != self.rank:
                    news |= self._take(worker, Changes(*json.loads(text)))
            if news:
                self._theirs = {name: remote for name, remote in (self._theirs | news).items() if remote}
                list_remote_files(self._receipts, self._theirs)
            for name in news:  # only now, or the supervisor would take that for the program's doing
                with suppress(OSError):
                    (self.root / name).unlink()
        return news

    def learn(self, news: News) -> None:
        for name, remote in news.items():
            self._remote.pop(str(self.root / name), None)
            if remote:
                self._remote[str(self.root / name)] = remote
        if self._remote and not self._is_watching:
            self._watch()

    def _take(self, worker: int, changes: Changes) -> News:
        for name in filter(self._may_write, changes.folders):
            with suppress(OSError):
                (self.root / name).mkdir(exist_ok=True)
                self._folders.add(name)
        for name, target in changes.links.items():
            if self._may_write(name) and stays_inside(name, target):
                with suppress(OSError):
                    (self.root / name).unlink(missing_ok=True)
                    (self.root / name).symlink_to(target)
                if entry := entry_at(self.root / name):
                    self._entries[name] = entry
        news: News = {}
        for name, modified in changes.files.items():
            is_of_the_project = modified is not None and modified <= 0 and os.path.lexists(self.root / name)
            if self._may_write(name) and not is_of_the_project:
                news[name] = None if modified is None else Remote(worker, abs(modified))
                self._entries.pop(name, None)
        return news

    def _may_write(self, name: str) -> bool:
        """Not behind a link that leads out of the folder, as the run's data does."""
        is_inside = stays_inside(name) and (self.root / name).parent.resolve().is_relative_to(self.root)
        return is_inside and name not in self._own

    def _is_a_copy(self, name: str, entry: Entry) -> bool:
        return name in self._theirs and self._theirs[name].modified == entry.modified

    # When a file is asked for.

    def _watch(self) -> None:
        self._is_watching = True
        sys.addaudithook(self._audit)
        stat = os.stat
        around(os, "stat", self._fetching_first)
        for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if stat in supported:
                supported.add(os.stat)
        when_imported("safetensors.torch", lambda module: around(module, "safe_open", self._fetching_first))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self._remote:
            path, _, flags = arguments
            self._fetch(_absolute(path), is_needed=not flags & (os.O_WRONLY | os.O_TRUNC))
        elif event in ("os.listdir", "os.scandir") and self._remote and not _is_importing():
            folder = _absolute(arguments[0] or ".")
            for path in [path for path in self._remote if path.rpartition(os.sep)[0] == folder]:
                self._fetch(path)
        elif event in ("os.remove", "os.rename") and self._remote:
            moved = _absolute(arguments[0])
            for path in [path for path in self._remote if f"{path}{os.sep}".startswith(moved + os.sep)]:
                self._fetch(path)

    def _fetching_first(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._remote and arguments:
            self._fetch(_absolute(arguments[0]))
        return call(*arguments, **options)

    def _fetch(self, path: str, *, is_needed: bool = True) -> None:
        """If it cannot be had, the program finds it missing."""
        remote = self._remote.get(path)
        if not remote or getattr(self._ours, "is_busy", False):
            return
        with self._unwatched():
            # Another process here may have had it fetched, or removed its folder.
            if is_needed and not os.path.lexists(path) and Path(path).parent.is_dir():
                self._ask_for(str(Path(path).relative_to(self.root)), remote)
        self._remote.pop(path, None)

    def _ask_for(self, name: str, remote: Remote) -> None:
        request = m.WantFile(name, remote.worker, remote.modified, uuid.uuid4().hex)
        asked_at = -ASK_AGAIN_SECONDS
        while not (self._receipts / request.ticket).exists():
            if time.monotonic() - asked_at > ASK_AGAIN_SECONDS:
                asked_at = time.monotonic()
                self.channel.send(request)
            time.sleep(LOOK_SECONDS)

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        self._ours.is_busy = True
        try:
            yield
        finally:
            self._ours.is_busy = False


def _absolute(path: Any) -> str:
    return "?" if isinstance(path, int) else os.path.realpath(os.fsdecode(path))


def _is_importing() -> bool:
    """An import lists the project's folder, and reads no data there."""
    return sys._getframe(2).f_code.co_filename.startswith("<frozen importlib")
