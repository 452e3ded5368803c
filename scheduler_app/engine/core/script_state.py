"""The decisions for a script, whose own loop says how long the run is and cannot be told to skip a step.

So its workers keep in step: none is passed over, and every step weighs the same. An interval ends at a step
of the loop. Intervals open until no worker trains any more, and the run is over when their scripts have
ended.

    STARTING -> IDLE -> TRAINING -> FINISHING -> ENDING -> ENDED

A script that never joins stays STARTING until it ends, and the run with it.

A *meeting* is an interval that merges every fragment at a step which a worker names: because it is about to
save or evaluate the model, or because its loop is over. It replaces the intervals that were planned past that
step. Workers that are behind train up to it, and those that are ahead send that much of what they have.

A *restore point* is such a merge together with the script's state at that step, which the first worker sends.
A script starts only at one. So a lost worker's replacement waits for the next, and the others go on without
its rows. Worker 0 cannot be done without, since it writes the files and makes the decisions. If the run is
past its last restore point when that one is lost, or too few are left, all start over from there.

A new coordinator that finds the scripts still training takes them over as they are. It gives them its
checkpoint as their base and calls a meeting, whose updates hold all that they have trained since.
"""

import math
from dataclasses import replace

from scheduler_app.engine.core import vocabulary as v
from scheduler_app.engine.core.ledger import Effort
from scheduler_app.engine.core.roster import ABSENT, Arrival, OpenInterval, Phase, Worker
from scheduler_app.engine.core.schedule import Schedule
from scheduler_app.engine.core.state import TRIES_OF_A_FAULT, Policy, RunState
from scheduler_app.errors import RunFailed
from scheduler_app.merging.terms import Blend
from scheduler_app.protocol.contract import CANNOT_GO_ON, HOW_TO_JOIN
from scheduler_app.protocol.messages import Cursor, Hurry, Keep, Train, Update

LONG_LIFE = 600.0  # seconds after which a script that never joins is forgiven its earlier failures
# Restore points get this share of the time. For one that costs 200 s, and a loss a day, that is Young's
# optimum.
KEEPING_SHARE = 0.03
KEEPING_CREDIT = 10.0  # seconds of the past whose share may be spent at once
AT_WORK = (Phase.TRAINING, Phase.FINISHING)
MACHINE_FAILURES = (*v.LINK_FAILURES, "unfit")
WITHOUT_RANK_0 = (
    "Finished without worker 0, so whatever only rank 0 saves is missing. `export` has the model."
)


