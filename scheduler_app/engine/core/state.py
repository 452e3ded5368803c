"""The coordinator's decisions. No I/O, clock or tensors: events come in, and commands go out.

A run is a row of intervals. Workers train through one, and each sends an update of its fragments. Once a
quorum (`min_nodes`) of good updates is in, and nobody is worth waiting for, they are merged and another
interval opens. An interval is never abandoned: below the quorum it stays open for whoever comes.

    WAITING -> STARTING -> IDLE -> TRAINING          A lost worker is WAITING again, or GIVEN_UP.

This is what jobs and scripts share. A Pacing says who is waited for, and a DataPlan who trains on what. All
three keep their facts in one Situation.

Invariants, which the simulator in the tests checks:
- every row is accounted for: free, leased to one worker, trained or missed;
- intervals are merged once each, in order, from a quorum of finite updates that were made for them;
- with a constant gradient, every fragment of the final model has moved by the run's number of steps;
- no worker is more than `lookahead` intervals ahead of the merges;
- a run that has not ended is waiting for something that will come.
"""

import math
from dataclasses import replace
from itertools import count, islice

from scheduler_app.engine.core import commands, events
from scheduler_app.engine.core.data_plans import DataPlan
from scheduler_app.engine.core.fitting import Stages, Stopwatch
from scheduler_app.engine.core.ledger import Ledger
from scheduler_app.engine.core.pacing import Pacing
from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.core.restarts import check_viable
from scheduler_app.engine.core.roster import ABSENT, UNTRAINED, OpenInterval, Phase, Worker
from scheduler_app.engine.core.schedule import Schedule
from scheduler_app.engine.core.situation import Situation
from scheduler_app.protocol.messages import Interval, Train, Update

RESPLIT = (
    "The number of workers has changed, and make_data splits its own data. What was read of this epoch is "
    "shared out evenly among the new ranks. That is exact if each takes every world_size-th batch of one "
    "order. Otherwise some samples of this epoch are repeated or skipped."
)
RESPLIT_LIVE = (
    "The number of workers has changed, and make_data splits its own data. Each worker gets the new "
    "world_size with its next epoch. Until then some samples are repeated or skipped."
)


