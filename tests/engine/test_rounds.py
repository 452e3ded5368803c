"""The round's decisions, with no I/O."""

import itertools
from collections import Counter

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from scheduler_app.engine.roster import Lost, Roster
from scheduler_app.engine.rounds import Outcome, Progress, Round, Work, stray

RANKS = st.integers(0, 3)


def positions(ranges):
    return [position for start, stop in ranges for position in range(start, stop)]


@seed(0)
class Run(RuleBasedStateMachine):
    """`merged` is this test's own account of the model: the rounds in it, and the data of each."""

    @initialize(min_nodes=st.integers(1, 3))
    def begin(self, min_nodes):
        self.min_nodes, self.tickets = min_nodes, map(str, itertools.count())
        self.progress, self.merged = Progress(), []
        self.saved = (self.progress.model_dump_json(), [])
        self.live, self.round = {0, 1, 2}, None
        self.answered, self.sent, self.used = {}, [], {}

    @rule(rank=RANKS)
    def join(self, rank):
        self.live.add(rank)

    @precondition(lambda self: not self.round and len(self.live) >= self.min_nodes)
    @rule(sizes=st.lists(st.integers(1, 9), min_size=4, max_size=4))
    def start_round(self, sizes):
        self.round = Round(self.progress, next(self.tickets), {rank: sizes[rank] for rank in self.live})
        self.used = {}
        self.sent += [(rank, self.round.ticket) for rank in self.live]
        assert {rank: len(positions(lease)) for rank, lease in self.round.leases.items()} == {
            rank: sizes[rank] for rank in self.live
        }

    @rule(rank=RANKS)
    def die_or_stall(self, rank):
        self.live.discard(rank)
        if self.round:
            self.round.lose(rank)

    @precondition(lambda self: self.round and self.round.awaited)
    @rule(data=st.data(), everyone=st.booleans())
    def answer(self, data, everyone):
        awaited = sorted(self.round.awaited)
        for rank in awaited if everyone else [data.draw(st.sampled_from(awaited))]:
            self._deliver(rank, self.round.ticket, data.draw(st.integers(-1, 9)))

    @precondition(lambda self: self.sent)
    @rule(data=st.data())
    def late_or_duplicate(self, data):
        self._deliver(*data.draw(st.sampled_from(self.sent)), used=9)

    def _deliver(self, rank, ticket, used):
        owed = self.round.ticket if self.round and rank in self.round.awaited else None
        if stray(ticket, owed, self.answered.get(rank, "")):
            return
        assert ticket == self.round.ticket
        assert rank not in self.used
        self.answered[rank] = ticket
        self.used[rank] = positions(self.round.leases[rank])[: max(used, 0)]
        if used < 0:
            self.round.reject_not_finite(rank)
        else:
            self.round.accept(rank, Work(len(self.used[rank]), len(self.used[rank]), {}))

    @precondition(lambda self: self.round and not self.round.awaited)
    @rule()
    def close(self):
        enough = sum(map(bool, self.used.values())) >= self.min_nodes
        assert (self.round.outcome(self.min_nodes) == Outcome.MERGE) == enough
        if enough:
            self.merged.append((self.round.number, list(itertools.chain(*self.used.values()))))
            self.progress = self.round.commit()
        self.round = None

    @rule()
    def checkpoint(self):
        self.saved = (self.progress.model_dump_json(), list(self.merged))

    @rule()
    def crash_and_resume(self):
        self.progress, self.merged = Progress.model_validate_json(self.saved[0]), list(self.saved[1])
        self.round = None

    @invariant()
    def no_round_is_merged_twice(self):
        assert [number for number, _ in self.merged] == list(range(self.progress.rounds))

    @invariant()
    def no_data_is_lost_or_merged_twice(self):
        merged = [position for _, used in self.merged for position in used]
        assert Counter(merged + positions(self.progress.returned)) == Counter(range(self.progress.dealt))
        assert self.progress.samples == len(merged)


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=150, stateful_step_count=60, deadline=None, database=None)


def test_returned_data_is_dealt_before_fresh_data():
    first = Round(Progress(), "a", {0: 4, 1: 4, 2: 4})
    first.accept(0, Work(4, 4, {}))
    first.lose(1)
    first.accept(2, Work(1, 1, {}))

    assert Round(first.commit(), "b", {0: 5, 2: 5}).leases == {0: [(4, 8), (9, 10)], 2: [(10, 15)]}


@pytest.mark.parametrize(
    ("other", "outcome"), [("reject_not_finite", Outcome.DIVERGED), ("lose", Outcome.RETRY)]
)
def test_a_run_diverges_only_if_every_worker_says_so(other, outcome):
    round = Round(Progress(), "a", {0: 1, 1: 1})
    round.reject_not_finite(0)
    getattr(round, other)(1)

    assert round.outcome(1) == outcome


def test_restarts_back_off_and_a_merged_update_forgives():
    roster, death = Roster(2, min_nodes=1, max_restarts=3), Lost("died", "killed")

    assert [roster.lost(0, death) for _ in range(3)] == [0.5, 2, 8]
    roster.merged(0)
    assert [roster.lost(0, death) for _ in range(4)] == [0.5, 2, 8, None]
    assert roster.verdict() is None


def test_a_node_that_is_away_is_tried_ever_more_rarely_and_never_given_up():
    roster, away = Roster(2, min_nodes=1, max_restarts=0), Lost("unreachable", "refused")

    assert [roster.lost(0, away, excused=True) for _ in range(10)] == [
        2,
        4,
        8,
        16,
        32,
        64,
        128,
        256,
        300,
        300,
    ]
    assert roster.lost(0, away, excused=True, urgent=True) == 2
    assert not roster.given_up


def test_only_the_same_exception_on_every_worker_is_the_jobs_fault_at_once():
    roster = Roster(2, min_nodes=1, max_restarts=3)
    roster.lost(0, Lost("job_error", "KeyError: 0", signature="KeyError f:3"))
    roster.lost(1, Lost("job_error", "OSError", signature="OSError f:9"))
    assert roster.verdict() is None

    roster.lost(1, Lost("job_error", "KeyError: 1", signature="KeyError f:3"))
    assert roster.verdict().reason == "job_error"
