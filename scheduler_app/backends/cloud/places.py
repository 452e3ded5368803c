"""Which rank trains where among a run's rented machines."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    position: int  # of the machine
    slot: int  # on it


class Places:
    """Ranks fill the machines in order, until two of them trade. A rank that is released keeps its place."""

    def __init__(self, nodes: int, slots: int, taken: Mapping[int, Place]) -> None:
        self._slots = slots
        self._of_rank = dict(taken)
        self.released: set[int] = set()
        self.resize(nodes)

    def __contains__(self, rank: int) -> bool:
        return rank in self._of_rank

    def __getitem__(self, rank: int) -> Place:
        return self._of_rank[rank]

    def needed(self) -> dict[int, list[int]]:
        """The positions that need a machine, each with its ranks in order."""
        ranks_at: dict[int, list[int]] = {}
        for rank, place in sorted(self._of_rank.items()):
            if rank not in self.released:
                ranks_at.setdefault(place.position, []).append(rank)
        return ranks_at

    def resize(self, nodes: int) -> None:
        self._of_rank = {rank: place for rank, place in self._of_rank.items() if rank < nodes}
        self.released &= self._of_rank.keys()
        for rank in range(nodes):
            if rank not in self._of_rank:
                self._of_rank[rank] = self._free_place()

    def trade(self, rank: int, other: int) -> None:
        self._of_rank[rank], self._of_rank[other] = self._of_rank[other], self._of_rank[rank]

    def _free_place(self) -> Place:
        """A machine is filled before another is begun."""
        taken = set(self._of_rank.values())
        begun = sorted({place.position for place in taken})
        positions = itertools.chain(begun, itertools.count())
        places = (Place(position, slot) for position in positions for slot in range(self._slots))
        return next(place for place in places if place not in taken)
