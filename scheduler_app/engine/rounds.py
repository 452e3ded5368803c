"""A round's decisions, without I/O: who trains on what, which updates count, and what follows.

Progress is immutable and only `Round.commit` makes a new one. So a round that is abandoned, whether by a
retry or a crash, leaves no trace, and its data is simply dealt again.
"""

from dataclasses import dataclass
from enum import Enum, auto

from pydantic import BaseModel, ConfigDict

Range = tuple[int, int]  # positions in the endless stream of shuffled epochs, end excluded
Cursor = tuple[int, int]  # where a process stands in its own iterable: epoch, batches


class Progress(BaseModel):
    """All that a checkpoint holds beside tensors."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    rounds: int = 0
    samples: int = 0
    dealt: int = 0  # every position below has been merged, except those in `returned`
    returned: tuple[Range, ...] = ()
    cursors: dict[int, Cursor] = {}  # by world rank
    evaluated: int = 0  # the rounds done at the last evaluation
    result: dict[str, float] = {}
    best: float | None = None
    evaluations_without_gain: int = 0
    planned_rounds: int = 0  # the `rounds` setting at the last evaluation


@dataclass(frozen=True)
class Work:
    """What an accepted update stands for."""

    samples: int
    positions: int  # how much of its lease it used, from the start
    cursors: dict[int, Cursor]


class Outcome(Enum):
    MERGE = auto()
    RETRY = auto()
    DIVERGED = auto()
    NO_DATA = auto()


class Round:
    def __init__(self, progress: Progress, ticket: str, wanted: dict[int, int]) -> None:
        """`wanted` is how many positions each rank gets. No other try of any round has this `ticket`."""
        self.progress, self.ticket, self.number = progress, ticket, progress.rounds
        self.leases: dict[int, list[Range]] = {}
        self.accepted: dict[int, Work] = {}
        self.not_finite: set[int] = set()
        self.empty: set[int] = set()
        self.awaited = set(wanted)
        self._dealt, self._spare = progress.dealt, list(progress.returned)
        for rank in sorted(wanted):
            lease, self._spare = split(self._spare, wanted[rank])
            fresh = wanted[rank] - length(lease)
            self.leases[rank] = joined([*lease, (self._dealt, self._dealt + fresh)])
            self._dealt += fresh

    def accept(self, rank: int, work: Work) -> None:
        """Each rank answers once: a second answer, or one after its loss, raises KeyError."""
        self.awaited.remove(rank)
        if work.samples:
            self.accepted[rank] = work
        else:
            self.empty.add(rank)

    def reject_not_finite(self, rank: int) -> None:
        self.awaited.remove(rank)
        self.not_finite.add(rank)

    def lose(self, rank: int) -> None:
        self.awaited.discard(rank)

    def outcome(self, min_nodes: int) -> Outcome:
        assert not self.awaited
        if len(self.accepted) >= min_nodes:
            return Outcome.MERGE
        if self.not_finite and self.not_finite | self.empty == self.leases.keys():
            return Outcome.DIVERGED
        if self.accepted.keys() | self.empty == self.leases.keys():
            return Outcome.NO_DATA
        return Outcome.RETRY

    def commit(self) -> Progress:
        unused = list(self._spare)
        for rank, lease in self.leases.items():
            unused += split(lease, self.accepted[rank].positions if rank in self.accepted else 0)[1]
        moved = {rank: cursor for work in self.accepted.values() for rank, cursor in work.cursors.items()}
        changes = {
            "rounds": self.number + 1,
            "samples": self.progress.samples + sum(work.samples for work in self.accepted.values()),
            "dealt": self._dealt,
            "returned": tuple(joined(unused)),
            "cursors": self.progress.cursors | moved,
        }
        return self.progress.model_copy(update=changes)


def stray(ticket: str, awaited: str | None, answered: str) -> str | None:
    """Why an update is refused, given the ticket that its worker owes and the last that it answered."""
    if ticket == awaited:
        return None
    return "duplicate" if ticket == answered else "stale"


def length(ranges: list[Range]) -> int:
    return sum(stop - start for start, stop in ranges)


def split(ranges: list[Range], count: int) -> tuple[list[Range], list[Range]]:
    """The first `count` positions, and the rest."""
    first, rest = [], []
    for start, stop in ranges:
        middle = min(stop, start + count)
        count -= middle - start
        first.append((start, middle))
        rest.append((middle, stop))
    return joined(first), joined(rest)


def joined(ranges: list[Range]) -> list[Range]:
    """Sorted, without empty ones, and with neighbours made one."""
    result: list[Range] = []
    for start, stop in sorted(ranges):
        if result and result[-1][1] == start:
            result[-1] = (result[-1][0], stop)
        elif start < stop:
            result.append((start, stop))
    return result
