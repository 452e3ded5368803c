"""A script's states on its node. Each process keeps its own, and one sends its files to the coordinator too.

So a script that restarts on the same node downloads nothing, and has its own optimizer and random numbers
back.
"""

from __future__ import annotations

import io
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from scheduler_app.protocol.frames import CHUNK
from scheduler_app.protocol.tensors import HOST

PARTS = ("state", "moments")
# The coordinator stores a restore point every few seconds at most, so it may need one that is not the newest.
NEWEST = 3
RECENT_SECONDS = 10.0
MOST = 200


@dataclass(frozen=True)
class Saved:
    state: dict[str, Any]
    moments: list[Any] | None

    @classmethod
    def from_bytes(cls, parts: list[bytes]) -> Saved:
        """The moments are not always sent."""
        state = parts[0]
        moments = parts[1] if len(parts) > 1 else b""
        return cls(_from_bytes(state) or {}, _from_bytes(moments))


class KeptStates:
    def __init__(self, folder: Path, process: int) -> None:
        self.folder = folder / str(process)

    def names(self) -> list[str]:
        """Newest first."""
        whole = (path for path in self.folder.glob("*") if not path.suffix)
        return [path.name for path in sorted(whole, key=lambda path: -path.stat().st_mtime_ns)]

    def write(self, name: str, saved: Saved) -> None:
        for old in self.names()[NEWEST - 1 :]:
            if time.time() - (self.folder / old).stat().st_mtime > RECENT_SECONDS:
                shutil.rmtree(self.folder / old)
        for old in [*self.names()[MOST:], name, f"{name}.part"]:
            shutil.rmtree(self.folder / old, ignore_errors=True)
        draft = self.folder / f"{name}.part"
        draft.mkdir(parents=True)
        torch.save(saved.state, draft / "state")
        torch.save(saved.moments, draft / "moments")
        draft.rename(self.folder / name)

    def read(self, name: str) -> Saved:
        return Saved(*(_load(self.folder / name / part) for part in PARTS))

    def sizes(self, name: str) -> list[int]:
        return [(self.folder / name / part).stat().st_size for part in PARTS]

    def contents(self, name: str) -> Iterator[bytes]:
        """The files are opened at once, so that they may be removed while they are sent."""
        return _chunks([(self.folder / name / part).open("rb") for part in PARTS])


def _load(source: Path | IO[bytes]) -> Any:
    return torch.load(source, HOST, weights_only=True)


def _from_bytes(part: bytes) -> Any:
    return _load(io.BytesIO(part)) if part else None


def _chunks(files: list[IO[bytes]]) -> Iterator[bytes]:
    for file in files:
        with file:
            while chunk := file.read(CHUNK):
                yield chunk
