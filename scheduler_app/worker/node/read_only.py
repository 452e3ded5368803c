"""Keeps a job from changing its `data` by mistake.

File modes do not stop root, which a rented machine's user is. And on the local backend the data is the user's
own, in place. So Python's audit events are watched. Native code and child programs get past this, and what
they change is noticed afterwards.
"""

from __future__ import annotations

import errno
import os
import sys
from pathlib import Path
from typing import Any

from scheduler_app.protocol.messages import Data
from scheduler_app.protocol.outside import place_of

WRITING = os.O_WRONLY | os.O_RDWR
# For each event, the places of a path that it changes and of the folder that this is relative to.
CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.truncate": [(0, None)],
    "shutil.rmtree": [(0, None)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.mkdir": [(0, 2)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
}
ADVICE = "`data` is read-only. Write elsewhere, such as in cache_dir, and map arrays with mode 'r'"


def protect(data: list[Data], folder: Path) -> None:
    if not data:
        return
    places = [Path(*place_of(folder.resolve(), source["name"])) for source in data]
    roots = tuple({f"{path}/" for path in (*places, *(place.resolve() for place in places))})
    roots += tuple(f"{Path(source['path']).resolve()}/" for source in data if source["path"])

    def is_data(path: str) -> bool:
        found = (f"{os.path.abspath(path)}/", f"{os.path.realpath(path)}/")  # noqa: PTH100
        return any(path.startswith(roots) for path in found)

    def watch(event: str, args: tuple[Any, ...]) -> None:
        if event not in CHANGES or (event == "open" and not args[2] & WRITING):
            return
        for at, relative_to in CHANGES[event]:
            if isinstance(args[at], int) or (relative_to and args[relative_to] not in (None, -1)):
                continue
            path = os.fsdecode(args[at])
            if is_data(path) and not (event == "os.mkdir" and Path(path).exists()):
                raise PermissionError(errno.EACCES, ADVICE, path)

    sys.addaudithook(watch)
