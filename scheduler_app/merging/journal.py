"""The last merges, so that another Merger can take over from the base that a worker holds. It needs no torch.

That base may lack the newest merges. Workers keep their last updates, so those merges are made again. The
update of a worker that was lost is not to be had, and the others' then count for more, as if it had been lost
just before. What does not carry over is the momentum, and the little that compression had yet to send.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from scheduler_app.merging.orders import MergeOrder

KEPT_ROUNDS = 2
Update = TypeVar("Update")


@dataclass(frozen=True)
class Entry(Generic[Update]):
    order: MergeOrder
    updates: dict[int, Update]  # by rank


class Journal(Generic[Update]):
    def __init__(self, fragments: int) -> None:
        self._fragments = fragments
        self._latest: dict[tuple[int, int], Update] = {}  # by rank and fragment
        self._entries: deque[Entry[Update]] = deque()
        self._forgotten = [-1] * fragments  # the last interval of each that is no longer here

    def note_update(self, rank: int, fragments: list[int], update: Update) -> None:
        self._latest |= {(rank, fragment): update for fragment in fragments}

    def entry_for(self, order: MergeOrder) -> Entry[Update]:
        fragment = order.interval.fragments[0]
        return Entry(order, {rank: self._latest[rank, fragment] for rank in order.weights})

    def add(self, entry: Entry[Update]) -> None:
        """It has been merged."""
        self._entries.append(entry)
        if len(self._entries) > KEPT_ROUNDS * self._fragments:
            oldest = self._entries.popleft().order.interval
            for fragment in oldest.fragments:
                self._forgotten[fragment] = oldest.number

    def reaches(self, held: Sequence[int]) -> bool:
        """Whether it has all that a base lacks. `held` has the last interval that is in each fragment."""
        pairs = zip(held, self._forgotten, strict=False)
        return len(held) == self._fragments and all(has >= gone for has, gone in pairs)

    def lacking(self, held: Sequence[int]) -> list[Entry[Update]]:
        """The merges to make again, each with only the fragments that lack it."""
        entries = []
        for entry in self._entries:
            interval = entry.order.interval
            fragments = [one for one in interval.fragments if held[one] < interval.number]
            if fragments:
                ends_round = interval.ends_round and self._fragments - 1 in fragments
                interval = replace(interval, fragments=fragments, ends_round=ends_round)
                blends = {fragment: entry.order.blends[fragment] for fragment in fragments}
                entries.append(Entry(MergeOrder(interval, entry.order.weights, blends), entry.updates))
        return entries