class RunState:
    def __init__(self, run: Situation, pacing: Pacing, data: DataPlan) -> None:
        self.run = run
        self.pacing = pacing
        self.data = data
        self._train_ids = count()
        self._start_by = math.inf
        self._steering: events.Steered | None = None  # until the round has ended
        self._shortage = ""
        self._is_reshaping = False
        self._has_merger = not run.policy.may_merge_on_node
        self._is_placing_merger = False
        self._round_ranks: set[int] = set()
        self._stopwatch = Stopwatch()

    def handle(self, event: events.Event, now: float) -> list[commands.Command]:
        """Raises RunFailed when the run cannot go on."""
        run = self.run
        run.now = now
        run.commands = []
        run.wake_at = math.inf
        self._take(event)
        self.pacing.take(event)
        if not run.is_starting_over:
            self._advance()
        return run.commands

    def _take(self, event: events.Event) -> None:
        run = self.run
        match event:
            case events.UpdateBegan():
                worker = run.workers[event.rank]
                if train := worker.work.asked.get(event.update.train_id):
                    self.pacing.note_update(worker, train, event.update)
            case events.UpdateArrived():
                worker = run.workers[event.rank]
                if train := worker.work.asked.get(event.update.train_id):  # or else it is stale
                    self.pacing.take_update(worker, train, event.update, finite=event.finite)
            case events.Merged():
                run.is_merging = False
                self._stopwatch.end_merge(run.now)
            case events.MergeDelivered():
                if stages := self._stopwatch.deliver(event.rank, event.interval, run.now):
                    self._fit_rounds(event.rank, stages)
            case events.WorkerReady():
                worker = run.workers[event.rank]
                worker.phase = Phase.IDLE
                worker.dataset_size = event.dataset_size
            case events.WorkerLost():
                worker = run.workers[event.rank]
                if worker.phase not in (Phase.WAITING, Phase.GIVEN_UP):
                    self.pacing.lose(worker, event.failure, after_sleep=event.after_sleep)
            case events.MergerPlaced():
                self._has_merger = True
            case events.ModelLoaded():
                self._load(event.progress, event.fragments)
            case events.Steered():
                self._steering = event
                run.policy = replace(run.policy, length=event.length)
                if run.has_model:
                    run.schedule.length = event.length
            case events.ModelChanged() if run.has_model and not self._is_reshaping:
                run.schedule.pause()
            case events.Reshaped():
                self._take_new_model(event.fragments)

    def _advance(self) -> None:
        """Does all that has become possible, whatever the event was."""
        run = self.run
        if self._steering:
            self._steer(self._steering)
        self._start_workers()
        if not run.has_started:
            self._start_run()
        if not run.has_started:
            return
        self._show_shortage()
        if not self._has_merger:
            self._place_merger()
        elif not run.has_model or run.needs_weights:
            self._fetch_model()
        elif run.is_merging:
            return
        elif run.schedule.is_paused and not run.open:
            self._reshape()
        elif self.pacing.prepare():
            self._train()

    # Starting.

    def _start_workers(self) -> None:
        run = self.run
        for worker in run.workers.values():
            if worker.phase is Phase.WAITING and run.is_time(worker.start_at):
                worker.phase = Phase.STARTING
                run.command(commands.StartWorker(worker.rank))

    def _start_run(self) -> None:
        """Once every rank is ready or has failed, or `node_wait` after there were enough."""
        run = self.run
        if len(run.live) < run.policy.min_nodes or not self.pacing.may_start():
            return
        wait = run.policy.node_wait
        self._start_by = min(self._start_by, run.now + wait)
        late = [worker for worker in run.workers_in(*ABSENT) if not worker.failure]
        if late and not run.is_time(self._start_by):
            return
        for worker in late:
            run.command(
                commands.Note(f"Worker {worker.rank} is not ready after {wait:g} s more. It may join later.")
            )
        run.command(commands.ShowRunning())
        run.has_started = True

    def _place_merger(self) -> None:
        if self.run.live and not self._is_placing_merger:
            self._is_placing_merger = True
            self.run.command(commands.PlaceMerger())

    def _fetch_model(self) -> None:
        run = self.run
        awaits_checkpoint = run.policy.resumes and not run.has_model
        if run.live and run.model_source is None and not awaits_checkpoint:
            run.model_source = run.live[0].rank
            run.command(commands.FetchModel(run.model_source))

    def _load(self, progress: Progress, fragments: int) -> None:
        run = self.run
        run.progress = progress.for_world(run.policy.nodes * run.policy.processes)
        if run.progress.cursors != progress.cursors and not (progress.dealt or run.policy.length.is_open):
            run.command(commands.Note(RESPLIT))
        self.data.load(progress)
        run.schedule = Schedule(run.policy.length, progress, fragments)
        run.ledger = Ledger(progress.steps, fragments, progress.behind)
        run.furthest_step = max(run.furthest_step, progress.steps)
        if run.model_source is not None:
            run.needs_weights = False
        run.has_model = True

    def _show_shortage(self) -> None:
        live, needed = len(self.run.live), self.run.policy.min_nodes
        is_short = live < needed and self.pacing.needs_quorum()
        shortage = f"Waiting for workers: {live} of {needed}." if is_short else ""
        if shortage != self._shortage:
            self._shortage = shortage
            self.run.command(commands.ShowRunning(shortage))

    # Training.

    def _train(self) -> None:
        run, pacing = self.run, self.pacing
        if pacing.may_deal():
            self._deal()
        if not run.open:
            if run.schedule.is_over and not run.evaluation:
                pacing.finish()
            return
        pacing.hurry()
        if pacing.reset_the_empty(run.open[0]):
            self._deal()
        elif pacing.may_merge(run.open[0]):
            self._merge(run.open.popleft())

    def _deal(self) -> None:
        """Asks every worker that trains for each open interval that it has not been asked for."""
        run = self.run
        all_start_afresh = not run.open
        self.pacing.plan()
        if not run.open:
            return
        self.pacing.admit(all_start_afresh=all_start_afresh)
        at_work = run.workers_in(Phase.JOINING, Phase.TRAINING, Phase.LAGGING, Phase.FINISHING)
        for opened in islice(run.open, run.schedule.lookahead):
            for worker in at_work:
                if worker.work.dealt_through < opened.interval.number:
                    self._ask(worker, opened.interval)
        if not run.is_round_open:
            run.is_round_open = True
            run.command(commands.OpenRound(run.progress.rounds, len(self._round_ranks)))

    def _ask(self, worker: Worker, interval: Interval) -> None:
        run, work = self.run, worker.work
        starts_afresh = work.dealt_through < 0
        train = Train(
            **vars(interval),
            id=next(self._train_ids),
            ranges=self.data.deal(worker, interval),
            cursors=run.cursors_of(worker.rank) if starts_afresh else None,
            lr=run.policy.lr,
            nodes=run.policy.nodes,
            careful=run.progress.rounds < run.careful_until,
        )
        work.asked[train.id] = train
        work.dealt_through = interval.number
        if worker.phase is not Phase.JOINING:
            self._round_ranks.add(worker.rank)
        run.command(commands.Send(worker.rank, train))

    def _merge(self, head: OpenInterval) -> None:
        run = self.run
        blends = self.pacing.count_steps(head)
        interval, weights = head.interval, head.contributions
        # Steps that are only taken again do not show that a fault has passed.
        is_further = run.ledger.step > run.furthest_step
        run.furthest_step = max(run.furthest_step, run.ledger.step)
        for rank in weights:
            self.data.settle(run.workers[rank])
            if is_further:
                run.workers[rank].forgive()
        self._stopwatch.begin_merge(interval, head.last_began_at, head.last_arrived_at, run.now)
        workers = len(self._round_ranks)
        updates = self._end_round(interval) if interval.ends_round else {}
        run.is_merging = True
        run.command(commands.Merge(interval, weights, blends, updates, max(workers, len(updates))))
        self.pacing.after_merge(head)

    def _end_round(self, interval: Interval) -> dict[int, list[Update]]:
        """Returns the round's updates, by rank."""
        run = self.run
        updates = {}
        for worker in run.live:
            if reported := worker.work.report(through=interval.number):
                updates[worker.rank] = reported
        self.data.end_round()
        run.change_progress(rounds=interval.round + 1, steps=run.ledger.step, behind=tuple(run.ledger.behind))
        run.is_round_open = False
        self._round_ranks = {worker.rank for worker in run.workers_in(Phase.TRAINING)} if run.open else set()
        return updates

    def _fit_rounds(self, rank: int, stages: Stages) -> None:
        training = self.run.workers_in(Phase.TRAINING)
        speeds = {worker.rank: worker.steps_per_second for worker in training if worker.steps_per_second}
        if text := self.run.schedule.fit(rank, stages, speeds):
            self.run.command(commands.Note(text, warning=False))

    # Changing.

    def _steer(self, steering: events.Steered) -> None:
        """Between two rounds, or while none can go on."""
        run = self.run
        is_stuck = bool(self._shortage) or not run.has_started
        if run.is_merging or self._is_reshaping or (run.is_round_open and not is_stuck):
            return
        if run.evaluation and run.evaluation.rank >= steering.nodes:
            return
        nodes_before = run.policy.nodes
        self._steering = None
        run.policy = replace(run.policy, nodes=steering.nodes, lr=steering.lr)
        splits_own_data = any(worker.dataset_size is None for worker in run.live)
        if splits_own_data and steering.nodes != nodes_before:
            run.command(commands.Note(RESPLIT_LIVE))
        run.progress = run.progress.for_world(steering.nodes * run.policy.processes)
        for rank in range(nodes_before, steering.nodes):
            run.workers[rank] = Worker(rank)
        if steering.nodes < nodes_before:
            self._retire(set(range(steering.nodes, nodes_before)))

    def _retire(self, ranks: set[int]) -> None:
        run = self.run
        for rank in ranks:
            self.pacing.take_back(run.workers.pop(rank))
        self._round_ranks -= ranks
        if run.model_source in ranks:
            run.model_source = None
        run.command(commands.RetireWorkers(ranks))
        check_viable(run)

    def _reshape(self) -> None:
        """Everything has been merged, so the model can be described anew."""
        run = self.run
        if not (run.evaluation or self._is_reshaping):
            self._is_reshaping = True
            run.command(
                commands.Reshape([worker.rank for worker in run.live if worker.phase not in UNTRAINED])
            )

    def _take_new_model(self, fragments: int) -> None:
        run = self.run
        self._is_reshaping = False
        run.schedule.resume(fragments)
        run.ledger = Ledger(run.ledger.step, fragments)
        for worker in run.workers.values():
            self.pacing.start_from_new_model(worker)
