"""What a worker knows of its files. It lies beside them, for the rank's next start on this node."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path

from scheduler_app.protocol.files import Entry

VERSIONS = ("given", "kept", "set_aside", "cut_short")


@dataclass
class Ledger:
    start: float  # of the worker that wrote the files
    work: str
    given: dict[str, Entry] = field(default_factory=dict)  # the job's own, and those that a lower rank has
    kept: dict[str, Entry] = field(default_factory=dict)  # the coordinator has said that it has these
    set_aside: dict[str, Entry] = field(default_factory=dict)  # and these, as unfinished
    cut_short: dict[str, Entry] = field(default_factory=dict)  # they were open when the script was killed
    lasting: list[str] = field(default_factory=list)  # small files that it keeps open, beside its saves
    ended_at: float | None = None
    has_failed: bool = False
    story: list[str] = field(default_factory=list)  # only of a script that has ended well

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".part")
        draft.write_text(json.dumps(self, default=vars))
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> Ledger | None:
        try:
            fields = json.loads(path.read_text())
        except (FileNotFoundError, ValueError):  # its worker never got as far as starting the job
            return None
        for versions in VERSIONS:
            fields[versions] = {name: Entry(**entry) for name, entry in fields[versions].items()}
        return cls(**fields)
