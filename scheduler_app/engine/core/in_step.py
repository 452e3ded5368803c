"""A script's pacing. Its own loop says how long the run is, and cannot be told to skip a step.

So its workers keep in step: none is passed over, and every step weighs the same. An interval ends at a step
of the loop, and intervals open until no worker trains any more (script_endings.py). A script that never joins
stays STARTING until it ends, and the run with it. Only a dry run has a length, at which it is cut off.

A *meeting* is an interval that merges every fragment at a step which a worker names: because it is about to
save or evaluate the model, or because its loop is over. It replaces the intervals that were planned past that
step. Workers that are behind train up to it, and those that are ahead send that much of what they have.

A *restore point* is such a merge together with the script's state at that step (keeping.py). A script starts
only at one. replacements.py says what follows from that for a worker that is lost.

A new coordinator that finds the scripts still training takes them over as they are. It gives them its
checkpoint as their base and calls a meeting, whose updates hold all that they have trained since.
"""

from dataclasses import replace

from scheduler_app.engine.core import commands, events
from scheduler_app.engine.core.collectives import Collectives
from scheduler_app.engine.core.data_plans import Shares
from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.core.keeping import TRAINERS_GAP, Keeping
from scheduler_app.engine.core.ledger import Effort
from scheduler_app.engine.core.pacing import Pacing
from scheduler_app.engine.core.replacements import Replacements, Scripts, quorum
from scheduler_app.engine.core.roster import ABSENT, AT_WORK, OpenInterval, Phase, Worker
from scheduler_app.engine.core.script_endings import ScriptEndings
from scheduler_app.engine.core.situation import Situation
from scheduler_app.errors import RunFailed
from scheduler_app.merging.orders import Blend
from scheduler_app.protocol.contract import HOW_TO_JOIN
from scheduler_app.protocol.messages import Hurry, Keep, Train, Update

NEVER_JOINED = f"The script ended without joining the run. {HOW_TO_JOIN}"
STOOD_IN = "In collectives, another rank stood in for each that was lost or had ended."


