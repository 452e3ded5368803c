"""Drives the real RunState through one seeded schedule of faults, with no processes, tensors or clock.

    python -m tests.engine.simulator SEED     prints that schedule's events and commands

The workers here follow the protocol as worker/sync/leader.py does. They also die, stall, repeat old updates
and send ones that are not finite, and the coordinator crashes and resumes from an old checkpoint. The user
changes the number of workers, and the model changes its shape. The simulation keeps its own account of what
was merged, and compares the state with it after every event. Each step adds 1 to every weight, so each
fragment must end at the run's number of steps.
"""

import copy
import heapq
import math
import random
import sys
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import count

from scheduler_app.engine.core import vocabulary as v
from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.core.roster import ABSENT
from scheduler_app.engine.core.schedule import Length
from scheduler_app.engine.core.state import Policy, RunState
from scheduler_app.errors import RunFailed
from scheduler_app.protocol.messages import Hurry, Reset, Train, Update

MAX_EVENTS = 3000
STALL_TIMEOUT = 20.0


def bits(ranges):
    """Positions as the bits of one number. Fails if any is there twice."""
    found = 0
    for start, stop in ranges:
        these = (1 << stop) - (1 << start)
        assert not found & these, f"a position is twice in {ranges}"
        found |= these
    return found


@dataclass
class Model:
    """One number for each fragment, and the positions of the data that are in it, as bits."""

    weights: list
    data: list


@dataclass(eq=False)
class FakeWorker:
    rank: int
    step_seconds: float
    coming: list = field(default_factory=list)
    positions: list = field(default_factory=list)  # dealt and not used
    current: Train | None = None
    link_free_at: float = 0.0
    sent: list = field(default_factory=list)
    steps: list = field(default_factory=list)  # the data of each, since it started from the base
    merged: dict = field(default_factory=dict)  # how many of those are in each fragment of the base


