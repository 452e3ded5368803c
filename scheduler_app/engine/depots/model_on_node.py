"""The run's model, where a node merges it."""

import math
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch import Tensor

from scheduler_app.engine.attempt import Attempt
from scheduler_app.engine.core.failures import MergerLost
from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.core.situation import Situation
from scheduler_app.engine.depots.depot import Depot, DepotLost
from scheduler_app.engine.depots.homecoming import LOST, Homecoming, PostedState
from scheduler_app.engine.depots.merging_node import MergingNode
from scheduler_app.engine.depots.node_merger import NodeMerger
from scheduler_app.engine.reshaping import fetch_tensors
from scheduler_app.engine.sessions.post import NotToBeHad, Post, Posting
from scheduler_app.engine.sessions.session import Sessions
from scheduler_app.engine.sessions.weights import exports_frozen
from scheduler_app.engine.shared_model import SharedModel
from scheduler_app.engine.storage.checkpoint_files import Snapshot
from scheduler_app.engine.storage.restore_points import KeptState
from scheduler_app.errors import RunFailed
from scheduler_app.merging.captures import Filler
from scheduler_app.merging.merger import Tensors
from scheduler_app.merging.versions import Parcel
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.frames import Bytes
from scheduler_app.protocol.layout import Layout, TensorSpec


