"""The half of the driver that needs torch: loading the model, merging, evaluating and saving."""

import asyncio
import math
import statistics
import time
from dataclasses import fields
from typing import TYPE_CHECKING

from scheduler_app.engine.core import vocabulary as v
from scheduler_app.engine.core.state import DIVERGED
from scheduler_app.engine.description import check_description, difference, lack_of_memory
from scheduler_app.engine.events import Kind
from scheduler_app.engine.reshaping import reshaped
from scheduler_app.engine.sessions.session import WorkerSession
from scheduler_app.engine.sessions.weights import exports_frozen, receive_first_weights
from scheduler_app.engine.storage.checkpoint_files import Snapshot
from scheduler_app.engine.storage.checkpoints import Checkpoints, Pointer, restore
from scheduler_app.engine.terms import most_fragments
from scheduler_app.errors import RunFailed
from scheduler_app.merging.merger import Merger
from scheduler_app.merging.spool import Spool
from scheduler_app.merging.terms import Method
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.frames import ProtocolError
from scheduler_app.protocol.layout import Layout

if TYPE_CHECKING:
    from scheduler_app.engine.driver import Driver

OUTLIER_FACTOR = 10
MANY_RESHAPINGS = 20


class Aggregator:
    model: Merger
    checkpoints: Checkpoints

    def __init__(self, driver: "Driver") -> None:
        self.driver, self.assignment, self.settings = driver, driver.assignment, driver.assignment.settings
        self.recorder, self.timeline = driver.recorder, driver.timeline
        self.has_model = False
        self.changes_per_step: dict[int, float] = {}  # by rank, in this round
        self._spools: dict[int, Spool] = {}
        self._last_weights: dict[int, int] = {}  # of the updates in the last merge
        self._new_tensors: list[m.TensorInfo] = []
        self._reshapings = 0
        self._staged_model: str | None = None

    async def close(self) -> None:
        for spool in self._spools.values():
            spool.close()
        if self.has_model:
            await self.checkpoints.save()

    def spool_of(self, rank: int) -> Spool:
        if rank not in self._spools:
            self._spools[rank] = Spool(self.assignment.folder, self.model.layout, self.model.codec)
        return self._spools[rank]

    # Loading.

    def check_model(self, rank: int, tensors: list[m.TensorInfo]) -> None:
        """Raises WorkerFailure, since a replacement that builds another model must not end a healthy run."""
        check_description(tensors, self.settings)
        if self.has_model and (text := difference(self.model.layout, tensors, rank)):
            raise v.WorkerFailure("wrong_model", text, signature="wrong model")

    async def restore(self) -> None:
        if not self.assignment.checkpoints:
            return self.recorder.rewind(0, 0, 0)
        restored = await asyncio.to_thread(restore, self.assignment.folder, self.assignment.checkpoints)
        progress = restored.snapshot.progress
        if not progress.world_size:  # format 1 did not count steps, and its rounds were all alike
            progress = progress.model_copy(
                update={"steps": progress.rounds * (self.settings.local_steps or 0)}
            )
        if shortage := lack_of_memory(restored.layout.specs, self.settings):
            raise RunFailed("system_error", shortage)
        for warning in restored.warnings:
            self.timeline.warn(f"{warning} Continuing from the one after {progress.rounds}.")
        self.recorder.rewind(progress.rounds, progress.evaluated, progress.steps)
        self.recorder.result(progress.result)
        self.recorder.account(self.assignment.account, progress.steps)
        layout = Layout(restored.layout.specs, most_fragments(self.settings))
        await self._take_model(layout, restored.snapshot, restored.pointers)
        return self.driver.handle(v.ModelLoaded(progress, len(layout.fragments)))

    def fetch_model(self, session: WorkerSession) -> None:
        layout = Layout(session.ready.tensors, most_fragments(self.settings))

        async def read(reply: m.Weights) -> None:
            snapshot, frozen = await receive_first_weights(session.link, reply, layout, self.settings)
            self.driver.account.carried("first weights", reply.size)
            await self._take_model(layout, snapshot, [])
            self.checkpoints.frozen = frozen
            self.checkpoints.offer(snapshot.progress)
            self._compare_first_workers()
            self.driver.handle(v.ModelLoaded(snapshot.progress, len(layout.fragments)))

        session.expect(m.Weights, read)
        session.outbox.put(m.SendWeights(frozen=exports_frozen(layout, self.settings)))

    async def _take_model(self, layout: Layout, snapshot: Snapshot, pointers: list[Pointer]) -> None:
        self.model = await self._merger_for(layout, snapshot)
        self.checkpoints = Checkpoints(self.assignment, self.model, pointers, self.recorder)
        self.has_model = True
        self.driver.tasks.start(self.checkpoints.keep_saving())

    async def _merger_for(self, layout: Layout, snapshot: Snapshot) -> Merger:
        method = Method(**{field.name: getattr(self.settings, field.name) for field in fields(Method)})
        is_untrained = not snapshot.progress.rounds
        return await asyncio.to_thread(Merger, layout, snapshot, method, is_untrained=is_untrained)

    def _compare_first_workers(self) -> None:
        sessions = self.driver.live_sessions
        for session in sessions:
            if text := difference(self.model.layout, session.ready.tensors, session.rank):
                raise RunFailed("job_error", text)
        if len({session.ready.dataset_size for session in sessions}) > 1:
            self.timeline.warn(
                "make_data's length differs between workers. A Dataset is dealt out, "
                "so return all of it on each."
            )
        devices = {session.environment.device for session in sessions}
        if "cpu" in devices and len(devices) > 1 and not (self.settings.round_seconds or self.model.overlaps):
            self.timeline.warn(
                "Some workers have no GPU, and the rest wait for them. Lower nodes, or set round-seconds."
            )

    def note_change(self, tensors: list[m.TensorInfo]) -> None:
        check_description(tensors, self.settings)
        frozen = [vars(spec) for spec in self.model.layout.frozen]
        if any(tensor.role == "frozen" and vars(tensor) not in frozen for tensor in tensors):
            raise ProtocolError("a model with other frozen weights")
        self._new_tensors = tensors

    async def reshape(self, command: v.Reshape) -> None:
        driver, old = self.driver, self.model.layout
        layout = Layout(self._new_tensors, most_fragments(self.settings))
        sessions = {driver.sessions[rank]: self._last_weights.get(rank, 1) for rank in command.ranks}
        if snapshot := await reshaped(self.model, layout, sessions, driver.state.progress):
            async with self.checkpoints.changing_weights():
                model = await self._merger_for(layout, snapshot)
                self.model = self.checkpoints.model = model
                self.checkpoints.offer(driver.state.progress, ends_round=True)
            while self._spools:
                self._spools.popitem()[1].close()
            self._report_reshaping(old, layout)
        for session in driver.live_sessions:
            session.describe_model(anew=True)
        driver.handle(v.Reshaped(len(self.model.layout.fragments)))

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

    async def merge(self, command: v.Merge) -> None:
        interval, model, self._last_weights = command.interval, self.model, command.weights
        contributors = {self.driver.sessions[rank] for rank in command.weights}
        updates = {rank: self.spool_of(rank) for rank in command.weights}
        self.driver.account.set_cause("merge", True)
        async with self.checkpoints.changing_weights():
            began = time.time()
            await model.merge(command, updates)
            self.timeline.merged(time.time() - began)
            if not math.isfinite(sum(model.weight_squares) + sum(model.delta_squares)):
                raise RunFailed("diverged", DIVERGED)
            if interval.ends_round:
                progress = self.driver.state.progress
                self.checkpoints.offer(progress, ends_round=True)
                self.timeline.close_round(
                    command, progress.samples, model.weight_squares, model.delta_squares
                )
                self._warn_of_oddities(command)
                self.driver.record_account()
        self.driver.account.set_cause("merge", False)
        for session in self.driver.sessions.values():
            session.outbox.note_merge(interval.fragments, merged_theirs=session in contributors)
        self.driver.handle(v.Merged())

    def _warn_of_oddities(self, merge: v.Merge) -> None:
        for name in self.model.disputed_buffers:
            self.timeline.warn(f"Workers disagree on the buffer {name}. The one with most samples wins.")
        changes = {rank: change for rank, change in self.changes_per_step.items() if rank in merge.weights}
        self.changes_per_step.clear()
        limit = OUTLIER_FACTOR * statistics.median(changes.values()) if len(changes) >= 3 else math.inf
        for rank in (rank for rank, change in changes.items() if change > limit):
            self.timeline.warn(
                f"Worker {rank} changed the weights over {OUTLIER_FACTOR} times as much as the rest."
            )

    # Evaluating.

    def start_evaluation(self, command: v.StartEvaluation) -> None:
        session, results = self.driver.sessions[command.rank], list[dict[str, float]]()
        if session.ready.evaluates:
            session.evaluate(command, results.append)
        else:
            results.append({})

        async def see_through() -> None:
            staged = None
            self.driver.account.set_cause("evaluate", command.exact)
            if self.settings.best:  # this takes the lock on the weights before any later merge can
                staged = await self.checkpoints.stage_model(command.progress, exact=command.exact)
            await self.driver.until(lambda: bool(results) or not session.is_live)
            if results:
                await self._collect_files(wait=command.exact)
            self.driver.account.set_cause("evaluate", False)
            if results and self.driver.state.evaluation is command:
                self._staged_model = staged
                self.driver.handle(v.Evaluated(command.rank, results[0]))
            else:
                self.checkpoints.settle(staged, is_best=False)

        self.driver.tasks.start(see_through())

    def keep_evaluation(self, command: v.KeepEvaluation) -> None:
        metrics = self.timeline.named("eval", command.result)
        self.recorder.metrics(command.of.rounds - 1, command.of.samples, metrics)
        self.recorder.result(command.result)
        self.checkpoints.settle(self._staged_model, is_best=command.is_best)
        self._offer_progress()

    def keep_result(self, command: v.KeepResult) -> None:
        """A script's own evaluation. Of several in one round, the curve keeps the last."""
        progress = self.driver.state.progress
        number = progress.evaluated - 1
        self.recorder.event(Kind.EVALUATE, round=number, rank=command.rank, metrics=command.result)
        self.recorder.metrics(number, progress.samples, self.timeline.named("eval", command.result))
        self.recorder.result(progress.result)
        self._offer_progress()

    def _offer_progress(self) -> None:
        """During a merge the progress is ahead of the weights. The round's end then offers it."""
        if not self.driver.state.merging:
            self.checkpoints.offer(self.driver.state.progress)

    async def _collect_files(self, *, wait: bool) -> None:
        files, sessions = self.driver.files, self.driver.live_sessions
        writers = [session for session in sessions if session.ready.writes_files]
        if wait:
            await files.collect(writers)
        elif not files.collecting.locked():
            self.driver.tasks.start(files.collect(writers))
