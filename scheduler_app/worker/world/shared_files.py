"""Lets a rank read what another machine has written, as it could on one big machine.

A program saves on rank 0, passes a barrier and loads on every rank; or each rank writes its predictions, and
rank 0 gathers the files. So at a barrier each machine tells the others which of its files have changed.
Nothing travels then. A file is fetched, by way of the run's files on the coordinator, only when a process
here asks for it: opens it, checks that it is there, or lists its folder.

A file that this machine writes too stays its own. A copy that a lower rank has replaced is removed at once,
so nothing can read it stale.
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
from scheduler_app.protocol.files import entries, stays_inside
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.imports import when_imported
from scheduler_app.worker.patching import around

ASK_AGAIN_SECONDS = 10.0  # a new coordinator has not heard the request
LOOK_SECONDS = 0.02


class Remote(NamedTuple):
    worker: int
    modified: int


News = dict[str, Remote | None]  # None for a file that is gone


class SharedFiles:
    def __init__(self, channel: Channel, rank: int, workspace: m.Workspace) -> None:
        self.channel = channel
        self.rank = rank
        self.root = Path(workspace.folder).resolve()
        self._receipts = Path(workspace.rendezvous).with_name(m.SHARED_FOLDER)
        self._remote: dict[str, Remote] = {}  # by their paths here
        self._is_watching = False
        self._ours = threading.local()
        # The rest is the first process's.
        self._modified: dict[str, int] | None = None  # of each file here, at the last barrier
        self._own: set[str] = set()  # that were written here since the first
        self._theirs: dict[str, int] = {}  # the times of those that may have been fetched

    # At a barrier.

    def changes(self) -> bytes:
        """Of this machine, for the others."""
        with self._unwatched():
            now = {name: entry.modified for name, entry in entries(self.root) if not entry.link}
        before = self._modified or {}
        changed = {
            name: time for name, time in now.items() if time not in (before.get(name), self._theirs.get(name))
        }
        if self._modified is not None:
            self._own.update(changed)
        removed = (before.keys() - now.keys()) - self._theirs.keys()
        self._modified = now
        return json.dumps(changed | dict.fromkeys(removed)).encode()

    def sort_out(self, changes: list[bytes | None], *, is_first: bool) -> News:
        """Takes each machine's, and returns what the processes here must know.

        The lowest rank's file counts.
        """
        news: News = {}
        with self._unwatched():
            for worker, told in reversed(list(enumerate(changes))):
                for name, modified in json.loads(told).items() if told and worker != self.rank else ():
                    if (
                        stays_inside(name)
                        and name not in self._own
                        and self._make_way(name, worker, is_first)
                    ):
                        news[name] = None if modified is None else Remote(worker, modified)
        self._theirs |= {name: remote.modified if remote else 0 for name, remote in news.items()}
        return news

    def learn(self, news: News) -> None:
        for name, remote in news.items():
            self._remote.pop(str(self.root / name), None)
            if remote:
                self._remote[str(self.root / name)] = remote
        if self._remote and not self._is_watching:
            self._watch()

    def _make_way(self, name: str, worker: int, is_first: bool) -> bool:
        """What both machines have at the start came with the project, or was prepared on each."""
        path = self.root / name
        if not path.parent.resolve().is_relative_to(self.root):  # it lies in the run's data
            return False
        is_a_copy = name in self._theirs
        if os.path.lexists(path) and not (is_a_copy or (worker < self.rank and not is_first)):
            return False
        with suppress(OSError):
            path.unlink(missing_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
        return True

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
            if is_needed and not os.path.lexists(path):  # another process here may have had it fetched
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
    return "" if isinstance(path, int) else os.path.abspath(os.fsdecode(path))  # noqa: PTH100 (it is quick)


def _is_importing() -> bool:
    """An import lists the project's folder, and reads no data there."""
    return sys._getframe(2).f_code.co_filename.startswith("<frozen importlib")
