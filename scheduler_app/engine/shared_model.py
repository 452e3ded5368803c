"""The run's model on the coordinator: its Merger, its checkpoints, and what workers say of it."""

import asyncio

from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.core.situation import Situation
from scheduler_app.engine.description import check_description, difference
from scheduler_app.engine.ports import Assignment, Recorder
from scheduler_app.engine.storage.checkpoint_files import Snapshot
from scheduler_app.engine.storage.checkpoints import Checkpoints, Pointer
from scheduler_app.merging.merger import AnyMerger, Merger, Tensors
from scheduler_app.merging.orders import Method
from scheduler_app.protocol.frames import ProtocolError
from scheduler_app.protocol.layout import Layout
from scheduler_app.protocol.messages import TensorInfo
from scheduler_app.spec.methods import merging_values


class SharedModel:
    merger: AnyMerger
    checkpoints: Checkpoints

    def __init__(self, assignment: Assignment, recorder: Recorder) -> None:
        self.assignment = assignment
        self.settings = assignment.settings
        self.recorder = recorder
        self.is_loaded = False
        self.changed_tensors: list[TensorInfo] = []  # as a worker has last described them
        self.changes_per_step: dict[int, float] = {}  # by rank, in this round

    @property
    def method(self) -> Method:
        return Method.of(merging_values(self.settings))

    @property
    def merger_at_home(self) -> Merger:
        assert isinstance(self.merger, Merger)
        return self.merger

    async def tensors(self) -> Tensors:
        return self.merger_at_home

    async def load(self, layout: Layout, snapshot: Snapshot, pointers: list[Pointer]) -> None:
        self.merger = await self._merger_for(layout, snapshot)
        self.checkpoints = Checkpoints(self.assignment, self.merger, pointers, self.recorder)
        self.is_loaded = True

    async def reshape(self, layout: Layout, snapshot: Snapshot, run: Situation) -> None:
        old = self.merger_at_home
        async with self.checkpoints.changing_weights():
            self.merger = await self._merger_for(layout, snapshot)
            self.checkpoints.model = self.merger
            self.checkpoints.offer(run.progress, ends_round=True)
        old.close()

    # Where a node merges, these three have work to do (depots/model_on_node.py).

    async def come_home(self) -> None:
        """Called as the run ends, while its workers are still there."""

    def check_is_home(self) -> None:
        """Raises MergerLost unless the weights are here as they are now."""

    def is_merged_on(self, node: str) -> bool:
        return False

    async def close(self) -> None:
        if self.is_loaded:
            self.merger_at_home.close()
            await self.checkpoints.save()

    def check(self, rank: int, tensors: list[TensorInfo]) -> None:
        """Raises WorkerFailure, since a replacement that builds another model must not end a healthy run."""
        check_description(tensors, self.settings)
        if self.is_loaded and (text := difference(self.merger.layout, tensors, rank)):
            raise WorkerFailure("wrong_model", text, signature="wrong model")

    def note_change(self, tensors: list[TensorInfo]) -> None:
        check_description(tensors, self.settings)
        frozen = [vars(spec) for spec in self.merger.layout.frozen]
        if any(tensor.role == "frozen" and vars(tensor) not in frozen for tensor in tensors):
            raise ProtocolError("a model with other frozen weights")
        self.changed_tensors = tensors

    async def _merger_for(self, layout: Layout, snapshot: Snapshot) -> Merger:
        method = self.method
        is_untrained = not snapshot.progress.rounds
        folder = self.assignment.folder
        return await asyncio.to_thread(Merger, layout, snapshot, method, folder, is_untrained=is_untrained)
