"""Seeded schedules for the state of a script's run, whose workers keep in step and end it themselves."""

import heapq
import random
from collections import Counter
from itertools import count

from scheduler_app.engine import vocabulary as v
from scheduler_app.engine.progress import Progress
from scheduler_app.engine.schedule import Length
from scheduler_app.engine.script_state import ScriptState
from scheduler_app.engine.state import Policy
from scheduler_app.protocol.messages import Update


class Worker:
    """As worker/sync.py and leader.py behave under a loop of `total` steps."""

    def __init__(self, rank, total):
        self.rank, self.total, self.step = rank, total, None
        self.coming, self.is_busy, self.is_finishing = [], False, False


class Simulation:
    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        nodes, self.fragments, total = draw.randint(1, 3), draw.choice((1, 2, 4)), draw.randint(0, 14)
        self.totals = [total + draw.choice((0, 0, 0, 0, 3)) for _ in range(nodes)]
        self.state = ScriptState(Policy(Length(1, 4, is_open=True), nodes, draw.randint(1, nodes), 9, 5.0))
        self.agenda, self.order, self.now, self.workers = [], count(), 0.0, {}
        self.kills, self.merged_steps, self.is_whole, self.ending = draw.randint(0, 3), 0, True, None
        self.ended = set()

    def run(self):
        self.tell(v.TimePassed())
        for _ in range(2000):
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
            if self.ending is None and self.kills and self.workers and self.random.random() < 0.05:
                self.kills -= 1
                rank = self.workers.pop(self.random.choice(list(self.workers))).rank
                self.tell(v.WorkerLost(rank, v.WorkerFailure("died", "killed")))
        raise AssertionError("the run never ends")

    def after(self, worker, action, *arguments, seconds=(0.1, 0.1, 0.7, 3)):
        at = self.now + self.random.choice(seconds)
        heapq.heappush(self.agenda, (at, next(self.order), worker, action, arguments))

    def tell(self, event):
        for command in self.state.handle(event, self.now):
            self.perform(command)

    def perform(self, command):
        match command:
            case v.StartWorker(rank):
                worker = self.workers[rank] = Worker(rank, self.totals[rank])
                self.after(worker, self.tell, v.WorkerReady(rank, None))
            case v.FetchModel(rank):
                self.after(self.workers[rank], self.tell, v.ModelLoaded(Progress(), self.fragments))
            case v.Send(rank, train):
                worker = self.workers[rank]
                if train.cursors is not None:
                    assert train.step == self.merged_steps == train.cursors[0][1], (
                        "it starts in the wrong place"
                    )
                    worker.step = train.step
                worker.coming.append(train)
                self.go_on(worker)
            case v.Merge(interval):
                self.merged_steps += interval.steps
                self.is_whole = len(interval.fragments) == self.fragments
                self.after(None, self.tell, v.Merged(), seconds=[0.01])
            case v.SendFinal(rank, step):
                assert self.is_whole and step == self.merged_steps, "the final weights lack some steps"
                self.after(self.workers[rank], self.end, rank)
            case v.Finish(message):
                assert 0 in self.ended and min(self.totals) <= self.merged_steps <= max(self.totals)
                self.ending = message

    def end(self, rank):
        self.ended.add(rank)
        self.tell(v.ScriptEnded(rank))

    def go_on(self, worker):
        if worker.is_busy:
            return
        if worker.step >= worker.total and not worker.is_finishing:
            worker.is_busy = True
            self.after(worker, self.finish, worker)
            return
        worker.coming = [each for each in worker.coming if each.is_last or not worker.is_finishing]
        if worker.coming:
            worker.is_busy = True
            self.after(worker, self.answer, worker, worker.coming.pop(0))

    def finish(self, worker):
        worker.is_busy, worker.is_finishing = False, True
        self.tell(v.WorkerFinishing(worker.rank, worker.step))
        self.go_on(worker)

    def answer(self, worker, train):
        steps = max(0, min(train.steps, worker.total - worker.step))
        worker.step += steps
        update = Update(train.id, steps, 0, 0, 0, True, 0.1, [(0, worker.step)], 0, {}, [], 0)
        self.tell(v.UpdateBegan(worker.rank, update))
        self.tell(v.UpdateArrived(worker.rank, update, True))
        worker.is_busy = False
        self.go_on(worker)


def test_every_schedule_ends_with_all_steps_merged_and_the_first_workers_script_run_to_its_end():
    endings = Counter()
    for seed in range(2000):
        try:
            endings[Simulation(seed).run().ending] += 1
        except Exception as error:
            error.add_note(f"Seed {seed}.")
            raise

    assert endings == {"": 2000}
