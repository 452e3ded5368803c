"""Who trains on which rows, and what becomes of a lost worker's.

A job's rows are *leased*. They are positions in an endless stream of shuffled epochs, and a worker gets
ranges of them, which it uses in order. They count as trained once every fragment has merged them, and go back
to the pool if the worker is lost before then. So a position is always free, leased to one worker, or trained.

A script's rows are *shares*, which each worker cuts for itself. An update may hold more steps or fewer than
it has figures for, as at a meeting, so rows are counted by the steps that were merged. Nobody can take over a
lost worker's, so they are counted as missed.
"""

import math
from abc import ABC, abstractmethod

from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.core.ledger import NO_EFFORT, Effort
from scheduler_app.engine.core.progress import Progress, joined, length, split
from scheduler_app.engine.core.roster import Worker
from scheduler_app.engine.core.situation import Situation
from scheduler_app.protocol.messages import Interval, Range, Update


class DataPlan(ABC):
    def __init__(self, run: Situation) -> None:
        self.run = run

    @abstractmethod
    def load(self, progress: Progress) -> None:
        """Goes on from a checkpoint."""

    @abstractmethod
    def deal(self, worker: Worker, interval: Interval) -> list[Range]:
        """More rows for the worker, which is about to be asked for that interval."""

    @abstractmethod
    def use(self, worker: Worker, update: Update) -> list[Range]:
        """The rows that an update has trained on. Raises WorkerFailure if it cannot have."""

    @abstractmethod
    def take_back(self, worker: Worker) -> None:
        """The worker's training is void, but for what has been merged."""

    @abstractmethod
    def end_round(self) -> None:
        """Notes in the run's progress what a checkpoint needs."""

    @abstractmethod
    def count_trained(self, worker: Worker, settled: list[Update]) -> int:
        """How many more of its rows are in every fragment now."""

    def settle(self, worker: Worker) -> None:
        """After a merge, counts the rows as trained that are in every fragment now."""
        run, work = self.run, worker.work
        in_all = min(effort.samples for effort in self.merged_efforts(worker))
        settled = [arrival.update for arrival in work.unsettled if arrival.effort.samples <= in_all]
        del work.unsettled[: len(settled)]
        rows = self.count_trained(worker, settled)
        if rows or settled:
            first_process = worker.rank * run.policy.processes
            cursors = dict(enumerate(settled[-1].cursors, first_process)) if settled else {}
            run.change_progress(samples=run.progress.samples + rows, cursors=run.progress.cursors | cursors)

    def merged_efforts(self, worker: Worker) -> list[Effort]:
        """How much of its training each fragment has."""
        return [
            worker.work.merged.get(fragment, NO_EFFORT) for fragment in range(len(self.run.ledger.behind))
        ]


class Leases(DataPlan):
    def __init__(self, run: Situation) -> None:
        super().__init__(run)
        self.free: list[Range] = []
        self.dealt = 0  # all positions from here on are free too

    def load(self, progress: Progress) -> None:
        self.free = list(progress.returned)
        self.dealt = progress.dealt

    def deal(self, worker: Worker, interval: Interval) -> list[Range]:
        wanted = self._rows_wanted(worker, interval)
        reused, self.free = split(self.free, wanted)
        first_fresh = self.dealt
        self.dealt += wanted - length(reused)
        ranges = joined([*reused, (first_fresh, self.dealt)])
        worker.work.lease += ranges
        return ranges

    def use(self, worker: Worker, update: Update) -> list[Range]:
        work = worker.work
        count = update.batches * self.run.policy.batch_size
        if worker.dataset_size is not None and count > length(work.lease):
            raise WorkerFailure("protocol", "sent an update for more data than it was dealt")
        used, work.lease = split(work.lease, count)
        if update.samples:
            return used
        self.free = joined([*self.free, *used])
        return []

    def take_back(self, worker: Worker) -> None:
        self.free = joined([*self.free, *worker.work.untrained])

    def end_round(self) -> None:
        untrained = list(self.free)
        for worker in self.run.live:
            untrained += worker.work.untrained
        self.run.change_progress(dealt=self.dealt, returned=tuple(joined(untrained)))

    def count_trained(self, worker: Worker, settled: list[Update]) -> int:
        return sum(update.samples for update in settled)

    def _rows_wanted(self, worker: Worker, interval: Interval) -> int:
        if worker.dataset_size is None:  # the job splits its own data
            return 0
        policy, schedule = self.run.policy, self.run.schedule
        rows_per_step = policy.batch_size * policy.accumulate * policy.processes
        steps = interval.steps
        # By the clock it gets ample, and what it leaves is the start of its next interval's.
        if interval.seconds and worker.steps_per_second:
            steps = math.ceil(2 * worker.steps_per_second * interval.seconds)
        elif interval.seconds:
            steps = max(steps, worker.dataset_size // (rows_per_step * policy.nodes * schedule.fragments))
        most_steps = steps
        if schedule.fragments > 1:
            # A hurried worker may catch up on a round's steps. One that is further behind needs no more data.
            # What it holds may be for longer intervals than this, such as those before a run's short last
            # one.
            longest = max(steps, *(opened.interval.steps for opened in self.run.open))
            most_steps = (longest + 1) * (schedule.lookahead + schedule.fragments)
        room = most_steps * rows_per_step - length(worker.work.lease)
        return max(0, min(steps * rows_per_step, room))


class Shares(DataPlan):
    def load(self, progress: Progress) -> None:
        """The script's state has its place in the data."""

    def deal(self, worker: Worker, interval: Interval) -> list[Range]:
        return []

    def use(self, worker: Worker, update: Update) -> list[Range]:
        worker.work.tallied += Effort(update.steps, update.samples)
        return []

    def count_trained(self, worker: Worker, settled: list[Update]) -> int:
        work = worker.work
        steps = min(effort.steps for effort in self.merged_efforts(worker))
        counted_before = work.rows_counted
        work.rows_counted = max(counted_before, _rows_in(steps, work.tallied))
        return work.rows_counted - counted_before

    def take_back(self, worker: Worker) -> None:
        """Steps that some fragments have merged, and others never will, count as missed."""
        merged = [effort.steps for effort in self.merged_efforts(worker)]
        steps = max(merged) - min(merged)
        self._add_missed(steps, _rows_in(steps, worker.work.tallied))

    def end_round(self) -> None:
        """The progress is always up to date."""

    def miss(self, steps: int) -> None:
        """Counts steps of workers that are away. Their batches would have been as large as the others'."""
        tallied = sum((worker.work.tallied for worker in self.run.live), NO_EFFORT)
        self._add_missed(steps, _rows_in(steps, tallied))

    def describe_missed(self) -> str:
        progress = self.run.progress
        if progress.missed_samples:
            count, one, many = progress.missed_samples, "row was", "rows were"
        else:
            count, one, many = progress.missed_steps, "batch was", "batches were"
        if not count:
            return ""
        missed = f"{count:,} {one if count == 1 else many} missed"
        return f"{missed}, from the share of workers that were lost or late."

    def _add_missed(self, steps: int, samples: int) -> None:
        if steps or samples:
            progress = self.run.progress
            self.run.change_progress(
                missed_steps=progress.missed_steps + steps, missed_samples=progress.missed_samples + samples
            )


def _rows_in(steps: int, tallied: Effort) -> int:
    return round(steps * tallied.samples / tallied.steps) if tallied.steps else 0