class Simulation:
    def __init__(self, seed, state_class=RunState, show=None):
        self.random, self.state_class, self.show = (draw := random.Random(seed)), state_class, show
        nodes, self.fragments = draw.randint(1, 3), draw.choice((1, 1, 2, 3))
        length = Length(rounds=draw.randint(1, 3), local_steps=3, steps=draw.choice((None, None, 5)))
        length = replace(length, fits_link=bool(length.steps) and self.fragments > 1)
        self.policy = Policy(
            length,
            nodes,
            draw.randint(1, nodes),
            draw.randint(0, 3),
            5.0,
            best="a:max",
            patience=draw.choice((None, 1)),
        )
        self.faults_left = draw.randint(0, 4)
        self.now, self.order, self.events = 0.0, count(), 0
        self.checkpoint = None
        self.ending = None
        self.seen = set()

    def run(self):
        self.begin_attempt()
        while self.ending is None:
            wake_at = self.state.wake_at
            assert self.agenda or wake_at < math.inf, "the run waits for something that will never come"
            assert self.events < MAX_EVENTS, "the run never ends"
            if not self.agenda or wake_at < self.agenda[0][0]:
                self.now = max(self.now, wake_at)
                self.tell(v.TimePassed())
                continue
            self.now, _, worker, action, arguments = heapq.heappop(self.agenda)
            if worker is None or self.workers.get(worker.rank) is worker:
                action(*arguments)
            if self.ending is None and self.faults_left and self.random.random() < 0.06:
                self.faults_left -= 1
                faults = (self.kill, self.stall) * 2 + (
                    self.repeat,
                    self.crash,
                    self.steer,
                    self.change_model,
                )
                self.random.choice(faults)()
        return self

    def begin_attempt(self):
        self.policy = replace(self.policy, resumes=self.checkpoint is not None)
        self.state, self.agenda, self.workers = self.state_class(self.policy), [], {}
        untrained = Model([0] * self.fragments, [0] * self.fragments)
        self.progress, self.model = copy.deepcopy(self.checkpoint) or (Progress(), untrained)
        self.fragments = len(self.model.weights)
        self.merged = self.delivered = 0  # the number after the last interval's
        self.is_merging = False
        self.arrived, self.steps_in = {}, {}
        self.tell(v.TimePassed())
        if self.checkpoint:
            self.after(0.1, None, self.tell, v.ModelLoaded(self.progress, self.fragments))

    def after(self, seconds, worker, action, *arguments):
        """It does not happen if that worker is gone by then."""
        heapq.heappush(self.agenda, (self.now + seconds, next(self.order), worker, action, arguments))

    def tell(self, event):
        self.events += 1
        try:
            commands = self.state.handle(event, self.now)
        except RunFailed as failure:
            # Only faults can fail a run here, and only by using up restarts or by being not finite.
            met_a_fault = self.seen & {"kill", "stall", "not finite"}
            assert met_a_fault and failure.reason in ("nodes_lost", "diverged"), (
                f"no fault explains: {failure}"
            )
            self.ending = failure.reason
            return
        if self.show:
            self.show(f"{self.now:7.2f} {event}", *(f"\n          -> {each}" for each in commands))
        for command in commands:
            self.perform(command)
        self.check()

    # The driver.

    def perform(self, command):
        match command:
            case v.Send(rank, message):
                self.receive(self.workers[rank], message)
            case v.Merge():
                self.merge(command)
            case v.StartWorker(rank):
                assert rank not in self.workers, "a rank has two workers"
                worker = self.workers[rank] = FakeWorker(rank, self.random.choice((0.1, 0.1, 0.11, 0.5)))
                self.after(self.random.choice((1, 1, 1.5, 9)), worker, self.tell, v.WorkerReady(rank, 1000))
            case v.DropWorker(rank):
                self.forget(rank)
            case v.RetireWorkers(ranks):
                for rank in ranks & self.workers.keys():
                    self.forget(rank)
            case v.Reshape():
                assert not (self.is_merging or self.state.open), "the model is reshaped under a merge"
                self.after(0.2, None, self.end_reshaping)
            case v.FetchModel(rank):
                self.after(0.1, self.workers[rank], self.tell, v.ModelLoaded(Progress(), self.fragments))
            case v.StartEvaluation(rank, progress, exact):
                assert progress.rounds == self.progress.rounds and not self.is_merging
                assert not (exact and self.state.open), "the exact weights may change during an evaluation"
                self.after(0.4, self.workers[rank], self.tell, v.Evaluated(rank, {"a": self.random.random()}))
            case v.KeepEvaluation():
                self.progress = self.state.progress
            case v.Finish(message):
                length, progress = self.policy.length, self.state.progress
                assert message or (progress.steps if length.steps else progress.rounds) == length.total
                assert progress.evaluated == progress.rounds, "the last model was not evaluated"
                # Steps that only a lost or reset worker held can be gone, but none may count twice.
                if any(abs(weight - progress.steps) > 1e-9 for weight in self.model.weights):
                    assert self.seen & {"kill", "stall", "not finite", "steer"}, "a step was dropped"
                    assert max(self.model.weights) < progress.steps + 1e-9, "a step counts twice"
                    self.seen.add("steps lost with their worker")
                self.ending = "finished"

    def merge(self, command):
        interval = command.interval
        assert interval.number >= self.merged and not self.is_merging, "a merge is out of order"
        assert len(command.weights) >= self.policy.min_nodes, "a merge lacks its quorum"
        for rank in command.weights:
            assert self.arrived.get((rank, interval.number)), "no finite update was made for this merge"
        if len(command.weights) < sum(bool(each.sent) for each in self.workers.values()):
            self.seen.add("passed over")
        for fragment, blend in command.blends.items():
            for rank in command.weights:
                worker, sent = self.workers[rank], self.steps_in[rank, interval.number]
                steps = worker.steps[worker.merged.get(fragment, 0) : sent]
                worker.merged[fragment] = sent
                self.model.weights[fragment] += blend.factors.get(rank, 0) * len(steps)
                self.model.data[fragment] |= sum(steps)
        self.merged, self.is_merging = interval.number + 1, True
        if interval.ends_round:
            assert interval.round == self.progress.rounds
            progress = self.progress = self.state.progress
            trained = (1 << progress.dealt) - 1 & ~bits(progress.returned)
            assert progress.samples == trained.bit_count(), "samples are lost or trained twice"
            assert not trained & ~self.trained, "a checkpoint would lose data"
            for weight, behind in zip(self.model.weights, progress.behind, strict=True):
                assert weight < progress.steps - behind + 1e-9, "a step counts twice"
        self.after(0.01, None, self.end_merge, command)

    def end_merge(self, command):
        self.is_merging, self.delivered = False, self.merged
        if command.interval.ends_round and self.random.random() < 0.7:
            self.checkpoint = copy.deepcopy((self.state.progress, self.model))
        for worker in self.workers.values():
            if worker.rank in command.weights and self.fragments > 1:
                self.after(0.05, worker, self.tell, v.MergeDelivered(worker.rank, command.interval.number))
        self.tell(v.Merged())

    def end_reshaping(self):
        self.seen.add("reshaped")
        for worker in self.workers.values():
            self.receive(worker, Reset())
        self.fragments = self.random.choice((2, 3)) if self.fragments > 1 else 1
        self.model = Model([min(self.model.weights)] * self.fragments, [self.trained] * self.fragments)
        self.tell(v.Reshaped(self.fragments))

    def check(self):
        state, held = self.state, list(self.state.free)
        for worker in state.workers.values():
            held += worker.work.untrained
            assert worker.phase in ABSENT or worker.rank in self.workers, "a lost worker is counted on"
        trained = (1 << state.dealt) - 1 & ~bits(held)
        assert not trained & ~self.trained, "data is lost"
        assert trained.bit_count() == state.progress.samples, "trained data is dealt again"

    @property
    def trained(self):
        """The data that is in every fragment."""
        return reduce(int.__and__, self.model.data)

    # The workers.

    def receive(self, worker, message):
        if isinstance(message, Train):
            if message.step < self.state.ledger.step:
                self.seen.add("replayed")
            ahead = sum(opened.interval.number < message.number for opened in self.state.open)
            assert ahead < self.state.schedule.lookahead, "staleness is not bounded"
            worker.coming.append(message)
            worker.positions += (each for start, stop in message.ranges for each in range(start, stop))
            self.begin_interval(worker)
        elif isinstance(message, Reset):
            self.forget_updates(worker.rank)
            worker.coming, worker.positions, worker.current = [], [], None
            worker.steps, worker.merged = [], {}
        elif isinstance(message, Hurry) and worker.current and worker.current.number <= message.interval:
            self.seen.add("hurried")
            self.after(worker.step_seconds, worker, self.end_interval, worker, worker.current, 1)

    def begin_interval(self, worker):
        worker.coming = [each for each in worker.coming if each.number >= self.delivered]
        if worker.coming and not worker.current:
            train = worker.current = worker.coming.pop(0)
            self.after(
                train.steps * worker.step_seconds, worker, self.end_interval, worker, train, train.steps
            )

    def end_interval(self, worker, train, steps):
        if worker.current is not train:
            return
        complete = steps == train.steps and train.number >= self.delivered
        later = [each for each in worker.coming if each.number >= self.delivered]
        if train.number < self.delivered and later and not later[0].is_last:
            train, worker.coming = later[0], later[1:]
        used, worker.positions, worker.current = worker.positions[:steps], worker.positions[steps:], None
        worker.steps += (1 << position for position in used)
        self.steps_in[worker.rank, train.number] = len(worker.steps)
        seconds = steps * worker.step_seconds
        update = Update(
            train.id, len(used), len(used), len(used), 0, complete, seconds, [(0, 0)], 0, {}, [], 0
        )
        finite = not (self.faults_left and self.random.random() < 0.04)
        self.faults_left -= not finite
        worker.sent.append(update)
        wait = max(0.0, worker.link_free_at - self.now) + 0.01
        worker.link_free_at = self.now + wait + self.random.choice((0.02, 0.05, 0.6))
        self.after(wait, worker, self.tell, v.UpdateBegan(worker.rank, update))
        self.after(worker.link_free_at - self.now, worker, self.arrive, worker, train, update, finite)
        self.begin_interval(worker)

    def arrive(self, worker, train, update, finite):
        if self.state.asked(worker.rank, train.id):
            self.arrived[worker.rank, train.number] = finite
        self.seen.add("finite" if finite else "not finite")
        self.tell(v.UpdateArrived(worker.rank, update, finite))

    # The faults.

    def forget_updates(self, rank):
        self.arrived = {key: finite for key, finite in self.arrived.items() if key[0] != rank}

    def forget(self, rank):
        del self.workers[rank]
        self.forget_updates(rank)

    def lose(self, worker, reason):
        self.forget(worker.rank)
        self.tell(v.WorkerLost(worker.rank, v.WorkerFailure(reason, reason)))

    def kill(self):
        if self.workers:
            self.seen.add("kill")
            self.lose(
                self.random.choice(list(self.workers.values())), self.random.choice(("died", "unreachable"))
            )

    def stall(self):
        if not self.workers:
            return
        self.seen.add("stall")
        worker, seconds = self.random.choice(list(self.workers.values())), self.random.choice((1, 3, 100))
        self.agenda = [
            (at + seconds * (who is worker), order, who, *rest) for at, order, who, *rest in self.agenda
        ]
        heapq.heapify(self.agenda)
        worker.link_free_at = max(worker.link_free_at, self.now) + seconds
        if seconds > STALL_TIMEOUT:
            self.after(STALL_TIMEOUT, worker, self.lose, worker, "stalled")

    def repeat(self):
        """An update that has been answered, or made void, comes once more."""
        for worker in self.workers.values():
            if old := [each for each in worker.sent if not self.is_on_its_way(each)]:
                self.seen.add("repeat")
                update = self.random.choice(old)
                self.tell(v.UpdateBegan(worker.rank, update))
                return self.ending or self.tell(v.UpdateArrived(worker.rank, update, True))
        return None

    def is_on_its_way(self, update):
        return any(each is update for *_, arguments in self.agenda for each in arguments)

    def steer(self):
        self.seen.add("steer")
        self.policy = replace(self.policy, nodes=self.random.randint(self.policy.min_nodes, 3))
        self.tell(v.Steered(self.policy.length, self.policy.nodes, 0.1))

    def change_model(self):
        if self.state.open:
            self.tell(v.ModelChanged())

    def crash(self):
        self.seen.add("crash")
        nodes = self.random.randint(self.policy.min_nodes, 3)
        self.policy = replace(self.policy, nodes=nodes)
        self.begin_attempt()


if __name__ == "__main__":
    print(Simulation(int(sys.argv[1]), show=print).run().ending)