class ModelOnNode(SharedModel):
    merger: NodeMerger
    checkpoints: Homecoming

    def __init__(self, attempt: Attempt, sessions: Sessions, depot: Depot, layout: Layout) -> None:
        super().__init__(attempt.assignment, attempt.recorder)
        self.attempt = attempt
        self.node = MergingNode(attempt, sessions, depot, layout)
        self._has_weights = False  # in the depot
        attempt.tasks.start(self.node.keep_replacing(self._note_loss, self._take_over))

    # Loading.

    def go_on_from(self, at_home: SharedModel) -> None:
        """From the checkpoint that has been loaded there. It goes to the depot with `send_to_depot`."""
        merger = self._new_merger(at_home.merger.layout, self.attempt.run.progress)
        merger.at_home = at_home.merger_at_home
        self._use(merger, at_home.checkpoints.pointers)
        at_home.checkpoints.model = merger  # Their task idles on, and must not hold the old one's memory.

    async def send_to_depot(self) -> None:
        await self.node.with_depot(self.merger.start_from_home)
        self._has_weights = True

    async def fetch_from(self, post: Post, layout: Layout, progress: Progress) -> None:
        """A worker's weights go straight to the depot. Raises NotToBeHad if that worker is lost."""
        merger = self._new_merger(layout, progress)
        frozen = layout.frozen if exports_frozen(layout, self.settings) else []
        size = merger.exact_size + sum(spec.nbytes for spec in frozen)

        async def start(depot: Depot) -> Posting:
            posting = await post.ask_for_start(m.SendWeights(frozen=bool(frozen)), size)
            await merger.start_from_worker(depot, posting)
            return posting

        async def bring_frozen_home() -> dict[str, Tensor]:
            with suppress(*LOST):
                read = partial(_read_frozen, frozen)
                return await depot.download(parcel, read, "checkpoints", merger.exact_size)
            return await self._frozen_from_a_worker(frozen)

        parcel, depot = (await self.node.with_depot(start)).parcel, self.node.depot
        if not math.isfinite(sum(merger.outcome.weight_squares)):
            raise RunFailed("job_error", "The weights are not finite before any training. Check make_model.")
        self._use(merger, [])
        self._has_weights = True
        self.checkpoints.drop_state()
        self.checkpoints.bring_frozen_home = bring_frozen_home if frozen else None
        self.checkpoints.offer(progress, ends_round=True)

    async def _frozen_from_a_worker(self, frozen: list[TensorSpec]) -> dict[str, Tensor]:
        """Empty if none is there, and then the next checkpoint asks again."""
        for session in self.node.sessions.live:
            if tensors := await fetch_tensors(session, frozen):
                return {spec.name: tensor for spec, tensor in zip(frozen, tensors, strict=True)}
        self.attempt.timeline.warn(
            "The frozen weights were lost with their machine, so `export` may lack them."
        )
        return {}

    async def reshape(self, layout: Layout, snapshot: Snapshot, run: Situation) -> None:
        async with self.checkpoints.changing_weights():
            self.merger.retire()
            self._has_weights = False
            merger = self._new_merger(layout, snapshot.progress)
            merger.at_home = snapshot
            self._use(merger, [])
            self.checkpoints.offer(run.progress, ends_round=True)
            if not self._is_training_over:
                await self.send_to_depot()

    async def tensors(self) -> Tensors:
        try:
            return await self.merger.capture().bring_home()
        except NotToBeHad:
            raise MergerLost(
                f"{self.node.depot.node} does not give the weights.", may_use_node=False
            ) from None

    def _new_merger(self, layout: Layout, progress: Progress) -> NodeMerger:
        return NodeMerger(self.node, layout, self.method, is_untrained=not progress.rounds)

    def _use(self, merger: NodeMerger, pointers: list[dict[str, object]]) -> None:
        self.merger = merger
        self.node.layout = merger.layout
        self.node.route_all()
        if self.is_loaded:
            self.checkpoints.model = merger
            return
        self.checkpoints = Homecoming(self.attempt, merger, pointers)
        self.is_loaded = True
        self.attempt.tasks.start(self.checkpoints.keep_saving())

    # Ending.

    async def come_home(self) -> None:
        if self.is_loaded:
            await self.checkpoints.save()

    def check_is_home(self) -> None:
        if self.is_loaded and not self.merger.at_home:
            raise MergerLost(f"{self.node.depot.node} was lost before the last checkpoint had come home.")

    async def close(self) -> None:
        try:
            await self.come_home()
        finally:
            await self.node.close()

    def is_merged_on(self, node: str) -> bool:
        return self.node.depot.node == node and not self.node.depot.lost.is_set()

    # When the depot is lost.

    @property
    def _is_training_over(self) -> bool:
        run = self.attempt.run
        return run.is_all_planned and not (run.open or run.is_merging)

    def _note_loss(self) -> bool:
        """Whether another is needed."""
        if not self.is_loaded:
            return True
        self.merger.versions.is_away = self._has_weights
        return not (self._is_training_over and self.merger.at_home)

    async def _take_over(self, depot: Depot) -> None:
        """Otherwise whatever was loading it begins again."""
        if self._has_weights:
            await self.merger.take_over(depot)

    # For the sessions.

    def route(self, post: Post) -> None:
        self.node.route(post)

    async def take_update(self, posting: Posting, fragments: list[int], buffers: list[int]) -> float:
        return await self.merger.take_update(posting, fragments, buffers)

    async def take_state(
        self, posting: Posting, kept: m.Kept, name: str, *, at_once: bool, only_extends: bool
    ) -> bool:
        checkpoints, depot, parcel = self.checkpoints, self.node.depot, posting.parcel
        path = checkpoints.new_name("state", "bin")
        received: list[KeptState] = []

        async def bring_home() -> KeptState:
            if parcel.depot != depot.number:
                raise DepotLost
            if not received:  # it is saved again with each result that its script logs
                receive = partial(KeptState.receive, checkpoints.folder, path, name, kept)
                state = await posting.post.unless_cut_short(parcel, depot.download(parcel, receive, "state"))
                received.append(replace(state, only_extends=only_extends))
            return received[0]

        depot.adopt(parcel)
        progress, awaits_files = self.attempt.run.progress, posting.post.rank == 0
        if not at_once:
            checkpoints.offer_posted_state(PostedState(path, bring_home), progress, awaits_files=awaits_files)
            return False
        with suppress(*LOST):
            checkpoints.offer_state(await bring_home(), self.attempt.run.progress, awaits_files=awaits_files)
        return bool(received)

    async def exact_bytes_again(self) -> Sequence[Bytes | Parcel]:
        async def pack(_: Depot) -> Sequence[Bytes | Parcel]:
            return self.merger.exact_bytes()

        is_final = self._is_training_over and self.merger.at_home
        return self.merger.exact_bytes() if is_final else await self.node.with_depot(pack)

    def note_cut_off(self, rank: int, notice: m.CutOff) -> None:
        self.attempt.tasks.start(self.node.note_cut_off(rank, notice))

    @property
    def seconds_between_checkpoints(self) -> float:
        return self.checkpoints.seconds_between


async def _read_frozen(specs: list[TensorSpec], chunks: AsyncIterator[bytes]) -> dict[str, Tensor]:
    filler = Filler(chunks)
    return {spec.name: await filler.fill(spec.empty()) for spec in specs}
