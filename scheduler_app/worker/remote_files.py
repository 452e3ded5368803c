"""The list of other machines' files that a process here may ask for (world/shared_files.py)."""

import json
from pathlib import Path
from typing import NamedTuple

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
