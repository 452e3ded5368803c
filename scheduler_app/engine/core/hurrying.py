"""A job's pacing: nobody waits long for a slow worker.

With one fragment, an interval is a round and only one is open, so workers wait for each merge. With several,
a few are open at once, and workers train on while the earlier ones travel. The first worker to finish an
interval then sets the pace: the others are hurried soon after, and passed over after a grace period. Their
work stays in their own weights, and so in their next update. ledger.py has it count once.

    IDLE -> (JOINING ->) TRAINING <-> LAGGING          One that is sent a Reset is IDLE again.

Only TRAINING workers are waited for. Nothing here depends on which workers there were before, so their number
can change between any two events.
"""

import math
from collections import deque

from scheduler_app.engine.core import events
from scheduler_app.engine.core.commands import Finish, Send
from scheduler_app.engine.core.data_plans import DataPlan
from scheduler_app.engine.core.evaluations import Evaluations
from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.core.ledger import Effort
from scheduler_app.engine.core.pacing import Pacing
from scheduler_app.engine.core.restarts import DIVERGED, check_viable, plan_restart
from scheduler_app.engine.core.roster import OpenInterval, Phase, Worker
from scheduler_app.engine.core.situation import Situation
from scheduler_app.errors import RunFailed
from scheduler_app.merging.orders import Blend
from scheduler_app.protocol.messages import Hurry, Reset, Train, Update

HURRY_AFTER = 0.25  # of an interval
LEAST_GRACE = 0.25  # seconds
CAREFUL_ROUNDS = 3  # by then the data of an update that was not finite has been tried again
NO_DATA = (
    "Too few workers got any samples from make_data. Check that its data is there, and its split by rank."
)


