"""The half of the driver that needs torch: loading the model, merging, evaluating and saving."""

import asyncio
import math
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from scheduler_app.engine.attempt import Attempt
from scheduler_app.engine.core import commands, events
from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.core.restarts import DIVERGED
from scheduler_app.engine.depots.choosing import Chooser
from scheduler_app.engine.depots.depot import Depot
from scheduler_app.engine.depots.model_on_node import ModelOnNode
from scheduler_app.engine.description import difference, lack_of_memory
from scheduler_app.engine.events import Kind
from scheduler_app.engine.policy import most_fragments
from scheduler_app.engine.reshaping import reshaped
from scheduler_app.engine.sessions.post import NotToBeHad
from scheduler_app.engine.sessions.session import Sessions, WorkerSession
from scheduler_app.engine.sessions.weights import exports_frozen, receive_first_weights
from scheduler_app.engine.shared_model import SharedModel
from scheduler_app.engine.storage.checkpoint_files import Snapshot
from scheduler_app.engine.storage.checkpoints import Pointer, restore
from scheduler_app.errors import RunFailed
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.layout import Layout
from scheduler_app.spec.methods import strategy_for

OUTLIER_FACTOR = 10
MANY_RESHAPINGS = 20


class Aggregator:
    def __init__(self, attempt: Attempt, sessions: Sessions, record_account: Callable[[], None]) -> None:
        self.attempt = attempt
        self.sessions = sessions
        self.record_account = record_account
        self.settings = attempt.assignment.settings
        self.recorder = attempt.recorder
        self.timeline = attempt.timeline
        attempt.model = SharedModel(attempt.assignment, attempt.recorder)
        self._last_weights: dict[int, int] = {}  # of the updates in the last merge
        self._reshapings = 0
        self._staged_model: str | None = None

    @property
    def model(self) -> SharedModel:
        return self.attempt.model

    # Loading.

    async def restore(self) -> None:
        assignment = self.attempt.assignment
        if not assignment.checkpoints:
            self.recorder.rewind(0, 0, 0)
            return
        restored = await asyncio.to_thread(restore, assignment.folder, assignment.checkpoints)
        progress = restored.snapshot.progress
        if not progress.world_size:  # format 1 did not count steps, and its rounds were all alike
            steps = progress.rounds * (self.settings.local_steps or 0)
            progress = progress.model_copy(update={"steps": steps})
        if shortage := lack_of_memory(restored.layout.specs, self.settings):
            raise RunFailed("system_error", shortage)
        for warning in restored.warnings:
            self.timeline.warn(f"{warning} Continuing from the one after {progress.rounds}.")
        self.recorder.rewind(progress.rounds, progress.evaluated, progress.steps)
        self.recorder.result(progress.result)
        self.recorder.account(assignment.account, progress.steps)
        layout = Layout(restored.layout.specs, most_fragments(self.settings))
        await self._load(layout, restored.snapshot, restored.pointers)
        self.attempt.tell(events.ModelLoaded(progress, len(layout.fragments)))

    async def place_merger(self) -> None:
        attempt, at_home = self.attempt, self.model
        if (live := self.sessions.live) and not attempt.run.is_all_planned:
            tensors = at_home.merger.tensors if at_home.is_loaded else live[0].state.ready.tensors
            layout = Layout(tensors, most_fragments(self.settings))
            chooser = Chooser(attempt, self.sessions, layout)
            choice = await chooser.choose(must_be_faster=self.settings.merge_on == "auto")
            if choice.text:
                self.timeline.note(choice.text, warning=choice.is_warning)
            if at_home.is_loaded:
                await at_home.checkpoints.save()
            if choice.depot:
                await self._move_to(choice.depot, layout)
        attempt.tell(events.MergerPlaced())

    async def _move_to(self, depot: Depot, layout: Layout) -> None:
        at_home = self.model
        model = self.attempt.model = ModelOnNode(self.attempt, self.sessions, depot, layout)
        self.sessions.merging_elsewhere = model
        model.node.route_all()
        if at_home.is_loaded:
            model.go_on_from(at_home)
        if at_home.is_loaded and not self.attempt.run.needs_weights:
            self.timeline.note(f"Sending the checkpoint to {depot.node}.", warning=False)
            await model.send_to_depot()

    async def _fetch_model_to_node(self, model: ModelOnNode, session: WorkerSession, layout: Layout) -> None:
        progress = (
            self.attempt.run.progress.model_copy(update={"behind": ()}) if model.is_loaded else Progress()
        )
        with suppress(NotToBeHad):  # the state hears of its loss, and asks another
            await model.fetch_from(session.post, layout, progress)
            self._compare_first_workers(layout)
            self.attempt.tell(events.ModelLoaded(progress, len(layout.fragments)))

    def fetch_model(self, session: WorkerSession) -> None:
        layout = Layout(session.state.ready.tensors, most_fragments(self.settings))
        if isinstance(self.model, ModelOnNode):
            self.attempt.tasks.start(self._fetch_model_to_node(self.model, session, layout))
            return

        async def read(reply: m.Weights) -> None:
            snapshot, frozen = await receive_first_weights(session.link, reply, layout, self.settings)
            self.attempt.account.carried("first weights", reply.size)
            if self.model.is_loaded:  # the program has loaded a checkpoint of its own, or starts anew
                progress = self.attempt.run.progress.model_copy(update={"behind": ()})
                snapshot = replace(snapshot, progress=progress)
                await self.model.reshape(layout, snapshot, self.attempt.run)
            else:
                await self._load(layout, snapshot, [])
            self.model.checkpoints.frozen = frozen
            self.model.checkpoints.offer(snapshot.progress)
            self._compare_first_workers(layout)
            self.attempt.tell(events.ModelLoaded(snapshot.progress, len(layout.fragments)))

        session.expect(m.Weights, read)
        session.outbox.put(m.SendWeights(frozen=exports_frozen(layout, self.settings)))

    async def _load(self, layout: Layout, snapshot: Snapshot, pointers: list[Pointer]) -> None:
        await self.model.load(layout, snapshot, pointers)
        self.attempt.tasks.start(self.model.checkpoints.keep_saving())

    def _compare_first_workers(self, layout: Layout) -> None:
        sessions = self.sessions.live
        for session in sessions:
            if text := difference(layout, session.state.ready.tensors, session.rank):
                raise RunFailed("job_error", text)
        if len({session.state.ready.dataset_size for session in sessions}) > 1:
            self.timeline.warn(
                "make_data's length differs between workers. A Dataset is dealt out, "
                "so return all of it on each."
            )
        devices = {session.record.environment.device for session in sessions}
        all_wait_for_the_slowest = not self.settings.round_seconds and len(layout.fragments) == 1
        if "cpu" in devices and len(devices) > 1 and all_wait_for_the_slowest:
            self.timeline.warn(
                "Some workers have no GPU, and the rest wait for them. Lower nodes, or set round-seconds."
            )

    async def reshape(self, command: commands.Reshape) -> None:
        old = self.model.merger.layout
        layout = Layout(self.model.changed_tensors, most_fragments(self.settings))
        sessions = {self.sessions[rank]: self._last_weights.get(rank, 1) for rank in command.ranks}
        if snapshot := await reshaped(
            old, await self.model.tensors(), layout, sessions, self.attempt.run.progress
        ):
            await self.model.reshape(layout, snapshot, self.attempt.run)
            self._report_reshaping(old, layout)
        for session in self.sessions.live:
            session.follow_new_model()
        self.attempt.tell(events.Reshaped(self.model.merger.versions.fragments))

    def _report_reshaping(self, old: Layout, new: Layout) -> None:
        before = [vars(spec) for spec in old.specs]
        changed = [f"{spec.name} ({spec.role})" for spec in new.specs if vars(spec) not in before]
        named = ", ".join(changed[:3]) + f" and {len(changed) - 3:,} more" * (len(changed) > 3)
        self._reshapings += 1
        if self._reshapings < MANY_RESHAPINGS:
            text = f"The model changed in training: {named}. Now {new.count:,} trainable values travel."
            self.timeline.note(text, warning=False)
        elif self._reshapings == MANY_RESHAPINGS:
            self.timeline.warn(
                f"The model keeps changing, now in {named}, and each time all its weights are sent again. "
                "If that is a cache, register it with persistent=False."
            )

    # Merging.

    async def merge(self, command: commands.Merge) -> None:
        attempt, merger, interval = self.attempt, self.model.merger, command.interval
        self._last_weights = command.weights
        contributors = {self.sessions[rank] for rank in command.weights}
        attempt.account.set_cause("merge", True)
        async with self.model.checkpoints.changing_weights():
            began = time.time()
            await merger.merge(command if self._strategy(command) == "diloco" else command.as_plain())
            self.timeline.merged(time.time() - began)
            if not math.isfinite(sum(merger.outcome.weight_squares) + sum(merger.outcome.delta_squares)):
                raise RunFailed("diverged", DIVERGED)
            if interval.ends_round:
                self._end_round(command)
        attempt.account.set_cause("merge", False)
        for session in self.sessions.values():
            session.outbox.note_merge(interval.fragments, merged_theirs=session in contributors)
        attempt.tell(events.Merged())

    def _strategy(self, merge: commands.Merge) -> str:
        if self.settings.strategy != "auto":
            return self.settings.strategy
        optimizers = self.sessions[min(merge.weights)].state.ready.optimizers
        strategy = strategy_for(optimizers)
        named = " and ".join(dict.fromkeys(optimizers))[:200] or "an unknown optimizer"
        self.timeline.warn(
            f"The strategy is {strategy}, since the workers train with {named}.", warning=False
        )
        return strategy

    def _end_round(self, merge: commands.Merge) -> None:
        outcome, progress = self.model.merger.outcome, self.attempt.run.progress
        self.model.checkpoints.offer(progress, ends_round=True)
        self.timeline.close_round(merge, progress.samples, outcome.weight_squares, outcome.delta_squares)
        self._warn_of_oddities(merge)
        self.record_account()

    def _warn_of_oddities(self, merge: commands.Merge) -> None:
        merger = self.model.merger
        for name in (merger.layout.buffers[index].name for index in merger.outcome.disputed_buffers):
            self.timeline.warn(f"Workers disagree on the buffer {name}. The one with most samples wins.")
        changes = {
            rank: change for rank, change in self.model.changes_per_step.items() if rank in merge.weights
        }
        self.model.changes_per_step.clear()
        limit = OUTLIER_FACTOR * statistics.median(changes.values()) if len(changes) >= 3 else math.inf
        for rank in (rank for rank, change in changes.items() if change > limit):
            self.timeline.warn(
                f"Worker {rank} changed the weights over {OUTLIER_FACTOR} times as much as the rest."
            )

    # Evaluating.

    def start_evaluation(self, command: commands.StartEvaluation) -> None:
        session = self.sessions[command.rank]
        results: list[dict[str, float]] = []
        if session.state.ready.evaluates:
            session.evaluate(command, results.append)
        else:
            results.append({})

        async def see_through() -> None:
            staged = None
            self.attempt.account.set_cause("evaluate", command.exact)
            if self.settings.best:  # this takes the lock on the weights before any later merge can
                staged = await self.model.checkpoints.stage_model(command.progress, exact=command.exact)
            await self.attempt.until(lambda: bool(results) or not session.is_live)
            if results:
                await self._collect_files(wait=command.exact)
            self.attempt.account.set_cause("evaluate", False)
            if results and self.attempt.run.evaluation is command:
                self._staged_model = staged
                self.attempt.tell(events.Evaluated(command.rank, results[0]))
            else:
                self.model.checkpoints.settle(staged, is_best=False)

        self.attempt.tasks.start(see_through())

    def keep_evaluation(self, command: commands.KeepEvaluation) -> None:
        metrics = self.timeline.named("eval", command.result)
        self.recorder.metrics(command.of.rounds - 1, command.of.samples, metrics)
        self.recorder.result(command.result)
        self.model.checkpoints.settle(self._staged_model, is_best=command.is_best)
        self._offer_progress()

    def keep_result(self, command: commands.KeepResult) -> None:
        """A script's own evaluation. Of several in one round, the curve keeps the last."""
        progress = self.attempt.run.progress
        number = progress.evaluated - 1
        self.recorder.event(Kind.EVALUATE, round=number, rank=command.rank, metrics=command.result)
        self.recorder.metrics(number, progress.samples, self.timeline.named("eval", command.result))
        self.recorder.result(progress.result)
        self._offer_progress()

    def _offer_progress(self) -> None:
        if self.attempt.run.may_save:
            self.model.checkpoints.offer(self.attempt.run.progress)

    async def _collect_files(self, *, wait: bool) -> None:
        writers = [session for session in self.sessions.live if session.state.ready.writes_files]
        if wait:
            await _collect(writers)
        elif not self.attempt.files.collecting.locked():
            self.attempt.tasks.start(_collect(writers))


async def _collect(sessions: list[WorkerSession]) -> None:
    """A job's files, of which a name goes to the lowest rank that has written it this time."""
    taken: set[str] = set()
    for session in sessions:
        taken |= await session.files.fetch("all", taken)
