"""The collectives of a program's world of ranks, between its machines. worker/world/ has the other end.

Every collective is the same thing here: each worker sends some bytes, and gets everyone else's. They are
never looked into. A worker's collectives are numbered, so it has a *place*, and one is answered as soon as
every worker has reached or passed it. A worker that has passed it, or is gone, is answered for by the others'
machines.

The first collective is a roll call, and the second opens the world. Nobody can come in after that, since a
program makes its collectives in order from its start. A worker that tries is a *newcomer*, and waits until
all start over.

A new coordinator is told each worker's last two again, the newer first, since an answer may have reached only
some of them.
"""

import math
from typing import NamedTuple

from scheduler_app.engine.core.commands import Send
from scheduler_app.engine.core.roster import ABSENT, Phase
from scheduler_app.engine.core.situation import Situation
from scheduler_app.protocol.messages import LEAVING, Collected, Collective


class Place(NamedTuple):
    world: int  # how many a worker's processes have opened before
    number: int


FIRST = Place(0, 0)


class Collectives:
    def __init__(self, run: Situation) -> None:
        self.run = run
        self.is_open = False
        self.newcomers: set[int] = set()
        self.has_answered_for_others = False
        self._gone: set[int] = set()
        self._sent: dict[int, dict[Place, str]] = {}  # the last two of each rank
        self._waiting: dict[int, Place] = {}  # by rank
        self._open_by = math.inf

    def is_waiting(self, rank: int) -> bool:
        return rank in self._waiting

    def has_member(self, rank: int) -> bool:
        return self.is_open and rank not in self._gone and self.run.workers[rank].phase is not Phase.GIVEN_UP

    def take(self, rank: int, collective: Collective) -> None:
        if rank in self._gone:
            self.newcomers.add(rank)
            return
        place = Place(collective.world, collective.number)
        sent = self._sent.get(rank, {}) | {place: collective.data}
        self._sent[rank] = dict(sorted(sent.items())[-2:])
        if place > FIRST:
            self.is_open = True
        if collective.number == LEAVING:
            self._waiting.pop(rank, None)
        elif place == max(sent):
            self._waiting[rank] = place

    def forget(self, rank: int) -> None:
        """Its worker is lost, or has ended."""
        self._waiting.pop(rank, None)
        self.newcomers.discard(rank)
        if self.is_open:
            self._gone.add(rank)
        else:
            self._sent.pop(rank, None)

    def answer(self) -> None:
        """All that can be answered."""
        for place in sorted(set(self._waiting.values())):
            if place == FIRST and not self.is_open:
                self._give_up_on_the_absent()
            expected = [worker.rank for worker in self.run.remaining if worker.rank not in self._gone]
            if all(self._has_reached(rank, place) for rank in expected):
                self._answer(place, expected)

    def _has_reached(self, rank: int, place: Place) -> bool:
        sent = self._sent.get(rank)
        if not sent:
            return False
        awaits_older = len(sent) == 1 and FIRST not in sent
        return max(sent) >= place and not awaits_older

    def _answer(self, place: Place, expected: list[int]) -> None:
        asking = [rank for rank, asked in self._waiting.items() if asked == place]
        parts = [self._sent.get(rank, {}).get(place) for rank in self.run.workers]
        is_too_late = place == FIRST and any(max(self._sent[rank]) > FIRST for rank in expected)
        for rank in asking:
            del self._waiting[rank]
            if is_too_late:  # it has started anew, and an earlier coordinator has left the others training
                self._gone.add(rank)
                self.newcomers.add(rank)
            else:
                others = [*parts[:rank], "", *parts[rank + 1 :]]
                self.run.command(Send(rank, Collected(place.world, place.number, others)))
        self.is_open = True
        has_left = any(parts[rank] is None and max(self._sent[rank]).number == LEAVING for rank in expected)
        self.has_answered_for_others |= has_left or (None in parts and bool(self._gone))

    def _give_up_on_the_absent(self) -> None:
        """A machine that has failed is waited for as long as the run's start would wait for it."""
        run = self.run
        if len(self._waiting) < run.policy.min_nodes:
            return
        self._open_by = min(self._open_by, run.now + run.policy.node_wait)
        missing = [worker for worker in run.remaining if worker.rank not in self._waiting]
        are_all_away = all(worker.rank and worker.absences and worker.phase in ABSENT for worker in missing)
        if missing and are_all_away and run.is_time(self._open_by):
            self._gone.update(worker.rank for worker in missing)
        self._gone.update(worker.rank for worker in run.workers_in(Phase.GIVEN_UP))
