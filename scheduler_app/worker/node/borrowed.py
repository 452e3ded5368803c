"""Puts another machine's file into the project, for a process that waits for it (world/shared_files.py)."""

from __future__ import annotations

import base64
import os
from pathlib import Path

from scheduler_app.protocol import messages as m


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
        put_in_place(draft, project / part.name, part.modified)
    (folder / part.ticket).touch()


def put_in_place(draft: Path, target: Path, modified: int) -> None:
    os.utime(draft, ns=(modified, modified))
    draft.replace(target)
