"""The coordinator's decisions. No I/O, clock or tensors: events come in, and commands go out.

A run is a row of intervals. Workers train through one, and each sends an update of its fragments. Once a
quorum (`min_nodes`) of good updates is in, and nobody is worth waiting for, they are merged and another
interval opens. An interval is never abandoned: below the quorum it stays open for whoever comes.

With one fragment, an interval is a round and only one is open, so workers wait for each merge. With several,
a few are open at once, and workers train on while the earlier ones travel. The first worker to finish an
interval then sets the pace: the others are hurried soon after, and passed over after a grace period. Their
work stays in their own weights, and so in their next update. ledger.py has it count once.

    WAITING -> STARTING -> IDLE -> (JOINING ->) TRAINING <-> LAGGING
    A lost worker is WAITING again, or GIVEN_UP. One that is sent a Reset is IDLE again.

Only TRAINING workers are waited for. Nothing here depends on which workers there were before, so their number
can change between any two events.

Data is leased to a worker in ranges, which it uses in order. They count as trained once every fragment has
merged them, and go back to the pool if the worker is lost before then.

Invariants, which the simulator in the tests checks after every event:
- a position of the data is free, leased to one worker, or trained, and never two of these;
- intervals are merged once each, in order, from a quorum of finite updates that were made for them;
- with a constant gradient, every fragment of the final model has moved by the run's number of steps;
- no worker is more than `lookahead` intervals ahead of the merges;
- a run that has not ended is waiting for something that will come.
"""

import math
from collections import deque
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

from scheduler_app.engine.core import vocabulary as v
from scheduler_app.engine.core.ledger import Effort, Ledger
from scheduler_app.engine.core.progress import Progress, joined, length, split
from scheduler_app.engine.core.roster import ABSENT, UNTRAINED, Arrival, OpenInterval, Phase, Work, Worker
from scheduler_app.engine.core.schedule import Length, Schedule
from scheduler_app.engine.core.vocabulary import WorkerFailure
from scheduler_app.errors import RunFailed
from scheduler_app.merging.terms import Blend
from scheduler_app.protocol.messages import Cursor, Hurry, Interval, Range, Reset, Train, Update

BACK_OFF = (0.5, 2.0, 8.0, 30.0)
RETRY_SECONDS, LONGEST_RETRY = 2.0, 300.0  # for a machine that is away
TRIES_OF_A_FAULT = 3  # before an exception in a run that has trained is called the job's
HURRY_AFTER = 0.25  # of an interval
LEAST_GRACE = 0.25  # seconds
RECENT_INTERVALS = 32
CAREFUL_ROUNDS = 3  # by then the data of an update that was not finite has been tried again
DIVERGED = (
    "Training diverged: no update was finite, even with bad batches set aside. The last good model is kept. "
    "Try a lower lr, and check the data for NaN."
)
NO_DATA = (
    "Too few workers got any samples from make_data. Check that its data is there, and its split by rank."
)
RESPLIT = (
    "The number of workers has changed, and make_data splits its own data. What was read of this epoch is "
    "shared out evenly among the new ranks. That is exact if each takes every world_size-th batch of one "
    "order. Otherwise some samples of this epoch are repeated or skipped."
)
RESPLIT_LIVE = (
    "The number of workers has changed, and make_data splits its own data. Each worker gets the new "
    "world_size with its next epoch. Until then some samples are repeated or skipped."
)


@dataclass(frozen=True)
class Policy:
    length: Length
    nodes: int
    min_nodes: int
    max_restarts: int
    node_wait: float
    lr: float = 0.0
    processes: int = 1
    batch_size: int = 1
    accumulate: int = 1
    best: str | None = None
    patience: int | None = None
    resumes: bool = False
    keep_every: int | None = None


