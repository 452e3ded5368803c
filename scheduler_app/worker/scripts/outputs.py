"""What a restarted script would spoil of its earlier files, on its way to the loop.

It opens its *logs* anew: the text files that it adds to as it trains, such as a CSV file with a row for each
epoch. That empties them, or has the repeated rows added twice. So their text is part of its state.

It may also make another folder for its outputs, named by the time or by the next free number. That one is
given the earlier one's files, since the script goes on as if it had written them.
"""

from __future__ import annotations

import builtins
import io
import os
import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakSet

from scheduler_app.worker.patching import around
from scheduler_app.worker.scripts.stack import Stack, line_of

LARGEST_LOGS = 1 << 22  # bytes, of all together


class Outputs:
    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.root = Path(stack.folder).resolve()
        self._logs: dict[Path, WeakSet[io.TextIOWrapper]] = defaultdict(WeakSet)
        self._first_sizes: dict[Path, int] | None = None  # at the first step
        self._restored: set[Path] = set()
        self._folders: dict[str, list[Path]] = defaultdict(list)  # by the lines that made them
        self.is_setting_up = True  # a folder that is made in the loop may be an epoch's own

    def watch(self) -> None:
        around(os, "mkdir", self._mkdir)
        around(builtins, "open", self._open)
        io.open = builtins.open  # pathlib goes by that name

    def note_first_step(self) -> None:
        """What does not grow from now on, such as a copy of the settings, is best written anew."""
        self.is_setting_up = False
        self._first_sizes = {path: size for path, size in self._sizes().items() if path not in self._restored}

    def describe(self) -> dict[str, Any]:
        first_sizes = self._first_sizes or {}
        logs = {}
        room = LARGEST_LOGS
        for size, path in sorted((size, path) for path, size in self._sizes().items()):
            if size != first_sizes.get(path) and size <= room:
                logs[self._name(path)] = path.read_bytes().decode("latin-1")
                room -= size
        folders = {lines: list(map(self._name, paths)) for lines, paths in self._folders.items()}
        return {"logs": logs, "folders": folders}

    def put_back(self, saved: dict[str, Any]) -> None:
        self.is_setting_up = False
        moves = self._moves(saved["folders"])
        for old, new in moves:
            shutil.copytree(old, new, copy_function=_copy_if_missing, dirs_exist_ok=True)
        for name, text in saved["logs"].items():
            if path := self._inside(self.root / name):
                moved = (new / path.relative_to(old) for old, new in moves if path.is_relative_to(old))
                self._put_back_log(next(moved, path), text)

    def _moves(self, earlier_folders: dict[str, list[str]]) -> list[tuple[Path, Path]]:
        """Each folder from before the restart, with the one that the same lines have made now."""
        moves = []
        for lines, names in earlier_folders.items():
            for name, new in zip(names, self._folders.get(lines, []), strict=False):
                old = self._inside(self.root / name)
                if old and old.is_dir() and not new.is_relative_to(old):
                    moves.append((old, new))
        return moves

    def _put_back_log(self, path: Path, text: str) -> None:
        self._restored.add(path)
        files = self._flushed(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode("latin-1"))
        for file in files:
            file.seek(0, os.SEEK_END)

    def _open(self, open: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        file = open(*arguments, **options)
        if isinstance(file, io.TextIOWrapper) and file.writable() and isinstance(file.name, str):
            path = self._inside(Path(file.name))
            if path and (self._first_sizes is None or "a" in file.mode or path in self._logs):
                self._logs[path].add(file)
        return file

    def _mkdir(self, mkdir: Callable[..., Any], path: Any, *arguments: Any, **options: Any) -> Any:
        new = self._inside(Path(os.fsdecode(path))) if self.is_setting_up else None
        if new and new.name != "__pycache__":
            lines = "\n".join(map(line_of, self.stack.frames()))
            made = self._folders[lines]
            # Of folders within each other, only the innermost is noted.
            if not any(known.is_relative_to(new) for known in made):
                made[:] = [*(known for known in made if not new.is_relative_to(known)), new]
        return mkdir(path, *arguments, **options)

    def _inside(self, path: Path) -> Path | None:
        real = path.resolve()
        return real if self.root in real.parents else None

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self.root))

    def _sizes(self) -> dict[Path, int]:
        paths = [path for path in list(self._logs) if path.is_file()]
        for path in paths:
            self._flushed(path)
        return {path: path.stat().st_size for path in paths}

    def _flushed(self, path: Path) -> list[io.TextIOWrapper]:
        files = [file for file in list(self._logs[path]) if not file.closed]
        for file in files:
            file.flush()
        return files


def _copy_if_missing(source: str, target: str) -> None:
    if not os.path.lexists(target):
        shutil.copy2(source, target)
