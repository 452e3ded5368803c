"""A script's place in each of its loaders, which outlives both the shard and the process."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Any

from scheduler_app.protocol.messages import Cursor
from scheduler_app.worker.scripts.stack import Stack, line_of


@dataclass
class Place:
    salt: int  # sets this loader's shuffles apart from the others'
    number: int = 0  # of the pass
    taken: int = 0  # batches of it
    began_at: int | None = None  # the step
    is_open: bool = False
    resume_at: int | None = None  # the batches taken before a restart, until the first step after it
    length: int | None = None  # of the whole loader
    passed: int = 0  # batches of the whole pass that lie before its first turn, after a change of `nodes`

    def begin(self, step: int) -> Cursor:
        """A pass that took no step, such as a look at one batch, is not counted."""
        if self.resume_at is None:
            if self.began_at is not None and self.began_at < step:
                self.number += 1
            self.began_at = step
            self.passed = 0
        self.taken = self.resume_at or 0
        self.is_open = True
        return self.number, self.taken

    def share_out(self, before: int, now: int) -> None:
        """The pass that is under way has had turns of `before` batches, and goes on with turns of `now`."""
        if self.resume_at is not None:
            self.taken, self.passed = divmod(self.passed + self.resume_at * before, now)
            self.resume_at = self.taken


class Places:
    """A script may make its shard anew for each epoch, so a place belongs to the line that makes it."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.all: dict[str, Place] = {}
        self._made: Counter[str] = Counter()  # shards since the last step, by their line

    def for_new_shard(self) -> Place:
        frames = self.stack.frames()
        line = line_of(frames[-1]) if frames else ""
        self._made[line] += 1
        key = f"{self._made[line]} {line}"
        if key not in self.all:
            orphan = self._key_of_a_lost_line()
            self.all[key] = Place(salt=len(self.all)) if orphan is None else self.all.pop(orphan)
        return self.all[key]

    def _key_of_a_lost_line(self) -> str | None:
        """Mended code may have changed the line that makes a shard."""
        for key in self.all:
            _, _, line = key.partition(" ")
            if not self.stack.has_line(line):
                return key
        return None

    def note_step(self) -> None:
        self._made.clear()
        self.stop_resuming()

    def stop_resuming(self) -> None:
        for place in self.all.values():
            place.resume_at = None

    def describe(self) -> dict[str, Any]:
        return {key: asdict(place) for key, place in self.all.items()}

    def take_up(self, saved: dict[str, Any]) -> None:
        places = {key: Place(**fields) for key, fields in saved.items()}
        self.all = {
            key: replace(place, is_open=False, resume_at=place.taken if place.is_open else None)
            for key, place in places.items()
        }
