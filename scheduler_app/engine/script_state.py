"""The decisions for a script, whose own loop says how long the run is and cannot be told to skip a step.

So its workers keep in step: none is hurried or passed over, every update weighs the same, and the place in
the data follows from the step. Intervals open until no worker trains any more. With overlap, one more then
merges every fragment. Each worker gets the final weights, and the run is over when their scripts have ended.

    STARTING -> IDLE -> TRAINING -> FINISHING -> ENDING -> ENDED

A script that never joins stays STARTING until it ends, and the run with it.
"""

from dataclasses import replace

from scheduler_app.engine import vocabulary as v
from scheduler_app.engine.progress import Progress
from scheduler_app.engine.schedule import Schedule
from scheduler_app.engine.state import ABSENT, OpenInterval, Phase, Policy, RunState, Worker
from scheduler_app.errors import RunFailed
from scheduler_app.protocol.contract import HOW_TO_JOIN
from scheduler_app.protocol.messages import Cursor, Interval, Train, Update

LONG_LIFE = 600.0  # seconds after which a script that never joins is forgiven its earlier failures
WITHOUT_RANK_0 = (
    "Finished without worker 0, so whatever only rank 0 saves is missing. `export` has the model."
)


class ScriptState(RunState):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._steps = 0  # in the merged intervals
        self._cursor: Cursor = (0, 0)  # after them
        self._longest: dict[int, Update] = {}  # of each open interval
        self._has_unmerged_steps = False
        self._alone_since: float | None = None  # the only worker runs its script, and has not joined
        self._awaited: set[int] = {0}  # whose scripts must end before the run does
        self._lengths: set[int] = set()

    def cursors_of(self, rank: int) -> list[Cursor]:
        return [self._cursor] * self.policy.processes

    def _take(self, event: v.Event) -> None:
        match event:
            case v.ScriptStarted() if self.policy.nodes == 1:
                self._alone_since = self._now
                if not self.started:
                    self.started = True
                    self._commands.append(v.ShowRunning())
            case v.ScriptPastTraining() if self.schedule:
                self.workers[event.rank].phase = Phase.ENDING
                # The others may only be slower to attach, and have files too.
                self._awaited |= {rank for rank, worker in self.workers.items() if not worker.failure}
                self._awaited.add(event.rank)
                self.schedule.is_over = self.started = True
                self._commands.append(v.ShowRunning())
            case v.WorkerFinishing():
                self._finish_training(self.workers[event.rank], event.step)
            case v.ScriptEnded():
                self._end_script(self.workers[event.rank])
            case v.ResultLogged():
                self.progress = self.progress.with_result(
                    self.progress.result | event.result, max(1, self.progress.rounds), 0, None
                )
                self._commands.append(v.KeepResult(event.rank, event.result))
            case _:
                super()._take(event)

    def _load(self, progress: Progress, fragments: int) -> None:
        super()._load(progress, fragments)
        self._steps, self._cursor = progress.steps, max(progress.cursors.values(), default=(0, 0))

    def _show_shortage(self, live: int) -> None:
        is_over = bool(self.schedule and self.schedule.is_over)
        super()._show_shortage(self.policy.nodes if is_over or self._alone_since is not None else live)

    # Training.

    def _train(self, schedule: Schedule, live: list[Worker]) -> None:
        phases = {worker.phase for worker in live}
        is_done = Phase.FINISHING in phases and Phase.TRAINING not in phases
        if is_done and not schedule.is_over and not any(each.began for each in self.open):
            self.open.clear()
            self._longest.clear()
            schedule.is_over = True
            if self._has_unmerged_steps:
                self.open.append(OpenInterval(schedule.last_interval(self.progress.rounds)))
        if schedule.is_over and self.open and live:  # the last interval needs no quorum
            self._deal(schedule, live)
        super()._train(schedule, live)

    def _admit(self, live: list[Worker], *, all_start_afresh: bool) -> None:
        """A latecomer has the weights already, so with overlap the others wait only for its first steps."""
        assert self.schedule
        present = sum(worker.phase is not Phase.IDLE for worker in live)
        is_needed = present < (1 if self.schedule.is_over else self.policy.min_nodes)
        if all_start_afresh or is_needed or (self.schedule.fragments > 1 and not self.schedule.is_over):
            for worker in live:
                worker.phase = Phase.TRAINING if worker.phase is Phase.IDLE else worker.phase

    def _ask(self, worker: Worker, interval: Interval, schedule: Schedule) -> None:
        if worker.phase is Phase.TRAINING or interval.is_last:
            super()._ask(worker, replace(interval, step=self._steps), schedule)

    def _note_update(self, worker: Worker, train: Train, update: Update) -> None:
        if answered := self._open_interval(train.number):
            answered.began.add(worker.rank)
            answered.last_began_at = self._now

    def _take_update(self, worker: Worker, train: Train, update: Update, *, finite: bool) -> None:
        if not finite:  # its loop cannot go back, so it must start again
            return self._drop(worker, v.WorkerFailure("not_finite", "its weights were not finite"))
        assert self.schedule
        worker.work.asked = {id: each for id, each in worker.work.asked.items() if id > train.id}
        worker.work.arrived.append((train.number, update, []))
        if answered := self._open_interval(train.number):
            answered.weights[worker.rank] = 1
            longest = self._longest.get(train.number, update)
            self._longest[train.number] = max(longest, update, key=lambda each: each.steps)
        if update.steps and update.seconds > 1e-6:
            worker.steps_per_second = min(update.steps / update.seconds, 1e6)
        return None

    def _may_merge(self, head: OpenInterval, live: list[Worker]) -> bool:
        others = [worker.phase for worker in live if worker.rank not in head.weights]
        if head.interval.is_last:
            return bool(head.weights) and not {Phase.TRAINING, Phase.FINISHING}.intersection(others)
        has_quorum = len(head.weights) + others.count(Phase.FINISHING) >= self.policy.min_nodes
        return bool(head.weights) and has_quorum and Phase.TRAINING not in others

    def _merge(self, head: OpenInterval, live: list[Worker]) -> None:
        assert self.schedule
        longest = self._longest.pop(head.interval.number)
        self._steps, self._cursor = self._steps + longest.steps, longest.cursors[0]
        self._has_unmerged_steps = self.schedule.fragments > 1 and not head.interval.is_last
        head.interval = replace(head.interval, steps=longest.steps)
        super()._merge(head, live)

    # Ending.

    def _finish_training(self, worker: Worker, step: int) -> None:
        if worker.phase is not Phase.TRAINING:
            return
        worker.phase = Phase.FINISHING
        self._awaited.add(worker.rank)
        if len(self._lengths) == 1 and step not in self._lengths:
            text = (
                f"Worker {worker.rank} took {step:,} steps, and another {min(self._lengths):,}. For equal "
                "loops, write `for batch in run.shard(loader)` or `for step in range(run.step, total)`."
            )
            self._commands.append(v.Note(text))
        self._lengths.add(step)

    def _finish(self, live: list[Worker]) -> None:
        for worker in live:
            if worker.phase not in (Phase.ENDING, Phase.ENDED):
                worker.phase = Phase.ENDING
                self._commands.append(v.SendFinal(worker.rank, self._steps))
        if all(self.workers[rank].phase in (Phase.ENDED, Phase.GIVEN_UP) for rank in self._awaited):
            self._commands.append(v.Finish("" if self.workers[0].phase is Phase.ENDED else WITHOUT_RANK_0))

    def _end_script(self, worker: Worker) -> None:
        if worker.phase is Phase.ENDING:
            worker.phase = Phase.ENDED
        elif worker.phase is not Phase.STARTING:
            self._drop(worker, v.WorkerFailure("job_error", "It left before run.finish().", 0, "left early"))
        elif self.policy.nodes == 1:
            self._commands.append(v.Finish(""))
        else:
            raise RunFailed("job_error", f"The script ended without joining the run. {HOW_TO_JOIN}")

    def _lose(self, worker: Worker, failure: v.WorkerFailure, *, after_sleep: bool = False) -> None:
        if self._alone_since is not None and self._now - self._alone_since > LONG_LIFE:
            worker.failures = 0
        self._alone_since = None
        if self.schedule and self.schedule.is_over and not self.open:
            # The model is complete, so nothing is gained by running the same faulty ending again.
            if failure.signature and worker.phase not in ABSENT:
                raise RunFailed("job_error", str(failure))
            if worker.rank or worker.phase is Phase.ENDED:
                worker.phase = Phase.ENDED if worker.phase is Phase.ENDED else Phase.GIVEN_UP
                return
        if worker.rank:
            self._awaited.discard(worker.rank)
        super()._lose(worker, failure, after_sleep=after_sleep)