class Hurrying(Pacing):
    def __init__(self, run: Situation, data: DataPlan) -> None:
        super().__init__(run, data)
        self.evaluations = Evaluations(run)
        self._recent_steps: deque[int] = deque()  # of the intervals of the last round

    def take(self, event: events.Event) -> None:
        match event:
            case events.ModelLoaded():
                self.evaluations.load()
            case events.Evaluated():
                self.evaluations.take_result(event.rank, event.result)

    def may_start(self) -> bool:
        return True

    def needs_quorum(self) -> bool:
        return True

    def prepare(self) -> bool:
        self.evaluations.start_if_due()
        return not self.evaluations.holds_up_training

    def finish(self) -> None:
        self.run.command(Finish(self.evaluations.closing_message))

    # Dealing.

    def may_deal(self) -> bool:
        return len(self.run.live) >= self.run.policy.min_nodes

    def plan(self) -> None:
        run = self.run
        while run.schedule.may_plan(len(run.open)):
            run.open.append(OpenInterval(run.schedule.next_interval()))

    def admit(self, *, all_start_afresh: bool) -> None:
        run = self.run
        idle = run.workers_in(Phase.IDLE)
        if not idle:
            return
        at_work = len(run.live) - len(idle)
        if not at_work and not run.ledger.is_level:  # nobody holds the steps that the older fragments lack
            self._replay()
        empty = sum(not weight for weight in run.open[0].weights.values())
        is_needed = at_work - empty < run.policy.min_nodes
        for worker in idle:
            if all_start_afresh or is_needed:
                worker.phase = Phase.TRAINING
            elif run.schedule.fragments > 1:  # without overlap, a latecomer would make the others wait
                worker.phase = Phase.JOINING

    def _replay(self) -> None:
        run = self.run
        planned = [opened.interval for opened in run.open if not opened.is_replay]
        replays = run.schedule.replaying(list(run.ledger.replays()), before=planned[0])
        run.open = deque(OpenInterval(interval, is_replay=True) for interval in replays)
        run.open += (OpenInterval(run.schedule.renumbered(interval)) for interval in planned)

    # Taking updates.

    def note_update(self, worker: Worker, train: Train, update: Update) -> None:
        run = self.run
        worker.phase = Phase.TRAINING
        answered = run.open_interval(train.number)
        if not answered:
            return
        answered.note_sender(worker.rank, run.now)
        if run.schedule.fragments == 1:
            return
        for opened in run.open:
            # Whoever has trained through an interval is also past those before it.
            if opened.interval.number <= train.number and opened.seconds is None and update.complete:
                opened.seconds = update.seconds
            is_quorum = len(opened.began) >= run.policy.min_nodes
            if is_quorum and opened.seconds is not None and opened.quorum_began_at is None:
                opened.quorum_began_at = run.now
                opened.hurry_at = run.now + HURRY_AFTER * opened.seconds * len(opened.interval.fragments)

    def take_update(self, worker: Worker, train: Train, update: Update, *, finite: bool) -> None:
        try:
            used = self.data.use(worker, update)
        except WorkerFailure as failure:
            self.drop(worker, failure)
            return
        worker.book(train, update, Effort(update.steps, update.samples), used)
        if update.samples and not finite:
            self._reject(worker, train)
            return
        worker.note_speed(update)
        if answered := self.run.open_interval(train.number):
            answered.take(worker, update, self.run.now, counts=finite)
        if update.skipped:  # the data has bad samples, and every epoch will meet them again
            self.run.careful_until = math.inf

    def _reject(self, worker: Worker, train: Train) -> None:
        """A bad sample may be the cause, so only a careful try that fails counts as a failure."""
        run = self.run
        run.careful_until = max(run.careful_until, run.progress.rounds + CAREFUL_ROUNDS)
        worker.diverged = train.careful
        if all(other.diverged for other in run.remaining):
            raise RunFailed("diverged", DIVERGED)
        if train.careful and worker.failures >= run.policy.max_restarts:
            self.drop(worker, WorkerFailure("not_finite", "its updates were not finite, round after round"))
            return
        if train.careful:
            worker.failures += 1
        self._reset(worker)

    def _reset(self, worker: Worker) -> None:
        self.take_back(worker)
        worker.phase = Phase.IDLE
        self.run.command(Send(worker.rank, Reset()))

    # Merging.

    def hurry(self) -> None:
        run = self.run
        for opened in run.open:
            if run.is_time(opened.hurry_at):
                opened.hurry_at = None
                for worker in run.live:
                    if worker.rank not in opened.began:
                        run.command(Send(worker.rank, Hurry(opened.interval.number)))

    def reset_the_empty(self, head: OpenInterval) -> bool:
        """One that was far behind may have spent its lease on intervals that were merged without it."""
        quorum = self.run.policy.min_nodes
        if len(head.weights) < quorum or len(head.contributions) >= quorum:
            return False
        live = self.run.live
        if len(head.weights) != len(live):  # more is to come
            return False
        empty = [worker for worker in live if not head.weights[worker.rank]]
        if not all(worker.dataset_size and worker.work.missed for worker in empty):
            raise RunFailed("job_error", NO_DATA)
        for worker in empty:
            self._reset(worker)
        return True

    def may_merge(self, head: OpenInterval) -> bool:
        run, interval = self.run, head.interval
        if len(head.contributions) < run.policy.min_nodes:
            return False
        is_whole = interval.is_last or len(interval.fragments) > 1
        awaited = (
            run.workers_in(Phase.TRAINING, Phase.LAGGING) if is_whole else run.workers_in(Phase.TRAINING)
        )
        missing = [worker for worker in awaited if worker.rank not in head.weights and worker.owes(interval)]
        if not missing:
            return True
        if is_whole or head.quorum_began_at is None or head.seconds is None:
            return False
        # A worker on a slower link is not passed over twice in a row, or its work would never count.
        for worker in missing:
            if worker.rank in head.began and interval.fragments[0] in worker.work.missed:
                return False
        if head.pass_over_at is None:
            head.pass_over_at = run.now + max(head.seconds, run.now - head.quorum_began_at, LEAST_GRACE)
        return run.is_time(head.pass_over_at)

    def count_steps(self, head: OpenInterval) -> dict[int, Blend]:
        run, interval = self.run, head.interval
        self._pass_over_the_missing(head)
        steps, round_steps = interval.steps, run.schedule.local_steps
        if interval.seconds:  # by the clock, it was as long as its fastest worker made it
            steps = head.steps
            run.schedule.steps += steps - interval.steps
            self._recent_steps = deque([*self._recent_steps, steps], run.schedule.fragments)
            round_steps = max(1, sum(self._recent_steps))
        if not head.is_replay:
            run.ledger.advance(steps)
        blends = {}
        for fragment in interval.fragments:
            efforts = head.claim_efforts(fragment, run.workers)
            blends[fragment] = run.ledger.pay(fragment, {} if head.is_replay else efforts, round_steps)
        return blends

    def _pass_over_the_missing(self, head: OpenInterval) -> None:
        for worker in self.run.live:
            if head.weights.get(worker.rank):
                worker.work.missed.difference_update(head.interval.fragments)
            elif worker.rank not in head.weights and worker.phase is not Phase.IDLE:
                worker.work.missed.update(head.interval.fragments)
                if worker.phase is Phase.TRAINING and worker.rank not in head.began:
                    worker.phase = Phase.LAGGING

    def after_merge(self, head: OpenInterval) -> None:
        if head.interval.evaluates and head.interval.ends_round:
            self.evaluations.is_due = True

    # Starting afresh.

    def start_from_new_model(self, worker: Worker) -> None:
        self.take_back(worker)
        if worker.phase in (Phase.JOINING, Phase.TRAINING, Phase.LAGGING):
            worker.phase = Phase.IDLE

    def lose(self, worker: Worker, failure: WorkerFailure, *, after_sleep: bool = False) -> None:
        self.take_back(worker)
        self.evaluations.note_loss(worker.rank, failure)
        plan_restart(self.run, worker, failure, after_sleep=after_sleep)
        check_viable(self.run)
