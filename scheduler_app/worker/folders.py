"""The node's folder, from which whatever no worker has used for a month is removed."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from scheduler_app.protocol.data_store import copies

KEPT_SECONDS = 30 * 86400
TIDY_SECONDS = 3600
# "files" and "output" are what earlier releases have left on nodes.
CACHES = ("cache", "depots", "downloads", "environments", "files", "output", "programs", "work")
_in_use: set[Path] = set()


def in_use(*paths: Path) -> None:
    """An entry's modification time is when a worker last had it in use."""
    _in_use.update(paths)
    for path in paths:
        with suppress(OSError):
            os.utime(path)


def keep_tidy(home: Path) -> NoReturn:
    while True:
        in_use(*_in_use)
        remove_unused(home)
        time.sleep(TIDY_SECONDS)


def remove_unused(home: Path) -> None:
    for copy in copies(home / "data"):
        if copy.unused_for > KEPT_SECONDS:
            copy.remove()
    for path in [path for cache in CACHES for path in home.glob(f"{cache}/*") if path.suffix != ".lock"]:
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - KEPT_SECONDS:
                # Renamed first, so that no worker finds half of an entry and takes it for whole.
                old = path.rename(path.with_name(f"{path.name}.old"))
                if old.is_dir():
                    shutil.rmtree(old)
                else:
                    old.unlink()


def file_times(folder: Path) -> dict[Path, int]:
    """Of each file and link under `folder`, by its relative path."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return {
        path.relative_to(folder): path.lstat().st_mtime_ns
        for path in paths
        if "__pycache__" not in path.parts
    }


def link_files(names: Iterable[Path], source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            if (target / name).lstat().st_ino == (source / name).lstat().st_ino:
                continue
            (target / name).unlink()
        os.link(source / name, target / name, follow_symlinks=False)
