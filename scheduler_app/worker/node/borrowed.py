"""The files of other machines, which a process here may ask for (world/shared_files.py)."""

from __future__ import annotations

import base64
import json
import os
from pathlib import Path
from typing import NamedTuple

from scheduler_app.protocol import messages as m

LIST = "remote.json"


class Remote(NamedTuple):
    worker: int
    modified: int


def remote_files(folder: Path) -> dict[str, Remote]:
    """By name, as of the last barrier."""
    try:
        return {name: Remote(*fields) for name, fields in json.loads((folder / LIST).read_text()).items()}
    except FileNotFoundError:
        return {}


def list_remote_files(folder: Path, files: dict[str, Remote]) -> None:
    folder.mkdir(exist_ok=True)
    draft = folder / f"{LIST}.part"
    draft.write_text(json.dumps(files))
    draft.replace(folder / LIST)


def take_part(part: m.SharedPart, folder: Path, project: Path) -> None:
    """Leaves a receipt in `folder` once the file is whole, or cannot be had."""
    folder.mkdir(exist_ok=True)
    draft = folder / f"{part.ticket}.part"
    if part.data is not None:
        with draft.open("ab" if part.offset else "wb") as file:
            file.write(base64.b64decode(part.data))
    if not part.is_last:
        return
    if part.data is not None:
        os.utime(draft, ns=(part.modified, part.modified))
        draft.replace(project / part.name)
    (folder / part.ticket).touch()
