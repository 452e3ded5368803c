"""How often each fragment has been merged, and so what brings a worker's copy of it up to date."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from scheduler_app.protocol.frames import Bytes
from scheduler_app.protocol.messages import Base, BaseForm, Interval

NONE_HELD = -1


@dataclass(frozen=True, eq=False)
class Parcel:
    """Data that lies in a depot, in place of its bytes.

    It is removed there once nothing refers to it here.
    """

    depot: int | None
    name: str
    size: int

    def __len__(self) -> int:
        return self.size


@dataclass(frozen=True)
class Push:
    """A Base for one worker."""

    message: Base
    data: Sequence[Bytes | Parcel]
    copy: object = None  # keeps the fragment's copy in the cache while it is sent


class Versions:
    def __init__(self, fragments: int, *, is_lossy: bool, is_untrained: bool) -> None:
        self.fragments = fragments
        self.overlaps = fragments > 1
        self.is_lossy = is_lossy
        self.is_untrained = is_untrained
        self.newest = [0] * fragments  # counts the merges of each in this attempt
        self.intervals = [-1] * fragments  # the last that merged each
        self.merging: list[int] = []  # fragments that are being changed
        self.is_away = False  # until another Merger has taken over, there is nothing to send
        self._without_step: set[int] = set()  # fragments that this Merger has only had whole

    def note_new_merger(self) -> None:
        self.is_away = False
        self._without_step = set(range(self.fragments))

    def begin_merge(self, interval: Interval) -> None:
        self.merging = interval.fragments

    def end_merge(self, interval: Interval) -> None:
        self.merging = []
        if interval.is_last:  # nobody trains from it
            return
        for fragment in interval.fragments:
            self._without_step.discard(fragment)
            self.newest[fragment] += 1
            self.intervals[fragment] = interval.number

    def is_next(self, fragment: int, held: int) -> bool:
        return held != NONE_HELD and held + 1 == self.newest[fragment] and fragment not in self._without_step

    def form_for(self, fragment: int, held: int, *, is_first: bool) -> BaseForm:
        """The one with the fewest bytes."""
        if self.is_lossy and self.is_next(fragment, held):
            return "step"
        if is_first and self.overlaps and self.is_untrained and not self.newest[fragment]:
            return "own"  # make_model is seeded, so the worker most likely has these very weights
        return "whole"
