"""Stands in for a Merger that runs in a depot. It knows all about the weights but their values."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from scheduler_app.engine.core.failures import MergerLost
from scheduler_app.engine.depots.depot import Depot, DepotLost
from scheduler_app.engine.depots.merging_node import MergingNode
from scheduler_app.engine.policy import most_fragments
from scheduler_app.engine.sessions.post import NotToBeHad, Posting
from scheduler_app.merging.captures import Packing
from scheduler_app.merging.journal import Entry, Journal
from scheduler_app.merging.merger import AnyMerger, Tensors
from scheduler_app.merging.orders import MergeOrder, Method
from scheduler_app.merging.versions import Parcel, Push
from scheduler_app.protocol import depot_messages as d
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.frames import Bytes, ProtocolError
from scheduler_app.protocol.layout import Layout
from scheduler_app.protocol.tensors import bytes_of


@dataclass(eq=False)
class PostedUpdate:
    posting: Posting
    fragments: list[int]
    buffers: list[int]
    taken_by: Depot | None = None


class NodeMerger(AnyMerger):
    def __init__(self, node: MergingNode, layout: Layout, method: Method, *, is_untrained: bool) -> None:
        super().__init__(layout, method, is_untrained=is_untrained)
        self.node = node
        self.packing = Packing(layout, self.codec)
        self.merges = 0
        self.at_home: Tensors | None = None  # a copy of the weights as they are now
        self._depot: Depot | None = None  # that has them
        self._journal = Journal[PostedUpdate](len(layout.fragments))
        self._packed: WeakValueDictionary[object, Parcel] = WeakValueDictionary()  # by what they hold
        self._captures: dict[bool, Capture] = {}  # of the weights as they are now, by `of_base`

    @property
    def exact_size(self) -> int:
        return self.packing.size(has_momentum=False)

    def retire(self) -> None:
        """Another has its place in the depot."""
        self.versions.is_away = True
        self._note_change()

    # Giving a depot the model. These raise DepotLost.

    async def start_from_home(self, depot: Depot) -> None:
        start = self.at_home
        assert start
        has_momentum = start.momentum is not None
        size = self.packing.size(has_momentum=has_momentum)
        try:
            parcel = await depot.upload(self.packing.parts_of(start), size)
        except NotToBeHad:
            depot.lose("it does not take the weights")
            raise DepotLost from None
        self.node.attempt.account.carried("first weights", size)
        await self._load(depot, parcel, sender=-1, has_momentum=has_momentum)

    async def start_from_worker(self, depot: Depot, posting: Posting) -> None:
        """Also raises NotToBeHad."""
        self.node.attempt.account.carried("first weights", posting.parcel.size)
        try:
            await posting.post.while_there(
                self._load(depot, depot.adopt(posting.parcel), posting.post.sender)
            )
        except NotToBeHad:
            depot.tell(d.Forget([], [posting.post.sender]))
            raise

    async def take_over(self, depot: Depot) -> None:
        """Also raises MergerLost."""
        held = await self._start_from_a_base(depot)
        if held:
            for entry in self._journal.lacking(held):
                await self._merge_in(depot, entry)
        elif self.at_home:
            await self.start_from_home(depot)
        else:
            raise MergerLost("The merging node was lost, and no worker holds its newest weights.")
        self.versions.note_new_merger()

    async def _start_from_a_base(self, depot: Depot) -> list[int] | None:
        """Returns the last interval that each fragment of it has."""
        sessions = [session for session in self.node.sessions.live if not session.deadlines.detached_for]
        for session in sorted(sessions, key=lambda session: -sum(session.outbox.confirmed_intervals)):
            if not self._journal.reaches(session.outbox.confirmed_intervals):
                continue
            with suppress(NotToBeHad):
                posting = await session.post.ask_for_start(m.SendBase(), self.exact_size)
                held = list(session.outbox.confirmed_intervals)
                if self._journal.reaches(held):
                    await self.start_from_worker(depot, posting)
                    return held
        return None

    async def _load(self, depot: Depot, parcel: Parcel, sender: int, *, has_momentum: bool = False) -> None:
        order = partial(
            d.Load,
            sender=sender,
            tensors=[vars(spec) for spec in self.tensors],
            most_fragments=most_fragments(self.node.attempt.assignment.settings),
            method=asdict(self.method),
            parcel=parcel.name,
            has_momentum=has_momentum,
        )
        await self._take_outcome(depot, depot.ask(order))
        self._depot = depot
        self._packed.clear()

    # Updates in.

    async def take_update(self, posting: Posting, fragments: list[int], buffers: list[int]) -> float:
        """Raises NotToBeHad."""
        update = PostedUpdate(posting, fragments, buffers)
        norm = await self.node.with_depot(partial(self._take, update))
        if norm is None:
            raise ProtocolError("an update that does not match its checksum")
        self._journal.note_update(posting.post.rank, fragments, update)
        return norm

    async def merge(self, order: MergeOrder) -> None:
        self.versions.begin_merge(order.interval)
        self._note_change()
        entry = self._journal.entry_for(order)
        await self.node.with_depot(partial(self._merge_in, entry=entry))
        self._journal.add(entry)
        self.versions.end_merge(order.interval)

    async def _take(self, update: PostedUpdate, depot: Depot) -> float | None:
        post, parcel = update.posting.post, update.posting.parcel
        order = partial(
            d.Take,
            sender=post.sender,
            parcel=parcel.name,
            size=parcel.size,
            fragments=update.fragments,
            buffers=update.buffers,
        )
        reposting = "" if parcel.depot == depot.number else parcel.name
        taken = await post.while_there(depot.read(depot.ask(order), d.Taken), reposting=reposting)
        update.taken_by = depot
        return taken.norm

    async def _merge_in(self, depot: Depot, entry: Entry[PostedUpdate]) -> None:
        senders = {}
        for rank, update in entry.updates.items():
            with suppress(NotToBeHad):
                norm = 0.0 if update.taken_by is depot else await self._take(update, depot)
                if norm is not None and math.isfinite(norm):
                    senders[rank] = update.posting.post.sender
        if not (order := entry.order.among(senders)):
            raise MergerLost("The merging node was lost, with updates that no other worker makes up for.")
        await self._take_outcome(
            depot, depot.ask(partial(d.Merge, order=order.as_json())), depot.timeouts.stall
        )

    async def _take_outcome(
        self, depot: Depot, answer: asyncio.Future[Any], seconds: float | None = None
    ) -> None:
        outcome = await depot.read(answer, d.Outcome, seconds)
        lengths = {
            len(figures) for figures in (outcome.digests, outcome.weight_squares, outcome.delta_squares)
        }
        buffers = range(len(self.layout.buffers))
        are_buffers_known = all(
            indices == sorted(set(indices).intersection(buffers))
            for indices in (outcome.changed_buffers, outcome.disputed_buffers)
        )
        are_squares = not any(square < 0 for square in (*outcome.weight_squares, *outcome.delta_squares))
        if lengths != {self.versions.fragments} or not (are_buffers_known and are_squares):
            depot.lose("it told of another model")
            raise DepotLost
        self.outcome = outcome

    def _note_change(self) -> None:
        self.merges += 1
        self.at_home = None
        self._captures = {}

    # Weights out.

    def push_of(self, base: m.Base) -> Push:
        fragment = self.layout.fragments[base.fragment]
        sizes = {"whole": 4 * fragment.count, "step": self.codec.total_size(fragment.pieces)}
        size = sizes.get(base.form, 0) + self.layout.buffer_bytes(base.buffers)
        content = (base.fragment, self.versions.newest[base.fragment], base.form, *base.buffers)
        return Push(base, [self._pack(content, size, vars(base))] if size else [])

    def exact_bytes(self) -> Sequence[Bytes | Parcel]:
        if self.at_home and not self.is_in_depot:
            return [bytes_of(tensor) for tensor in (self.at_home.weights, *self.at_home.buffers)]
        return [self._pack(self.merges, self.exact_size, None)]

    @property
    def is_in_depot(self) -> bool:
        return self._depot is self.node.depot and not self.node.depot.lost.is_set()

    def _pack(self, content: object, size: int, base: dict[str, Any] | None) -> Parcel:
        parcel = self._packed.get(content)
        if parcel is None or parcel.depot != self.node.depot.number:
            parcel = self._packed[content] = self.node.depot.new_parcel(size)
            self.node.depot.tell(d.Pack(parcel.name, base))
        return parcel

    def capture(self, *, of_base: bool = False) -> "Capture":
        """Of the weights as they are now. No merge may be under way."""
        of_base = of_base and self.codec.lossy
        if of_base not in self._captures:
            self._captures[of_base] = Capture(self, of_base=of_base)
        return self._captures[of_base]


class Capture:
    """A copy of the weights that waits in the depot, until it is brought home or nothing refers to it."""

    def __init__(self, merger: NodeMerger, *, of_base: bool) -> None:
        self.merger = merger
        self.layout = merger.layout
        self._of_base = of_base
        self._merges = merger.merges
        self._tensors = None if of_base else merger.at_home
        self._depot: Depot | None = None
        if not self._tensors and merger.is_in_depot:
            self._order(merger.node.depot)

    @property
    def seconds(self) -> float:
        """That the depot took to make it, once it has."""
        fields = self._answer.result() if self._depot and self._answer.done() else None
        seconds = (fields or {}).get("seconds")
        return seconds if isinstance(seconds, float) and 0 < seconds < 60 else 0.0

    async def bring_home(self) -> Tensors:
        """Raises NotToBeHad, or MergerLost."""
        self._tensors = self._tensors or await self.merger.node.with_depot(self._download)
        if self._merges == self.merger.merges and not self._of_base:
            self.merger.at_home = self._tensors
        return self._tensors

    def _order(self, depot: Depot) -> None:
        self._depot = depot
        self._parcel = depot.new_parcel(0)
        self._answer = depot.ask(partial(d.Capture, parcel=self._parcel.name, of_base=self._of_base))

    async def _download(self, depot: Depot) -> Tensors:
        if depot is not self._depot:
            if self._merges != self.merger.merges:
                raise NotToBeHad
            self._order(depot)
        captured = await depot.read(self._answer, d.Captured)
        packing = self.merger.packing
        parcel = Parcel(depot.number, self._parcel.name, packing.size(has_momentum=captured.has_momentum))
        read = partial(packing.read, has_momentum=captured.has_momentum)
        tensors = await depot.download(parcel, read, "checkpoints")
        if not await asyncio.to_thread(_is_finite, tensors):
            depot.lose("it sent weights that are not finite")
            raise DepotLost
        return tensors


def _is_finite(tensors: Tensors) -> bool:
    return all(
        torch.isfinite(values.sum()) for values in (tensors.weights, tensors.momentum) if values is not None
    )