class InStep(Pacing):
    data: Shares

    def __init__(self, run: Situation, data: Shares) -> None:
        super().__init__(run, data)
        self.keeping = Keeping(run)
        self.endings = ScriptEndings(run)
        self.world = Collectives(run)
        self.scripts = Scripts()
        self.replacements = Replacements(
            run, self.scripts, self.keeping, self.endings, self.world, self.take_back
        )
        self._is_at_whole_merge = True  # the last one had every fragment
        self._ended_untrained: set[int] = set()
        self._waits_for_all = False

    def can_take_over(self, step: int) -> bool:
        """A script that an earlier coordinator has left at that step."""
        is_in_time = self.scripts.has_attached and not (self.run.open or self.scripts.has_merged)
        return is_in_time and step >= self.run.ledger.step

    def expects_state(self, rank: int, step: int) -> bool:
        """Whether the weights are those that a state of that step goes with."""
        is_at_its_merge = self._is_at_whole_merge and self.run.ledger.step == step and not self.run.is_merging
        return is_at_its_merge and rank == self.keeping.keeper

    def take(self, event: events.Event) -> None:
        run = self.run
        match event:
            case events.Merged():
                self.keeping.note_merged()
            case events.WorkerReady():
                self._take_ready(event)
            case events.WorkerLooking() if run.workers[event.rank].phase is Phase.TRAINING:
                self._meet(event.step, is_last=False)
            case events.CollectiveArrived():
                self.world.take(event.rank, event.collective)
            case events.StateKept():
                self.keeping.note_state(event)
                self.replacements.note_restore_point()
            case events.WorkerFinishing():
                self.endings.end_loop(run.workers[event.rank], event.step)
            case events.ScriptEnded():
                self._end_script(run.workers[event.rank])
            case events.StateWanted() if self.keeping.is_possible:
                run.command(commands.Send(self.keeping.keeper or 0, Keep()))
            case events.ScriptStarted() if run.policy.nodes == 1:
                self.scripts.alone_since = run.now
                if not run.has_started:
                    run.has_started = True
                    run.command(commands.ShowRunning())
            case events.ScriptPastTraining() if run.has_model:
                self._attach_past_training(run.workers[event.rank])
            case events.ScriptAttached():
                self.scripts.has_attached = True
                # The checkpoint is the newest, with or without a state.
                self.keeping.is_at_restore_point = False
            case events.NoCheckpoint():
                run.policy = replace(run.policy, resumes=False)
            case events.LoopCannotGoOn():
                self.scripts.advice = event.advice
            case events.ResultLogged():
                result = run.progress.result | event.result
                run.progress = run.progress.with_result(result, max(1, run.progress.rounds), 0, None)
                run.command(commands.KeepResult(event.rank, event.result))
        if not run.is_starting_over:
            self.world.answer()
            self.replacements.see_to_newcomers()

    # Starting.

    def _take_ready(self, ready: events.WorkerReady) -> None:
        self._check_the_untrained()
        self.scripts.restarts = ready.restarts
        self.keeping.can_be_asked = ready.restarts in ("in place", "from a restore point")
        self.keeping.least_gap = TRAINERS_GAP if ready.restarts == "from a restore point" else 0.0
        if ready.waits_for_all:
            self._waits_for_all = True
        if ready.step is not None:
            self._waits_for_all = True
            self.scripts.taken_over[ready.rank] = ready.step
            self.keeping.is_at_restore_point = False
        if ready.brings_weights and not self.run.has_started:
            # A worker that trains already has started from the checkpoint.
            self.run.needs_weights = self.run.policy.resumes and not self.scripts.taken_over

    def _attach_past_training(self, worker: Worker) -> None:
        run = self.run
        worker.phase = Phase.ENDING
        self.keeping.is_at_restore_point = False
        self.endings.is_attached_past_training = True
        run.schedule.is_over = True
        run.has_started = True
        run.command(commands.ShowRunning())

    def may_start(self) -> bool:
        workers = self.run.workers
        if self.world.is_open:
            return all(
                worker.phase not in ABSENT
                for worker in workers.values()
                if self.world.has_member(worker.rank)
            )
        needed = workers.values() if self._waits_for_all else [workers[0]]
        return all(worker.phase not in ABSENT or worker.failure for worker in needed)

    def needs_quorum(self) -> bool:
        return not self.run.is_all_planned and self.scripts.alone_since is None

    # Dealing.

    def prepare(self) -> bool:
        run = self.run
        if (trial_steps := run.policy.length.steps) and run.ledger.step >= trial_steps:
            run.command(commands.Finish(""))
            return False
        if self.endings.are_all_finishing and not run.schedule.is_over and not self._awaits_worker_0():
            self._end_training()
        return True

    def may_deal(self) -> bool:
        return len(self.run.live) >= quorum(self.run)

    def plan(self) -> None:
        run = self.run
        if self.scripts.taken_over and not run.open:
            self._take_over()
        while run.schedule.may_plan(len(run.open)):
            if run.open and len(run.open[-1].interval.fragments) > 1:
                return  # workers must stay at that step until its merge is back
            keeper = self.keeping.keeper_if_due(run.schedule.rounds)
            interval = run.schedule.next_interval(levels=keeper is not None)
            if interval.ends_round:
                interval = replace(interval, keeper=keeper)
            run.open.append(OpenInterval(interval))

    def _take_over(self) -> None:
        run = self.run
        if (
            self.endings.is_attached_past_training
        ):  # the checkpoint is final, and only these have yet to get it
            for rank in self.scripts.taken_over:
                run.workers[rank].phase = Phase.FINISHING
                run.command(commands.SendRestore(rank, run.ledger.step))
            self.scripts.taken_over = {}
            return
        if len(self.scripts.taken_over) < run.policy.min_nodes:
            self.replacements.start_over(lender=None)
            return
        first = run.schedule.next_interval()
        meeting = run.schedule.meeting(
            max(self.scripts.taken_over.values()), in_place_of=first, is_last=False
        )
        keeper = self.keeping.keeper if self.keeping.can_be_asked else None
        run.open.append(OpenInterval(replace(meeting, keeper=keeper)))
        for rank in self.scripts.taken_over:
            worker = run.workers[rank]
            worker.phase = Phase.TRAINING
            # Its weights also have the steps that a fragment of the checkpoint lacks.
            most = max(run.ledger.behind)
            worker.work.effort = Effort(most, most)
            for fragment, owed in enumerate(run.ledger.behind):
                worker.work.merged[fragment] = Effort(most - owed, most - owed)
            run.command(commands.SendRestore(rank, run.ledger.step))

    def admit(self, *, all_start_afresh: bool) -> None:
        run = self.run
        if self.keeping.is_at_restore_point and not run.schedule.is_over:
            for worker in run.workers_in(Phase.IDLE):
                worker.phase = Phase.TRAINING
                run.command(commands.SendRestore(worker.rank, run.ledger.step))

    def _meet(self, step: int, *, is_last: bool) -> None:
        run = self.run
        step = max(step, run.ledger.step)
        void = [opened for opened in run.open if opened.interval.end >= step]
        if not void:
            return  # an earlier meeting has been called. The worker asks again after that
        replaced = void[0].interval
        is_called = replaced.voids_from is not None and replaced.end == step
        if is_called and not is_last:
            return
        for opened in void:
            run.open.remove(opened)
        meeting = run.schedule.meeting(step, in_place_of=replaced, is_last=is_last)
        was_to_keep = any(opened.interval.keeper is not None for opened in void)
        keeper = self.keeping.keeper if was_to_keep else self.keeping.keeper_if_due(replaced.round)
        run.open.append(OpenInterval(replace(meeting, keeper=keeper)))

    def _end_training(self) -> None:
        run = self.run
        step = self.endings.last_step
        self.plan()
        if step <= run.ledger.step and self._is_at_whole_merge and not self.scripts.taken_over:
            run.open.clear()
            run.schedule.is_over = True
        else:
            self._meet(step, is_last=True)

    # Taking updates.

    def note_update(self, worker: Worker, train: Train, update: Update) -> None:
        if answered := self.run.open_interval(train.number):
            answered.note_sender(worker.rank, self.run.now)

    def take_update(self, worker: Worker, train: Train, update: Update, *, finite: bool) -> None:
        if not finite:  # its loop cannot go back, so it must start again
            self.drop(worker, WorkerFailure("not_finite", "its weights were not finite"))
            return
        work = worker.work
        steps = update.step - (self.run.ledger.step if work.step is None else work.step)
        work.step = update.step
        if steps < 0:  # a meeting has made its last updates void, and takes less
            work.go_back(-steps)
            steps = 0
        worker.book(train, update, Effort(steps, steps), self.data.use(worker, update))
        if not steps:
            worker.note_presence(train, update)
        worker.note_speed(update)
        if answered := self.run.open_interval(train.number):
            answered.take(worker, update, self.run.now, counts=True)
            answered.reached = max(answered.reached, min(update.step, train.end))

    # Merging.

    def hurry(self) -> None:
        """One that waits in a collective, or whose loop is over, may have fewer steps than the others."""
        run = self.run
        for worker in run.workers_in(*AT_WORK):
            if worker.phase is Phase.TRAINING and not self.world.is_waiting(worker.rank):
                continue
            # One whose loop is over sends nothing until others wait for it, as the last meeting may be near.
            due = [
                opened.interval.number
                for opened in run.open
                if opened.began or self.endings.are_all_finishing
            ]
            if due and worker.work.hurried_through < due[-1]:
                worker.work.hurried_through = due[-1]
                run.command(commands.Send(worker.rank, Hurry(due[-1])))

    def reset_the_empty(self, head: OpenInterval) -> bool:
        """A meeting may rightly hold no steps."""
        return False

    def may_merge(self, head: OpenInterval) -> bool:
        at_work = self.run.workers_in(*AT_WORK)
        have_all_sent = all(worker.rank in head.weights for worker in at_work)
        return have_all_sent and len(at_work) >= quorum(self.run) and not self._awaits_worker_0()

    def count_steps(self, head: OpenInterval) -> dict[int, Blend]:
        run = self.run
        steps = max(0, head.reached - run.ledger.step)
        head.interval = replace(head.interval, steps=steps)
        if not head.contributions:  # the buffers are merged all the same
            head.weights = dict.fromkeys(head.weights, 1)
        absent = run.policy.nodes - len(head.weights)
        self.data.miss(steps * absent)
        run.ledger.advance(steps)
        blends = {}
        for fragment in head.interval.fragments:
            blend = run.ledger.pay(
                fragment, head.claim_efforts(fragment, run.workers), run.schedule.local_steps
            )
            blends[fragment] = replace(blend, is_plain=True) if self.scripts.taken_over else blend
        return blends

    def after_merge(self, head: OpenInterval) -> None:
        run = self.run
        self.keeping.note_merge(head)
        self.scripts.taken_over = {}
        self.scripts.has_merged = True
        self._is_at_whole_merge = len(head.interval.fragments) == len(run.ledger.behind)
        self.replacements.note_merge()

    def start_from_new_model(self, worker: Worker) -> None:
        """Its loop goes on from where it is."""
        work = worker.work
        work.asked = {}
        work.dealt_through = -1
        work.merged = dict.fromkeys(range(self.run.schedule.fragments), work.effort)

    def _awaits_worker_0(self) -> bool:
        return self.run.workers[0].phase in (Phase.WAITING, Phase.STARTING, Phase.IDLE)

    def lose(self, worker: Worker, failure: WorkerFailure, *, after_sleep: bool = False) -> None:
        self.replacements.lose(worker, failure, after_sleep=after_sleep)

    # Ending.

    def finish(self) -> None:
        self.endings.hand_out_final_weights()
        notes = [self.data.describe_missed(), STOOD_IN if self.world.has_answered_for_others else ""]
        self.endings.finish_if_all_ended(notes)

    def _end_script(self, worker: Worker) -> None:
        self.world.forget(worker.rank)
        if worker.phase is Phase.ENDING:
            self.endings.end_script(worker)
        elif worker.phase is not Phase.STARTING:
            self.drop(worker, WorkerFailure("job_error", "It left before run.finish().", 0, "left early"))
        elif self.run.policy.nodes == 1:
            self.run.command(commands.Finish(""))
        elif self.world.is_open:  # it only evaluates, or has found its own checkpoint to be the last
            self._ended_untrained.add(worker.rank)
            self._check_the_untrained()
        else:
            raise RunFailed("job_error", NEVER_JOINED)

    def _check_the_untrained(self) -> None:
        """Either all train, or none."""
        run = self.run
        if self._ended_untrained and run.live:
            raise RunFailed("job_error", NEVER_JOINED)
        if self._ended_untrained >= {worker.rank for worker in run.remaining}:
            run.command(commands.Finish(""))