class RunState:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.workers = {rank: Worker(rank) for rank in range(policy.nodes)}
        self.progress = Progress()
        self.schedule: Schedule | None = None  # until the model is loaded
        self.ledger = Ledger(0, 1)
        self.open: deque[OpenInterval] = deque()
        self.free: list[Range] = []
        self.dealt = 0  # all positions from here on are free too
        self.started = self.merging = False
        self.evaluation: v.StartEvaluation | None = None
        self.wake_at = math.inf

        self._now = 0.0
        self._commands: list[v.Command] = []
        self._train_ids = count()
        self._start_by = math.inf
        self._steering: v.Steered | None = None  # until the round has ended
        self._model_source: int | None = None
        self._shortage = self._closing_message = ""
        self._round_is_open = self._evaluation_is_due = self._is_reshaping = False
        self._round_ranks: set[int] = set()
        self._failed_evaluations = 0
        self._furthest = 0  # the merged step, also before a script started over
        self._recent_steps: deque[int] = deque()  # of the intervals of the last round
        self._sent_at: dict[int, float] = {}  # when the last worker began to send each recent interval
        self._careful_until = 0.0  # a round's number

    def handle(self, event: v.Event, now: float) -> list[v.Command]:
        """Raises RunFailed when the run cannot go on."""
        self._now, self._commands, self.wake_at = now, [], math.inf
        self._take(event)
        self._advance()
        return self._commands

    def asked(self, rank: int, train_id: int) -> Train | None:
        """What an update answers. None if it is stale or a duplicate."""
        return self.workers[rank].work.asked.get(train_id)

    def cursors_of(self, rank: int) -> list[Cursor]:
        processes = range(rank * self.policy.processes, (rank + 1) * self.policy.processes)
        return [self.progress.cursors.get(process, (0, 0)) for process in processes]

    def _take(self, event: v.Event) -> None:
        match event:
            case v.WorkerReady():
                worker = self.workers[event.rank]
                worker.phase, worker.dataset_size = Phase.IDLE, event.dataset_size
            case v.WorkerLost() if self.workers[event.rank].phase not in (Phase.WAITING, Phase.GIVEN_UP):
                self._lose(self.workers[event.rank], event.failure, after_sleep=event.after_sleep)
            case v.ModelLoaded():
                self._load(event.progress, event.fragments)
            case v.UpdateBegan() if train := self.asked(event.rank, event.update.train_id):
                self._note_update(self.workers[event.rank], train, event.update)
            case v.UpdateArrived() if train := self.asked(event.rank, event.update.train_id):
                self._take_update(self.workers[event.rank], train, event.update, finite=event.finite)
            case v.Merged():
                self.merging = False
            case v.Steered():
                self._steering, self.policy = event, replace(self.policy, length=event.length)
                if self.schedule:
                    self.schedule.length = event.length
            case v.ModelChanged() if self.schedule and not self._is_reshaping:
                self.schedule.pause()
            case v.Reshaped() if self.schedule:
                self._resume(self.schedule, event.fragments)
            case v.MergeDelivered() if self.schedule and event.interval in self._sent_at:
                self._fit_rounds(self.schedule, event.rank, self._now - self._sent_at[event.interval])
            case v.Evaluated() if self.evaluation and self.evaluation.rank == event.rank:
                self._take_result(self.evaluation.progress, event.result)

    def _advance(self) -> None:
        """Does all that has become possible, whatever the event was."""
        self._steer()
        live = []
        for worker in self.workers.values():
            if worker.phase is Phase.WAITING and self._is_time(worker.start_at):
                worker.phase = Phase.STARTING
                self._commands.append(v.StartWorker(worker.rank))
            elif worker.phase not in ABSENT:
                live.append(worker)
        if not (self.started or self._start(live)):
            return
        self._show_shortage(len(live))
        if self.schedule is None:
            if live and self._model_source is None and not self.policy.resumes:
                self._model_source = live[0].rank
                self._commands.append(v.FetchModel(live[0].rank))
        elif not self.merging and self._reshape(self.schedule, live) and self._evaluate(self.schedule, live):
            self._train(self.schedule, live)

    def _is_time(self, deadline: float | None) -> bool:
        """If not, asks to be woken then."""
        if deadline is not None and self._now < deadline:
            self.wake_at = min(self.wake_at, deadline)
        return deadline is not None and self._now >= deadline

    # Starting.

    def _start(self, live: list[Worker]) -> bool:
        """Once every rank is ready or has failed, or `node_wait` after there were enough."""
        if len(live) < self.policy.min_nodes:
            return False
        wait = self.policy.node_wait
        self._start_by = min(self._start_by, self._now + wait)
        late = [
            worker.rank for worker in self.workers.values() if worker.phase in ABSENT and not worker.failure
        ]
        if late and not self._is_time(self._start_by):
            return False
        for rank in late:
            self._commands.append(
                v.Note(f"Worker {rank} is not ready after {wait:g} s more. It may join later.")
            )
        self._commands.append(v.ShowRunning())
        self.started = True
        return True

    def _load(self, progress: Progress, fragments: int) -> None:
        self.progress = progress.for_world(self.policy.nodes * self.policy.processes)
        if self.progress.cursors != progress.cursors and not progress.dealt:
            self._commands.append(v.Note(RESPLIT))
        self.free, self.dealt = list(progress.returned), progress.dealt
        self.schedule = Schedule(self.policy.length, progress, fragments)
        self.ledger = Ledger(progress.steps, fragments, progress.behind)
        self._furthest = max(self._furthest, progress.steps)
        self._evaluation_is_due = progress.evaluated < progress.rounds and self.schedule.evaluation_is_due()
        self._check_patience()

    def _show_shortage(self, live: int) -> None:
        needed = self.policy.min_nodes
        shortage = f"Waiting for workers: {live} of {needed}." if live < needed else ""
        if shortage != self._shortage:
            self._shortage = shortage
            self._commands.append(v.ShowRunning(shortage))

    # Training.

    def _train(self, schedule: Schedule, live: list[Worker]) -> None:
        if len(live) >= self.policy.min_nodes:
            self._deal(schedule, live)
        if not self.open:
            if schedule.is_over and not self.evaluation:
                self._finish(live)
            return
        for opened in self.open:
            if self._is_time(opened.hurry_at):
                opened.hurry_at, hurry = None, Hurry(opened.interval.number)
                self._commands += (
                    v.Send(worker.rank, hurry) for worker in live if worker.rank not in opened.began
                )
        if self._may_merge(self.open[0], live):
            self._merge(self.open.popleft(), live)

    def _finish(self, live: list[Worker]) -> None:
        self._commands.append(v.Finish(self._closing_message))

    def _deal(self, schedule: Schedule, live: list[Worker]) -> None:
        all_start_afresh = not self.open
        self._plan(schedule)
        if not self.open:
            return
        self._admit(live, all_start_afresh=all_start_afresh)
        for opened in islice(self.open, schedule.lookahead):
            for worker in live:
                if worker.phase is not Phase.IDLE and worker.work.dealt_through < opened.interval.number:
                    self._ask(worker, opened.interval, schedule)
        if not self._round_is_open:
            self._round_is_open = True
            self._commands.append(v.OpenRound(self.progress.rounds, len(self._round_ranks)))

    def _plan(self, schedule: Schedule) -> None:
        while len(self.open) < schedule.lookahead and not (schedule.is_over or schedule.is_paused):
            self.open.append(OpenInterval(schedule.next_interval()))

    def _replay(self, schedule: Schedule) -> None:
        planned = [opened.interval for opened in self.open if not opened.is_replay]
        replays = schedule.replaying(list(self.ledger.replays()), before=planned[0])
        self.open = deque(OpenInterval(interval, is_replay=True) for interval in replays)
        self.open += (OpenInterval(schedule.renumbered(interval)) for interval in planned)

    def _admit(self, live: list[Worker], *, all_start_afresh: bool) -> None:
        assert self.schedule
        idle = [worker for worker in live if worker.phase is Phase.IDLE]
        if idle == live and not self.ledger.is_level:  # nobody holds the steps that the older fragments lack
            self._replay(self.schedule)
        # Without overlap a latecomer would make the others wait, so it is taken in only if it is needed.
        empty = sum(not weight for weight in self.open[0].weights.values())
        is_needed = len(live) - len(idle) - empty < self.policy.min_nodes
        if all_start_afresh or is_needed or self.schedule.fragments > 1:
            for worker in idle:
                worker.phase = Phase.TRAINING if all_start_afresh or is_needed else Phase.JOINING

    def _ask(self, worker: Worker, interval: Interval, schedule: Schedule) -> None:
        work = worker.work
        cursors = self.cursors_of(worker.rank) if work.dealt_through < 0 else None
        wanted = self._data_wanted(worker, interval, schedule)
        reused, self.free = split(self.free, wanted)
        ranges = joined([*reused, (self.dealt, self.dealt + wanted - length(reused))])
        self.dealt += wanted - length(reused)
        careful = self.progress.rounds < self._careful_until
        terms: dict[str, Any] = {"careful": careful, "lr": self.policy.lr, "nodes": self.policy.nodes}
        train = Train(**vars(interval), id=next(self._train_ids), ranges=ranges, cursors=cursors, **terms)
        work.asked[train.id], work.dealt_through = train, interval.number
        work.lease += ranges
        if worker.phase is not Phase.JOINING:
            self._round_ranks.add(worker.rank)
        self._commands.append(v.Send(worker.rank, train))

    def _data_wanted(self, worker: Worker, interval: Interval, schedule: Schedule) -> int:
        if worker.dataset_size is None:
            return 0
        policy, steps = self.policy, interval.steps
        per_step = policy.batch_size * policy.accumulate * policy.processes
        # By the clock it gets ample, and what it leaves is the start of its next interval's.
        if interval.seconds and worker.steps_per_second:
            steps = math.ceil(2 * worker.steps_per_second * interval.seconds)
        elif interval.seconds:
            steps = max(steps, worker.dataset_size // (per_step * policy.nodes * schedule.fragments))
        # A hurried worker may catch up on a round's steps. One that is further behind needs no more data.
        # What it holds may be for longer intervals than this, such as those before a run's short last one.
        longest = max(steps, *(opened.interval.steps for opened in self.open))
        most = steps if schedule.fragments == 1 else (longest + 1) * (schedule.lookahead + schedule.fragments)
        return max(0, min(steps * per_step, most * per_step - length(worker.work.lease)))

    def _note_update(self, worker: Worker, train: Train, update: Update) -> None:
        worker.phase = Phase.TRAINING
        if not (answered := self._open_interval(train.number)):
            return
        answered.began.add(worker.rank)
        if self.schedule is None or self.schedule.fragments == 1:
            return
        answered.last_began_at = self._now
        # Whoever has trained through an interval is also past those before it.
        for opened in self.open:
            if opened.interval.number <= train.number and opened.seconds is None and update.complete:
                opened.seconds = update.seconds
            is_quorum = len(opened.began) >= self.policy.min_nodes
            if is_quorum and opened.seconds is not None and opened.quorum_began_at is None:
                opened.quorum_began_at = self._now
                opened.hurry_at = self._now + HURRY_AFTER * opened.seconds * len(opened.interval.fragments)

    def _take_update(self, worker: Worker, train: Train, update: Update, *, finite: bool) -> None:
        work, used = worker.work, update.batches * self.policy.batch_size
        if worker.dataset_size is not None and used > length(work.lease):
            return self._drop(
                worker, WorkerFailure("protocol", "sent an update for more data than it was dealt")
            )
        if update.samples and not finite:
            return self._reject(worker, train)
        ranges, work.lease = split(work.lease, used)
        if not update.samples:
            self.free, ranges = joined([*self.free, *ranges]), []
        self._book(worker, train, update, ranges, Effort(update.steps, update.samples))
        if not finite and (answered := self._open_interval(train.number)):
            answered.weights[worker.rank] = 0
        if update.skipped:  # the data has bad samples, and every epoch will meet them again
            self._careful_until = math.inf
        return None

    def _book(self, worker: Worker, train: Train, update: Update, used: list[Range], effort: Effort) -> None:
        work = worker.work
        work.asked = {id: later for id, later in work.asked.items() if id > train.id}
        work.effort += effort
        if effort.samples:
            arrival = Arrival(train.number, update, work.effort, used)
            work.unreported.append(arrival)
            work.unsettled.append(arrival)
        if answered := self._open_interval(train.number):
            least_merged = min(work.merged.get(fragment, Effort()).samples for fragment in train.fragments)
            answered.efforts[worker.rank] = work.effort
            answered.weights[worker.rank] = work.effort.samples - least_merged
            answered.steps = max(answered.steps, update.steps)
        if update.steps and update.seconds > 1e-6:
            worker.steps_per_second = min(update.steps / update.seconds, 1e6)

    def _reject(self, worker: Worker, train: Train) -> None:
        """The first time, a bad sample may be the cause.

        Only a careful try that fails counts as a failure.
        """
        self._careful_until = max(self._careful_until, self.progress.rounds + CAREFUL_ROUNDS)
        self._take_back(worker)
        worker.phase, worker.diverged = Phase.IDLE, train.careful
        if all(other.diverged for other in self.workers.values() if other.phase is not Phase.GIVEN_UP):
            raise RunFailed("diverged", DIVERGED)
        if train.careful and worker.failures >= self.policy.max_restarts:
            self._drop(worker, WorkerFailure("not_finite", "its updates were not finite, round after round"))
        else:
            worker.failures += train.careful
            self._commands.append(v.Send(worker.rank, Reset()))

    def _open_interval(self, number: int) -> OpenInterval | None:
        """None once it has been merged, or made void."""
        return next((opened for opened in self.open if opened.interval.number == number), None)

    def _may_merge(self, head: OpenInterval, live: list[Worker]) -> bool:
        interval, quorum = head.interval, self.policy.min_nodes
        if sum(map(bool, head.weights.values())) < quorum:
            if len(head.weights) == len(live) >= quorum:
                self._deal_anew([worker for worker in live if not head.weights[worker.rank]], live)
            return False
        is_whole = interval.is_last or len(interval.fragments) > 1
        awaited = (Phase.TRAINING, Phase.LAGGING) if is_whole else (Phase.TRAINING,)
        missing = [
            worker
            for worker in live
            if worker.rank not in head.weights
            and worker.phase in awaited
            and any(train.number == interval.number for train in worker.work.asked.values())
        ]
        if not missing:
            return True
        if is_whole or head.quorum_began_at is None or head.seconds is None:
            return False
        # A worker on a slower link is not passed over twice in a row, or its work would never count.
        if any(
            worker.rank in head.began and interval.fragments[0] in worker.work.missed for worker in missing
        ):
            return False
        if head.pass_over_at is None:
            head.pass_over_at = self._now + max(head.seconds, self._now - head.quorum_began_at, LEAST_GRACE)
        return self._is_time(head.pass_over_at)

    def _deal_anew(self, empty: list[Worker], live: list[Worker]) -> None:
        """One that was far behind may have spent its lease on intervals that were merged without it."""
        assert self.schedule
        if not all(worker.dataset_size and worker.work.missed for worker in empty):
            raise RunFailed("job_error", NO_DATA)
        for worker in empty:
            self._take_back(worker)
            worker.phase = Phase.IDLE
            self._commands.append(v.Send(worker.rank, Reset()))
        self._deal(self.schedule, live)

    def _merge(self, head: OpenInterval, live: list[Worker]) -> None:
        interval = head.interval
        weights = {rank: weight for rank, weight in sorted(head.weights.items()) if weight}
        for worker in live:
            if worker.rank in weights:
                worker.work.missed.difference_update(interval.fragments)
            elif worker.rank not in head.weights and worker.phase is not Phase.IDLE:
                worker.work.missed.update(interval.fragments)
                if worker.phase is Phase.TRAINING and worker.rank not in head.began:
                    worker.phase = Phase.LAGGING
        # The wait for slower workers is no delay of the link's. It grows with the rounds, and would lengthen
        # them further.
        if head.last_began_at is not None:
            self._sent_at[interval.number] = head.last_began_at
        self._sent_at.pop(interval.number - RECENT_INTERVALS, None)
        contributors = [self.workers[rank] for rank in weights]
        blends = self._count_steps(head, contributors)
        # Steps that are only taken again do not show that a fault has passed.
        for worker in contributors if self.ledger.step > self._furthest else ():
            self._forgive(worker)
        self._furthest = max(self._furthest, self.ledger.step)
        workers = len(self._round_ranks)
        updates = self._end_round(interval, live) if interval.ends_round else {}
        self.merging = True
        self._commands.append(v.Merge(interval, weights, blends, updates, max(workers, len(updates))))

    def _forgive(self, worker: Worker) -> None:
        worker.failure, worker.diverged = None, False
        worker.failures = worker.repeats = worker.absences = 0

    def _count_steps(self, head: OpenInterval, contributors: list[Worker]) -> dict[int, Blend]:
        assert self.schedule
        interval, round_steps = head.interval, self.schedule.local_steps
        if not head.is_replay:
            self.ledger.advance(head.steps if interval.seconds else interval.steps)
        if interval.seconds:
            self.schedule.steps += head.steps - interval.steps
            self._recent_steps = deque([*self._recent_steps, head.steps], self.schedule.fragments)
            round_steps = max(1, sum(self._recent_steps))
        blends = {}
        for fragment in interval.fragments:
            efforts = {}
            for worker in contributors:
                sent, merged = head.efforts[worker.rank], worker.work.merged
                efforts[worker.rank] = sent - merged.get(fragment, Effort())
                merged[fragment] = sent
            blends[fragment] = self.ledger.pay(fragment, {} if head.is_replay else efforts, round_steps)
        for worker in contributors:
            self._settle(worker)
        return blends

    def _settle(self, worker: Worker) -> None:
        """Counts the data as trained that is in every fragment now."""
        work, fragments = worker.work, range(len(self.ledger.behind))
        in_all = min(work.merged.get(fragment, Effort()).samples for fragment in fragments)
        settled = [arrival.update for arrival in work.unsettled if arrival.effort.samples <= in_all]
        if not settled:
            return
        work.unsettled = work.unsettled[len(settled) :]
        own_cursors = dict(enumerate(settled[-1].cursors, worker.rank * self.policy.processes))
        changes = {
            "samples": self.progress.samples + sum(update.samples for update in settled),
            "cursors": self.progress.cursors | own_cursors,
        }
        self.progress = self.progress.model_copy(update=changes)

    def _end_round(self, interval: Interval, live: list[Worker]) -> dict[int, list[Update]]:
        updates: dict[int, list[Update]] = {}
        untrained = list(self.free)
        for worker in live:
            work = worker.work
            if done := [arrival.update for arrival in work.unreported if arrival.interval <= interval.number]:
                updates[worker.rank], work.unreported = done, work.unreported[len(done) :]
            untrained += work.untrained
        changes = {
            "rounds": interval.round + 1,
            "steps": self.ledger.step,
            "behind": tuple(self.ledger.behind),
            "dealt": self.dealt,
            "returned": tuple(joined(untrained)),
        }
        self.progress = self.progress.model_copy(update=changes)
        self._round_is_open = False
        self._round_ranks = {worker.rank for worker in live if self.open and worker.phase is Phase.TRAINING}
        self._evaluation_is_due |= interval.evaluates
        return updates

    def _fit_rounds(self, schedule: Schedule, rank: int, delay: float) -> None:
        training = (worker for worker in self.workers.values() if worker.phase is Phase.TRAINING)
        speeds = {worker.rank: worker.steps_per_second for worker in training if worker.steps_per_second}
        if text := schedule.fit(rank, delay, speeds):
            self._commands.append(v.Note(text, warning=False))

    def _steer(self) -> None:
        """Between two rounds, or while none can go on."""
        steering, before = self._steering, self.policy.nodes
        is_stuck = bool(self._shortage) or not self.started
        if not steering or self.merging or self._is_reshaping or (self._round_is_open and not is_stuck):
            return
        if self.evaluation and self.evaluation.rank >= steering.nodes:
            return
        self._steering, self.policy = None, replace(self.policy, nodes=steering.nodes, lr=steering.lr)
        if (
            any(
                worker.phase not in ABSENT and worker.dataset_size is None for worker in self.workers.values()
            )
            and steering.nodes != before
        ):
            self._commands.append(v.Note(RESPLIT_LIVE))
        self.progress = self.progress.for_world(steering.nodes * self.policy.processes)
        self.workers |= {rank: Worker(rank) for rank in range(before, steering.nodes)}
        if leaving := set(range(steering.nodes, before)):
            for rank in leaving:
                self._take_back(self.workers.pop(rank))
            self._round_ranks -= leaving
            self._model_source = None if self._model_source in leaving else self._model_source
            self._commands.append(v.RetireWorkers(leaving))
            self._check_viable()

    # Following a model that changes.

    def _reshape(self, schedule: Schedule, live: list[Worker]) -> bool:
        """Has the model described anew once all is merged. False while everything has to wait for that."""
        if self.open or not schedule.is_paused:
            return True
        if not (self.evaluation or self._is_reshaping):
            self._is_reshaping = True
            self._commands.append(
                v.Reshape([worker.rank for worker in live if worker.phase not in UNTRAINED])
            )
        return False

    def _resume(self, schedule: Schedule, fragments: int) -> None:
        self._is_reshaping = False
        schedule.resume(fragments)
        self.ledger = Ledger(self.ledger.step, fragments)
        for worker in self.workers.values():
            self._take_back(worker)
            if worker.phase in (Phase.JOINING, Phase.TRAINING, Phase.LAGGING):
                worker.phase = Phase.IDLE

    # Evaluating.

    def _evaluate(self, schedule: Schedule, live: list[Worker]) -> bool:
        """Starts an evaluation that is due. False while training has to wait for one."""
        exact = not self.open  # nobody is training
        if self._evaluation_is_due and not self.evaluation and not self._round_is_open:
            able = [worker for worker in live if exact or worker.phase is Phase.TRAINING]
            if able:
                worker = min(
                    able, key=lambda candidate: (candidate.phase is Phase.JOINING, candidate.failures)
                )
                worker.phase = worker.phase if exact else Phase.LAGGING
                self.evaluation, self._evaluation_is_due = (
                    v.StartEvaluation(worker.rank, self.progress, exact),
                    False,
                )
                self._commands.append(self.evaluation)
        return not (exact and (self.evaluation or self._evaluation_is_due))

    def _take_result(self, of: Progress, result: dict[str, float]) -> None:
        before, policy = self.progress, self.policy
        self.progress = before.with_result(result, of.rounds, policy.length.total, policy.best)
        self.evaluation, self._failed_evaluations = None, 0
        self._commands.append(v.KeepEvaluation(of, result, is_best=self.progress.best != before.best))
        self._check_patience()

    def _check_patience(self) -> None:
        assert self.schedule
        patience, waited = self.policy.patience, self.progress.waited(self.policy.length.total)
        if patience and waited >= patience and not self.schedule.is_over:
            self._closing_message = f"Finished early: {patience} evaluations without gain (patience)."
            self.schedule.end_early()

    # Failing.

    def _drop(self, worker: Worker, failure: WorkerFailure) -> None:
        self._commands.append(v.DropWorker(worker.rank, failure))
        self._lose(worker, failure)

    def _take_back(self, worker: Worker) -> None:
        work, worker.work = worker.work, Work()
        self.free = joined([*self.free, *work.untrained])
        for opened in self.open:
            opened.began.discard(worker.rank)
            opened.weights.pop(worker.rank, None)
            opened.efforts.pop(worker.rank, None)

    def _lose(self, worker: Worker, failure: WorkerFailure, *, after_sleep: bool = False) -> None:
        self._take_back(worker)
        is_repeat = worker.failure and worker.failure.signature == failure.signature
        worker.phase, worker.failure = Phase.WAITING, failure
        worker.repeats = worker.repeats + 1 if is_repeat else 1
        if self._model_source == worker.rank:
            self._model_source = None
        if self.evaluation and self.evaluation.rank == worker.rank:
            self.evaluation, self._evaluation_is_due = None, True
            # With overlap a merged update forgives the worker in between, so this is counted for the run.
            self._failed_evaluations += bool(failure.signature and self.open)
            if self._failed_evaluations >= TRIES_OF_A_FAULT:
                raise RunFailed("job_error", str(failure))

        # Restarts are not used up by our own sleep, nor on a machine that is away and may come back.
        is_away = failure.reason == "unreachable" and (self.started or self.policy.resumes)
        if is_away or (after_sleep and failure.reason in v.LINK_FAILURES):
            worker.absences += 1
            is_needed = (
                sum(other.phase not in ABSENT for other in self.workers.values()) < self.policy.min_nodes
            )
            # One that the run waits for is tried every few seconds at first, and then every minute.
            delay = (
                max(RETRY_SECONDS, min(worker.absences / 10, 60))
                if is_needed
                else RETRY_SECONDS ** min(worker.absences, 9)
            )
            worker.start_at = self._now + min(delay, LONGEST_RETRY)
        elif worker.failures < self.policy.max_restarts:
            worker.start_at = self._now + BACK_OFF[min(worker.failures, len(BACK_OFF) - 1)]
            worker.failures += 1
        else:
            worker.phase = Phase.GIVEN_UP
            failures = worker.failures + 1
            text = f"Worker {worker.rank} is given up after {failures} failures in a row (max-restarts)."
            self._commands.append(v.Note(text))
        self._check_viable()

    def _check_viable(self) -> None:
        remaining = [worker for worker in self.workers.values() if worker.phase is not Phase.GIVEN_UP]
        tries = TRIES_OF_A_FAULT if self.progress.rounds or self.policy.resumes else 1
        faults = [worker.failure for worker in remaining if worker.failure and worker.repeats >= tries]
        signatures = {fault.signature for fault in faults}
        if len(faults) == len(remaining) and len(signatures) == 1 and "" not in signatures:
            raise _as_run_failure(faults[0])
        if len(remaining) >= self.policy.min_nodes:
            return
        failures = {rank: worker.failure for rank, worker in self.workers.items() if worker.failure}
        final = [failure for rank, failure in failures.items() if self.workers[rank].phase is Phase.GIVEN_UP]
        if final and all(failure.signature for failure in final):
            raise _as_run_failure(final[0])
        if final and all(failure.reason == "not_finite" for failure in final):
            raise RunFailed("diverged", DIVERGED)
        causes = "".join(
            f"\n  worker {rank}: {failure.headline}" for rank, failure in list(failures.items())[:8]
        )
        raise RunFailed(
            "nodes_lost",
            f"Workers with restarts left: {len(remaining)}, below min-nodes ({self.policy.min_nodes}). "
            f"Mend the cause, then resume the run.{causes}",
        )


def _as_run_failure(fault: WorkerFailure) -> RunFailed:
    return RunFailed("system_error" if fault.reason == "too_large" else "job_error", str(fault))