class ScriptState(RunState):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.is_at_restore_point = True
        self.is_at_whole_merge = True  # the last one had every fragment
        self.keeping_seconds = 0.0  # that the last restore point cost
        self._levelling_seconds = 0.0  # the part of that which its merge took
        self.restore_points = 0  # that it has taken
        self._taken_over: dict[int, int] = {}  # the steps of those workers, until their meeting is merged
        self._keep_at = -math.inf
        self._levelling_since: float | None = None  # for a restore point, while that merge is under way
        self._last_steps: dict[int, int] = {}  # of the loops that are over
        self._alone_since: float | None = None  # the only worker runs its script, and has not joined
        self._waits_for_all = self._starts_over = self._has_merged = False
        self._is_attached_past_training = False
        self._advice = ""  # for a loop that cannot go on after a restart
        self._hurried: dict[int, int] = {}  # up to which interval, by rank

    def started_over(self, policy: Policy, lender: int | None) -> "ScriptState":
        """The state that follows this one. It remembers the failures, or one could repeat for ever."""
        state = ScriptState(policy)
        state._furthest = self._furthest
        for rank, worker in self.workers.items():
            heir = {0: lender, lender: 0}.get(rank, rank) if lender else rank
            assert heir is not None
            is_given_up = worker.phase is Phase.GIVEN_UP
            state.workers[heir] = Worker(
                heir,
                Phase.GIVEN_UP if is_given_up else Phase.WAITING,
                failure=worker.failure,
                failures=worker.failures,
                repeats=worker.repeats,
            )
        return state

    @property
    def cursor(self) -> Cursor:
        """A trainer's place in its data, which is the same on every worker."""
        return max(self.progress.cursors.values(), default=(0, 0))

    @property
    def keeper(self) -> int | None:
        """The worker whose state makes a restore point."""
        able = (
            rank
            for rank, worker in self.workers.items()
            if worker.phase not in (ABSENT if rank else [Phase.GIVEN_UP])
        )
        return next(able, None)

    @property
    def can_keep_state(self) -> bool:
        return self.keeper is not None and self.workers[self.keeper].phase is Phase.TRAINING

    @property
    def can_take_over(self) -> bool:
        return not (self.open or self._has_merged)

    def _take(self, event: v.Event) -> None:
        match event:
            case v.ScriptStarted() if self.policy.nodes == 1:
                self._alone_since = self._now
                if not self.started:
                    self.started = True
                    self._commands.append(v.ShowRunning())
            case v.WorkerReady():
                self._waits_for_all |= event.waits_for_all or event.step is not None
                if event.step is not None:
                    self._taken_over[event.rank], self.is_at_restore_point = event.step, False
                super()._take(event)
            case v.WorkerLooking() if self.workers[event.rank].phase is Phase.TRAINING:
                self._meet(max(event.step, self.ledger.step), is_last=False)
            case v.StateKept():
                self.is_at_restore_point = True
                self.restore_points += 1
                self.keeping_seconds = self._levelling_seconds + event.seconds
                self._pay_for_keeping(event.seconds)
            case v.StateWanted() if self.can_keep_state:
                self._commands.append(v.Send(self.keeper or 0, Keep()))
            case v.NoCheckpoint():
                self.policy = replace(self.policy, resumes=False)
            case v.LoopCannotGoOn():
                self._advice = event.advice
            case v.Merged():
                super()._take(event)
                if self._levelling_since is not None:  # the way down takes about as long as the way up
                    self._levelling_seconds = 2 * (self._now - self._levelling_since)
                    self._pay_for_keeping(self._levelling_seconds)
                self._levelling_since = None
            case v.ScriptPastTraining() if self.schedule:
                self.workers[event.rank].phase, self.is_at_restore_point = Phase.ENDING, False
                self._is_attached_past_training = True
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

    def _advance(self) -> None:
        if not self._starts_over:
            super()._advance()

    def _start(self, live: list[Worker]) -> bool:
        needed = self.workers.values() if self._waits_for_all else [self.workers[0]]
        if any(worker.phase in ABSENT and not worker.failure for worker in needed):
            return False
        return super()._start(live)

    def _show_shortage(self, live: int) -> None:
        is_over = bool(self.schedule and self.schedule.is_over)
        super()._show_shortage(self.policy.nodes if is_over or self._alone_since is not None else live)

    # Training.

    def _train(self, schedule: Schedule, live: list[Worker]) -> None:
        phases = {worker.phase for worker in live}
        is_done = Phase.FINISHING in phases and Phase.TRAINING not in phases
        if is_done and not schedule.is_over and not self._awaits_worker_0():
            self._end_training(schedule, live)
        if schedule.is_over and self.open and live:  # the last intervals need no quorum
            self._deal(schedule, live)
        self._hurry_those_finishing(live, are_all_finishing=is_done)
        super()._train(schedule, live)

    def _plan(self, schedule: Schedule) -> None:
        if self._taken_over and not self.open:
            self._take_over(schedule)
        while len(self.open) < schedule.lookahead and not (schedule.is_over or schedule.is_paused):
            if self.open and len(self.open[-1].interval.fragments) > 1:
                return  # workers must stay at that step until its merge is back
            keeper = self._keeper_if_due(schedule.rounds)
            interval = schedule.next_interval(levels=keeper is not None)
            self.open.append(OpenInterval(replace(interval, keeper=keeper if interval.ends_round else None)))

    def _take_over(self, schedule: Schedule) -> None:
        if len(self._taken_over) < self.policy.min_nodes:
            return self._start_over(None)
        first = schedule.next_interval()
        meeting = schedule.meeting(max(self._taken_over.values()), in_place_of=first, is_last=False)
        self.open.append(OpenInterval(replace(meeting, keeper=self.keeper)))
        for rank in self._taken_over:
            worker = self.workers[rank]
            worker.phase = Phase.TRAINING
            # Its weights also have the steps that a fragment of the checkpoint lacks.
            for fragment, owed in enumerate(self.ledger.behind):
                worker.work.merged[fragment] = Effort(-owed, -owed)
            self._commands.append(v.SendRestore(rank, self.ledger.step))
        return None

    def _count_steps(self, head: OpenInterval, contributors: list[Worker]) -> dict[int, Blend]:
        blends = super()._count_steps(head, contributors)
        is_plain, self._taken_over = bool(self._taken_over), {}
        return {fragment: replace(blend, is_plain=is_plain) for fragment, blend in blends.items()}

    def _admit(self, live: list[Worker], *, all_start_afresh: bool) -> None:
        assert self.schedule
        for worker in live:
            if worker.phase is Phase.IDLE and self.is_at_restore_point and not self.schedule.is_over:
                worker.phase = Phase.TRAINING
                self._commands.append(v.SendRestore(worker.rank, self.ledger.step))

    def _resume(self, schedule: Schedule, fragments: int) -> None:
        """The workers' loops go on from where they are."""
        before = {rank: (worker.phase, worker.work.step) for rank, worker in self.workers.items()}
        super()._resume(schedule, fragments)
        for rank, worker in self.workers.items():
            worker.phase, worker.work.step = before[rank]

    def _note_update(self, worker: Worker, train: Train, update: Update) -> None:
        if answered := self._open_interval(train.number):
            answered.began.add(worker.rank)
            answered.last_began_at = self._now

    def _take_update(self, worker: Worker, train: Train, update: Update, *, finite: bool) -> None:
        if not finite:  # its loop cannot go back, so it must start again
            return self._drop(worker, v.WorkerFailure("not_finite", "its weights were not finite"))
        steps = update.step - (self.ledger.step if worker.work.step is None else worker.work.step)
        worker.work.step = update.step
        if steps < 0:  # a meeting has made its last updates void, and takes less
            worker.work.go_back(steps=-steps)
            steps = 0
        self._book(worker, train, update, [], Effort(steps, steps))
        if not steps:  # it has still taken part in the round
            worker.work.unreported.append(Arrival(train.number, update, worker.work.effort, []))
        if answered := self._open_interval(train.number):
            answered.reached = max(answered.reached, min(update.step, train.end))
        return None

    def _may_merge(self, head: OpenInterval, live: list[Worker]) -> bool:
        assert self.schedule
        at_work = {worker.rank for worker in live if worker.phase in AT_WORK}
        has_quorum = len(at_work) >= (1 if self.schedule.is_over else self.policy.min_nodes)
        return has_quorum and at_work <= head.weights.keys() and not self._awaits_worker_0()

    def _merge(self, head: OpenInterval, live: list[Worker]) -> None:
        steps = max(0, head.reached - self.ledger.step)
        head.interval = replace(head.interval, steps=steps)
        if not any(head.weights.values()):
            head.weights = dict.fromkeys(head.weights, 1)
        interval = head.interval
        if interval.keeper is not None and len(interval.fragments) > 1:
            self._levelling_since = head.last_began_at
        self._count_missed(steps * (self.policy.nodes - len(head.weights)), live)
        self.is_at_restore_point, self._has_merged = False, True
        self.is_at_whole_merge = len(interval.fragments) == len(self.ledger.behind)
        super()._merge(head, live)
        if self._advice:
            for worker in self.workers.values():
                if worker.phase not in (*AT_WORK, Phase.GIVEN_UP):
                    self._do_without(worker)

    # Meeting.

    def _meet(self, step: int, *, is_last: bool) -> None:
        assert self.schedule
        void = [opened for opened in self.open if opened.interval.end >= step]
        if not void or (
            void[0].interval.voids_from is not None and void[0].interval.end == step and not is_last
        ):
            return  # an earlier meeting, or this very one, has been called. It asks again after that
        replaced = void[0].interval
        for opened in void:
            self.open.remove(opened)
        meeting = self.schedule.meeting(step, in_place_of=replaced, is_last=is_last)
        is_asked = any(opened.interval.keeper is not None for opened in void)
        keeper = self.keeper if is_asked else self._keeper_if_due(replaced.round)
        self.open.append(OpenInterval(replace(meeting, keeper=keeper)))

    def _hurry_those_finishing(self, live: list[Worker], *, are_all_finishing: bool) -> None:
        """One whose loop is over sends nothing until others wait for it, as the last meeting may be near."""
        due = [opened.interval.number for opened in self.open if opened.began or are_all_finishing]
        for worker in live:
            if due and worker.phase is Phase.FINISHING and self._hurried.get(worker.rank, -1) < due[-1]:
                self._hurried[worker.rank] = due[-1]
                self._commands.append(v.Send(worker.rank, Hurry(due[-1])))

    # Keeping restore points.

    def _keeper_if_due(self, round: int) -> int | None:
        is_awaited = any(worker.phase is Phase.IDLE for worker in self.workers.values())
        is_kept_round = self.policy.keep_every and (round + 1) % self.policy.keep_every == 0
        return self.keeper if is_awaited or is_kept_round or self._now >= self._keep_at else None

    def _pay_for_keeping(self, seconds: float) -> None:
        self._keep_at = max(self._keep_at, self._now - KEEPING_CREDIT) + seconds / KEEPING_SHARE

    def _awaits_worker_0(self) -> bool:
        return self.workers[0].phase in (Phase.WAITING, Phase.STARTING, Phase.IDLE)

    def _count_missed(self, steps: int, live: list[Worker]) -> None:
        """A worker that is away would have had batches as large as the others'."""
        updates = [arrival.update for worker in live for arrival in worker.work.unsettled]
        taken = sum(update.steps for update in updates)
        samples = steps * sum(update.samples for update in updates) / taken if taken else 0
        self._add_missed(steps, round(samples))

    def _add_missed(self, steps: int, samples: int) -> None:
        missed = {
            "missed_steps": self.progress.missed_steps + steps,
            "missed_samples": self.progress.missed_samples + samples,
        }
        self.progress = self.progress.model_copy(update=missed)

    # Ending.

    def _finish_training(self, worker: Worker, step: int) -> None:
        if worker.phase is not Phase.TRAINING:
            return
        worker.phase = Phase.FINISHING
        lengths = set(self._last_steps.values())
        if len(lengths) == 1 and step not in lengths:
            text = (
                f"Worker {worker.rank} took {step:,} steps, and another {min(lengths):,}. For equal "
                "loops, write `for batch in run.shard(loader)` or `for step in range(run.step, total)`."
            )
            self._commands.append(v.Note(text))
        self._last_steps[worker.rank] = step

    def _end_training(self, schedule: Schedule, live: list[Worker]) -> None:
        step = max(self._last_steps[worker.rank] for worker in live if worker.phase is Phase.FINISHING)
        self._plan(schedule)
        if step <= self.ledger.step and self.is_at_whole_merge:
            self.open.clear()
            schedule.is_over = True
        else:
            self._meet(max(step, self.ledger.step), is_last=True)

    def _finish(self, live: list[Worker]) -> None:
        for worker in self.workers.values():
            if worker.rank == 0 and worker.phase is Phase.IDLE:
                self._commands.append(v.SendRestore(0, self.ledger.step))
                worker.phase = Phase.FINISHING
            if worker.phase is Phase.FINISHING:
                worker.phase = Phase.ENDING
                self._commands.append(v.SendFinal(worker.rank, self.ledger.step))
            elif self._is_attached_past_training and worker.phase in ABSENT and not worker.failure:
                continue  # it may only be slower to attach, and have files too
            elif worker.rank and worker.phase in (Phase.WAITING, Phase.STARTING, Phase.IDLE):
                self._do_without(worker)
        if all(worker.phase in (Phase.ENDED, Phase.GIVEN_UP) for worker in self.workers.values()):
            notes = [] if self.workers[0].phase is Phase.ENDED else [WITHOUT_RANK_0]
            self._commands.append(v.Finish(" ".join([*notes, *self._what_was_missed()])))

    def _what_was_missed(self) -> list[str]:
        steps, samples = self.progress.missed_steps, self.progress.missed_samples
        count = samples or steps
        one, many = ("row was", "rows were") if samples else ("batch was", "batches were")
        missed = f"{count:,} {one if count == 1 else many} missed"
        return [f"{missed}, from the share of workers that were lost or late."] if count else []

    def _end_script(self, worker: Worker) -> None:
        if worker.phase is Phase.ENDING:
            worker.phase = Phase.ENDED
            if any(other.phase not in (Phase.ENDED, Phase.GIVEN_UP) for other in self.workers.values()):
                self._commands.append(v.ReleaseWorker(worker.rank))
        elif worker.phase is not Phase.STARTING:
            self._drop(worker, v.WorkerFailure("job_error", "It left before run.finish().", 0, "left early"))
        elif self.policy.nodes == 1:
            self._commands.append(v.Finish(""))
        else:
            raise RunFailed("job_error", f"The script ended without joining the run. {HOW_TO_JOIN}")

    # Failing.

    def _do_without(self, worker: Worker) -> None:
        worker.phase = Phase.GIVEN_UP
        self._commands.append(v.ReleaseWorker(worker.rank))

    def _lose(self, worker: Worker, failure: v.WorkerFailure, *, after_sleep: bool = False) -> None:
        if self._alone_since is not None and self._now - self._alone_since > LONG_LIFE:
            worker.failures = 0
        self._alone_since = None
        if worker.phase is Phase.ENDED:
            return
        is_complete = bool(self.schedule and self.schedule.is_over and not self.open)
        # Once the model is complete, nothing is gained by running the same faulty ending again.
        if failure.signature == CANNOT_GO_ON or (
            failure.signature and is_complete and worker.phase not in ABSENT
        ):
            raise RunFailed("job_error", str(failure))
        partly_merged = [
            arrival.update for arrival in worker.work.unsettled if arrival.update.step <= self.ledger.step
        ]
        self._add_missed(
            sum(update.steps for update in partly_merged), sum(update.samples for update in partly_merged)
        )
        self._hurried.pop(worker.rank, None)
        self._taken_over.pop(worker.rank, None)
        if (
            worker.rank == 0
            and worker.phase not in ABSENT
            and failure.reason in MACHINE_FAILURES
            and self.ledger.step
        ):
            self.is_at_restore_point = False  # its last files have not come back
        if is_complete and worker.rank:
            self._do_without(worker)
        elif self._advice and self.ledger.step:
            self._lose_for_good(worker, failure, is_complete=is_complete)
        else:
            super()._lose(worker, failure, after_sleep=after_sleep)
            self._replace(worker, failure)

    def _lose_for_good(self, worker: Worker, failure: v.WorkerFailure, *, is_complete: bool) -> None:
        self._take_back(worker)
        self._do_without(worker)
        remaining = sum(other.phase is not Phase.GIVEN_UP for other in self.workers.values())
        if remaining >= (1 if is_complete else self.policy.min_nodes):
            self._commands.append(v.Note(f"Worker {worker.rank} is not replaced. {self._advice}"))
        elif failure.signature:
            raise RunFailed("job_error", str(failure))
        else:
            raise RunFailed(
                "job_error",
                f"Worker {worker.rank} was lost: {failure.headline}. {self._advice} The run keeps its "
                "checkpoint, and `resume --job` goes on with the mended script.",
            )

    def _replace(self, worker: Worker, failure: v.WorkerFailure) -> None:
        if worker.rank == 0 and failure.signature and worker.repeats >= TRIES_OF_A_FAULT:
            raise RunFailed("job_error", str(failure))
        if worker.phase is Phase.GIVEN_UP:
            self._commands.append(v.ReleaseWorker(worker.rank))
        at_work = [rank for rank, other in self.workers.items() if other.phase in AT_WORK]
        present = [rank for rank, other in self.workers.items() if other.phase in (*AT_WORK, Phase.IDLE)]
        is_needed = worker.rank == 0 and worker.phase is not Phase.GIVEN_UP
        lender = present[-1] if is_needed and present and failure.reason in MACHINE_FAILURES else None
        is_over = bool(self.schedule and self.schedule.is_over)
        has_ended = any(other.phase in (Phase.ENDING, Phase.ENDED) for other in self.workers.values())
        is_short = len(at_work) < (1 if is_over else self.policy.min_nodes) and not has_ended
        can_come_in = self.is_at_restore_point and not (is_over and self.open)
        if lender or ((is_needed or is_short) and not can_come_in):
            self._start_over(lender)

    def _start_over(self, lender: int | None) -> None:
        self._starts_over = True
        self._commands.append(v.StartOver(lender))

    def _check_viable(self) -> None:
        """Once the training is over, one worker will do."""
        if self.schedule and self.schedule.is_over:
            self.policy = replace(self.policy, min_nodes=1)
        super()._check_viable()
