"""Seeded schedules for the state of a script's run, whose workers keep in step and end it themselves.

Each step adds 1 to every weight. So whoever looks at the model must see its own step, and so must the end.
"""

import heapq
import random
from collections import Counter
from dataclasses import replace
from itertools import count

from scheduler_app.engine.core import vocabulary as v
from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.core.schedule import Length
from scheduler_app.engine.core.script_state import ScriptState
from scheduler_app.engine.core.state import Policy
from scheduler_app.protocol.messages import Hurry, Train, Update


class Worker:
    """As worker/scripts/in_step.py behaves under a loop of `total` steps."""

    def __init__(self, rank, total, looks):
        self.rank, self.total, self.looks = rank, total, set(looks)
        self.step = self.first_step = self.answered_at = self.merged_step = None
        self.coming, self.last, self.hurried = [], None, -1
        self.in_base = {}  # the step up to which each fragment has its training
        self.is_busy = self.is_finishing = self.keeps = self.has_asked = False
        self.link_free_at = 0.0


class Simulation:
    def __init__(self, seed, show=None):
        self.random, self.show = (draw := random.Random(seed)), show
        nodes, self.fragments, total = draw.randint(1, 3), draw.choice((1, 2, 4)), draw.randint(0, 22)
        self.totals = [total + draw.choice((0, 0, 0, 0, 3)) for _ in range(nodes)]
        common = draw.sample(range(1, 25), 2)
        self.looks = [draw.choice(([], common, common, draw.sample(range(1, 25), 3))) for _ in range(nodes)]
        self.policy = Policy(Length(1, 4, is_open=True), nodes, draw.randint(1, nodes), 9, 5.0)
        self.state, self.order, self.now = ScriptState(self.policy), count(), 0.0
        self.kills, self.ending, self.restore_point = draw.randint(0, 3), None, None
        self.seen, self.seen_by_0 = set(), set()

    def run(self):
        self.begin()
        for _ in range(5000):
            if self.ending is not None:
                return self
            if not self.agenda or self.state.wake_at < self.agenda[0][0]:
                self.now = self.state.wake_at
                assert self.now < float("inf"), "the run waits for something that will never come"
                self.tell(v.TimePassed())
                continue
            self.now, _, worker, action, arguments = heapq.heappop(self.agenda)
            if worker is None or self.workers.get(worker.rank) is worker:
                action(*arguments)
            if self.ending is None and self.kills and self.workers and self.random.random() < 0.02:
                self.kills -= 1
                self.seen.add("killed")
                rank = self.workers.pop(self.random.choice(list(self.workers))).rank
                self.tell(
                    v.WorkerLost(rank, v.WorkerFailure(self.random.choice(("died", "silent")), "killed"))
                )
        raise AssertionError("the run never ends")

    def begin(self):
        self.agenda, self.workers, self.ended, self.sent = [], {}, set(), {}
        progress = self.restore_point or Progress()
        self.weights = [progress.steps - behind for behind in progress.behind or [0] * self.fragments]
        self.tell(v.TimePassed())
        if self.restore_point:
            self.after(None, self.tell, v.ModelLoaded(progress, self.fragments))

    def after(self, worker, action, *arguments, seconds=(0.1, 0.1, 0.7, 3)):
        at = self.now + self.random.choice(seconds)
        heapq.heappush(self.agenda, (at, next(self.order), worker, action, arguments))

    def tell(self, event):
        commands = self.state.handle(event, self.now)
        if self.show:
            self.show(f"{self.now:7.2f} {event}", *(f"\n          -> {command}" for command in commands))
        for command in commands:
            self.perform(command)

    def assert_weights(self, step):
        """Steps are short only if they are past the end of the others' loops, and their worker is lost."""
        may_be_short = "killed" in self.seen and len(set(self.totals)) > 1
        assert max(self.weights) < step + 1e-9, f"{self.weights} at step {step}"
        assert may_be_short or min(self.weights) > step - 1e-9, f"{self.weights} at step {step}"

    # The driver.

    def perform(self, command):
        match command:
            case v.StartWorker(rank):
                worker = self.workers[rank] = Worker(rank, self.totals[rank], self.looks[rank])
                self.after(worker, self.tell, v.WorkerReady(rank, None))
            case v.FetchModel(rank):
                self.after(self.workers[rank], self.tell, v.ModelLoaded(Progress(), self.fragments))
            case v.SendRestore(rank, step):
                assert step == (self.restore_point or Progress()).steps, "it starts at no restore point"
                self.assert_weights(step)
                worker = self.workers[rank]
                worker.step = worker.first_step = worker.answered_at = worker.merged_step = step
                self.seen.add("latecomer" if step and len(self.workers) > 1 else "start")
            case v.Send(rank, message):
                self.receive(self.workers[rank], message)
            case v.Merge():
                self.merge(command)
            case v.ReleaseWorker(rank):
                self.workers.pop(rank, None)
            case v.StartOver(lender):
                self.seen.add("started over" if lender is None else "traded")
                policy = replace(self.policy, resumes=self.restore_point is not None)
                self.state = self.state.started_over(policy, lender)
                self.begin()
            case v.SendFinal(rank, step):
                self.assert_weights(step)
                self.after(self.workers[rank], self.end, rank, step)
            case v.Finish(message):
                assert 0 in self.ended and self.totals[0] <= self.state.ledger.step <= max(self.totals)
                assert self.seen_by_0 >= {step for step in self.looks[0] if step < self.totals[0]}
                self.ending = message

    def merge(self, command):
        for fragment, blend in command.blends.items():
            for rank in command.weights:
                worker, step = self.workers[rank], self.sent[rank, command.interval.number]
                change = step - worker.in_base.get(fragment, worker.first_step)
                worker.in_base[fragment] = step
                self.weights[fragment] += blend.factors.get(rank, 0) * change
        self.after(None, self.tell, v.Merged(), seconds=[0.01])

    def end(self, rank, step):
        self.ended.add(rank)
        self.tell(v.ScriptEnded(rank))

    # The workers.

    def receive(self, worker, message):
        if isinstance(message, Hurry):
            worker.hurried = message.interval
        elif isinstance(message, Train):
            first_void = message.number if message.voids_from is None else message.voids_from
            worker.coming = [train for train in worker.coming if train.number < first_void] + [message]
            if (
                worker.last
                and worker.last.number < first_void
                and len(worker.last.fragments) == self.fragments
            ):
                worker.merged_step = message.step
            worker.last = None
        self.go_on(worker)

    def send(self, worker, action, *arguments):
        """In order, as a stream is."""
        worker.link_free_at = max(worker.link_free_at, self.now) + self.random.choice((0.05, 0.05, 1))
        self.after(worker, action, *arguments, seconds=[worker.link_free_at - self.now])

    def go_on(self, worker):
        while worker.coming and not worker.is_busy:
            train, step = worker.coming[0], worker.step
            if train.number <= worker.hurried if worker.is_finishing else train.end <= step:
                self.answer(worker, worker.coming.pop(0))
            elif worker.is_finishing:
                return
            elif step >= worker.total:
                worker.is_finishing = True
                self.send(worker, self.tell, v.WorkerFinishing(worker.rank, step))
            elif (step in worker.looks or worker.keeps) and worker.merged_step != step:
                if not worker.has_asked:
                    worker.has_asked = True
                    self.send(worker, self.tell, v.WorkerLooking(worker.rank, step))
                return
            else:
                self.take_step(worker)

    def take_step(self, worker):
        if worker.step in worker.looks:
            self.assert_weights(worker.step)
            self.seen.add("looked")
            self.seen_by_0 |= {worker.step} if worker.rank == 0 else set()
        if worker.keeps:
            worker.keeps = False
            self.send(worker, self.keep, worker.step)
        worker.is_busy = True
        self.after(worker, self.end_step, worker, seconds=(0.02, 0.02, 0.5))

    def end_step(self, worker):
        worker.step, worker.is_busy = worker.step + 1, False
        self.go_on(worker)

    def keep(self, step):
        self.assert_weights(step)
        self.restore_point = self.state.progress
        self.tell(v.StateKept(step, self.random.choice((0, 0, 1))))

    def answer(self, worker, train):
        if train.end < worker.step:
            self.seen.add("ahead")
        steps, worker.answered_at = worker.step - worker.answered_at, worker.step
        worker.last, worker.has_asked = train, False
        worker.keeps |= train.keeper == worker.rank
        reached = self.sent[worker.rank, train.number] = min(worker.step, train.end)
        update = Update(train.id, steps, 0, 2 * steps, 0, True, 0.1, [(0, 0)], 0, {}, [], 0, reached)
        self.send(worker, self.tell, v.UpdateBegan(worker.rank, update))
        self.send(worker, self.tell, v.UpdateArrived(worker.rank, update, True))


def test_every_step_counts_once_at_each_look_and_at_the_end_and_worker_0_misses_none():
    seen = Counter()
    for seed in range(2000):
        try:
            simulation = Simulation(seed).run()
        except Exception as error:
            error.add_note(f"Seed {seed}.")
            raise
        assert not simulation.ending or " missed, from the share" in simulation.ending
        seen.update([*simulation.seen, "missed" if simulation.ending else "whole"])

    cases = ("looked", "ahead", "latecomer", "started over", "traded", "missed", "whole")
    assert all(seen[case] >= 20 for case in cases), seen
