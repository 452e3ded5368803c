"""The coordinator's decisions in scripted cases. tests/simulation has them under seeded schedules."""

import pytest

from scheduler_app.engine.core import commands, events
from scheduler_app.engine.core.data_plans import Leases
from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.core.hurrying import Hurrying
from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.core.schedule import Length
from scheduler_app.engine.core.situation import Policy, Situation
from scheduler_app.engine.core.state import RunState
from scheduler_app.errors import RunFailed
from scheduler_app.protocol.messages import Hurry, Update


class Script:
    def __init__(self, nodes=2, fragments=1, progress=None, length=None, **policy):
        policy = {"min_nodes": 1, "max_restarts": 3, "node_wait": 60} | policy
        length = length or Length(rounds=9, local_steps=4)
        self.run = Situation(Policy(length, nodes, **policy))
        leases = Leases(self.run)
        self.state = RunState(self.run, Hurrying(self.run, leases), leases)
        self.now = 0.0
        self.tell(events.TimePassed())
        for rank in range(nodes):
            self.tell(events.WorkerReady(rank, 1000))
        self.first = self.tell(events.ModelLoaded(progress or Progress(), fragments))

    def tell(self, event):
        return self.state.handle(event, self.now)

    def wait(self):
        self.now = self.run.wake_at
        return self.tell(events.TimePassed())

    def answer(self, rank, *, finite=True):
        train = next(iter(self.run.workers[rank].work.asked.values()))
        update = Update(train.id, *[train.steps] * 3, 0, True, 1.0, [(0, 0)], 0, {}, [], 0)
        return self.tell(events.UpdateBegan(rank, update)) + self.tell(
            events.UpdateArrived(rank, update, finite)
        )

    def fail(self, rank, reason="died", signature=""):
        """Returns the seconds until it is started again."""
        self.tell(events.WorkerLost(rank, WorkerFailure(reason, reason, signature=signature)))
        began = self.now
        return self.now - began if commands.StartWorker(rank) in self.wait() else None


def of_kind(kind, given):
    return [command for command in given if isinstance(command, kind)]


def test_returned_data_is_dealt_before_fresh_data():
    script = Script(progress=Progress(dealt=12, returned=((4, 7), (9, 12))))

    assert [sent.message.ranges for sent in of_kind(commands.Send, script.first)] == [
        [(4, 7), (9, 10)],
        [(10, 14)],
    ]


def test_restarts_back_off_and_then_the_rank_is_given_up():
    script = Script()

    assert [script.fail(1) for _ in range(4)] == [0.5, 2, 8, None]


def test_a_machine_that_is_away_is_tried_ever_more_rarely_unless_the_run_needs_it():
    spare, needed = Script(max_restarts=0), Script(max_restarts=0, min_nodes=2)

    assert [spare.fail(1, "unreachable") for _ in range(10)] == [2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    delays = [needed.fail(1, "unreachable") for _ in range(1000)]
    assert (delays[:20], delays[299], delays[-1]) == ([2] * 20, pytest.approx(30), pytest.approx(60))


@pytest.mark.parametrize(("rounds", "tries"), [(0, 1), (5, 3)])
def test_the_same_exception_everywhere_is_the_jobs_fault_but_not_at_once_in_a_run_that_has_trained(
    rounds, tries
):
    script = Script(progress=Progress(rounds=rounds, evaluated=rounds), max_restarts=50)
    for signature in ("OSError", *["KeyError"] * tries):
        script.fail(0, "job_error", signature)
    for _ in range(tries - 1):
        script.fail(1, "job_error", "KeyError")

    with pytest.raises(RunFailed) as failure:
        script.fail(1, "job_error", "KeyError")
    assert failure.value.reason == "job_error"


def test_a_run_diverges_only_once_every_worker_has_failed_a_careful_try():
    script = Script()
    for rank in (0, 1, 0):
        script.answer(rank, finite=False)

    with pytest.raises(RunFailed, match="diverged"):
        script.answer(1, finite=False)


def test_below_the_quorum_a_round_keeps_the_updates_that_it_has():
    script = Script(min_nodes=2)
    script.answer(0)
    script.fail(1)

    [again] = of_kind(commands.Send, script.tell(events.WorkerReady(1, 1000)))
    assert (again.rank, again.message.round, again.message.ranges) == (1, 0, [(4, 8)])
    assert of_kind(commands.Merge, script.answer(1))[0].weights == {0: 4, 1: 4}


def test_a_straggler_is_hurried_then_passed_over_and_not_waited_for_again():
    script = Script(fragments=4)
    assert not of_kind(commands.Merge, script.answer(0))

    assert (script.wait(), script.now) == ([commands.Send(1, Hurry(0))], 0.25)
    assert (of_kind(commands.Merge, script.wait())[0].weights, script.now) == ({0: 1}, 1.0)
    script.tell(events.Merged())
    assert of_kind(commands.Merge, script.answer(0))[0].weights == {0: 2}


def test_a_short_last_interval_is_dealt_its_data():
    script = Script(nodes=1, fragments=8, length=Length(rounds=9, local_steps=400, steps=101))

    assert [sent.message.ranges for sent in of_kind(commands.Send, script.first)] == [
        [(0, 50)],
        [(50, 100)],
        [(100, 101)],
    ]


def test_the_wait_for_a_slower_worker_is_not_taken_for_the_links_delay():
    script = Script(fragments=4, length=Length(rounds=9, local_steps=40, steps=10**6, fits_link=True))
    script.answer(0)
    script.now = 0.125
    assert of_kind(commands.Merge, script.answer(1))

    script.tell(events.Merged())

    script.now = 0.625
    [note] = of_kind(commands.Note, script.tell(events.MergeDelivered(0, 0)))
    assert "now 22 steps" in note.text and "comes back in 0.5 s" in note.text
