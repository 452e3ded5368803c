"""The run's model as it is merged: names, shapes and numbers, but no code.

Updates go in, and bases and checkpoints come out. It knows no driver, session or Django, so a node can run
it.

Workers train from the *base*. Uncompressed, that is the merged weights themselves. Compressed, it follows
them by quantized steps, which every worker adds to its own copy, so all copies have the same bytes. The gap
between weights and base is what compression has left out so far, and goes into the next step.

Memory is one model for the weights, one more for DiLoCo's momentum, and one and a quarter for a compressed
base and its last step.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from scheduler_app.merging.arithmetic import Nesterov, merge_buffers, merge_fragment, norm_of
from scheduler_app.merging.orders import MergeOrder, Method
from scheduler_app.merging.spool import Spool
from scheduler_app.merging.versions import Parcel, Push, Versions
from scheduler_app.protocol.codec import Codec, update_size
from scheduler_app.protocol.depot_messages import Outcome
from scheduler_app.protocol.frames import CHUNK, Bytes
from scheduler_app.protocol.layout import PIECE_VALUES, Layout, TensorSpec
from scheduler_app.protocol.messages import Base, Interval
from scheduler_app.protocol.tensors import bytes_of, digest_of

Result = TypeVar("Result")

# Merging is bound by memory, and more threads would only take cores from local workers.
torch.set_num_threads(1)


class Tensors(Protocol):
    """What a checkpoint holds of the model."""

    @property
    def weights(self) -> Tensor: ...  # the trainable ones, flat, in fp32

    @property
    def buffers(self) -> list[Tensor]: ...

    @property
    def momentum(self) -> Tensor | None: ...


class AnyMerger(ABC):
    """What a Merger shares with the coordinator's stand-in for one on a node: all that needs no weights."""

    outcome: Outcome

    def __init__(self, layout: Layout, method: Method, *, is_untrained: bool) -> None:
        self.layout = layout
        self.method = method
        self.codec = Codec(method.compress)
        self.versions = Versions(len(layout.fragments), is_lossy=self.codec.lossy, is_untrained=is_untrained)

    @property
    def tensors(self) -> list[TensorSpec]:
        return self.layout.specs

    def update_size(self, fragments: Iterable[int], buffers: Sequence[int]) -> int:
        return update_size(self.layout, self.codec, fragments, buffers)

    def push(self, fragment: int, held: int, *, is_first: bool, merged_yours: bool) -> Push:
        """The fewest bytes that bring a worker's fragment up to date from version `held`."""
        form = self.versions.form_for(fragment, held, is_first=is_first)
        buffers: list[int] = []
        if self._is_last(fragment):
            is_next = self.versions.is_next(fragment, held)
            buffers = self.outcome.changed_buffers if is_next else list(range(len(self.layout.buffers)))
        digest = self.outcome.digests[fragment] if self.codec.lossy or form == "own" else ""
        interval = self.versions.intervals[fragment]
        return self.push_of(Base(fragment, form, buffers, digest, interval, merged_yours))

    @abstractmethod
    def push_of(self, base: Base) -> Push: ...

    @abstractmethod
    def exact_bytes(self) -> Sequence[Bytes | Parcel]: ...

    @abstractmethod
    async def merge(self, order: MergeOrder) -> None: ...

    def _is_last(self, fragment: int) -> bool:
        """Buffers travel with that one."""
        return fragment + 1 == self.versions.fragments


class Merger(AnyMerger):
    def __init__(
        self, layout: Layout, start: Tensors, method: Method, folder: Path, *, is_untrained: bool
    ) -> None:
        """Updates wait for their merge in `folder`."""
        super().__init__(layout, method, is_untrained=is_untrained)
        self.folder = folder
        self.weights = start.weights
        self.buffers = start.buffers
        self.momentum = start.momentum
        self.base = self.weights.clone() if self.codec.lossy else self.weights
        count = len(layout.fragments)
        is_hashed = self.codec.lossy or (self.versions.overlaps and is_untrained)
        digests = [digest_of(self.base[fragment.flat]) if is_hashed else "" for fragment in layout.fragments]
        self.outcome = Outcome(digests, [0.0] * count, [0.0] * count, [], [])
        self._spools: dict[int, Spool] = {}  # by rank
        self._steps: list[list[Bytes]] = [[] for _ in range(count)]  # the base's last, encoded
        self._copies: WeakValueDictionary[tuple[int, int], Tensor] = WeakValueDictionary()

    def close(self) -> None:
        """An update that is still arriving keeps its file until it has."""
        self._spools.clear()

    def forget_updates(self, rank: int) -> None:
        self._spools.pop(rank, None)

    # Updates in.

    async def take_update(
        self, rank: int, chunks: AsyncIterator[bytes], fragments: list[int], buffers: list[int]
    ) -> float:
        """Keeps it for the next merge of those fragments. Returns its norm, which may not be finite."""
        if rank not in self._spools:
            self._spools[rank] = Spool(self.folder, self.layout, self.codec)
        spool = self._spools[rank]
        await spool.fill(chunks, fragments, buffers)
        old_buffers = self.buffers if self._is_last(fragments[-1]) else []
        return await self.compute(norm_of, spool, fragments, old_buffers)

    async def merge(self, order: MergeOrder) -> None:
        self.versions.begin_merge(order.interval)
        await self.compute(self._merge, order, {rank: self._spools[rank] for rank in order.weights})
        self.versions.end_merge(order.interval)

    # Weights out. A checkpoint is made of `weights`, `buffers` and `momentum`.

    def push_of(self, base: Base) -> Push:
        whole = self._whole(base.fragment) if base.form == "whole" else None
        return Push(base, self.data_of(base), whole)

    def data_of(self, base: Base) -> list[Bytes]:
        data = list(self._steps[base.fragment]) if base.form == "step" else []
        if base.form == "whole":
            data.append(bytes_of(self._whole(base.fragment)))
        return data + [bytes_of(self.buffers[index]) for index in base.buffers]

    def exact_bytes(self) -> list[memoryview]:
        return [bytes_of(tensor) for tensor in (self.weights, *self.buffers)]

    def _whole(self, fragment: int) -> Tensor:
        """With overlap it is a copy, since the next merge does not wait for a worker's link."""
        values = self.base[self.layout.fragments[fragment].flat]
        if not self.versions.overlaps:
            return values
        key = (fragment, self.versions.newest[fragment])
        copy = self._copies.get(key)
        if copy is None:
            copy = self._copies[key] = values.clone()
        return copy

    def _merge(self, order: MergeOrder, updates: dict[int, Spool]) -> None:
        interval, outcome = order.interval, self.outcome
        for fragment, blend in order.blends.items():
            if blend.factors:
                outer = None if blend.is_plain else self._outer_optimizer(interval)
                squares = merge_fragment(self.weights, fragment, updates, blend, outer)
                outcome.weight_squares[fragment], outcome.delta_squares[fragment] = squares
            if self.codec.lossy and not interval.is_last:
                self._advance_base(fragment)
        if interval.ends_round:
            # Slow nodes see fewer samples; a plain mean would give each of theirs extra weight.
            shares = [weight / sum(order.weights.values()) for weight in order.weights.values()]
            changed, disputed = merge_buffers(self.buffers, list(updates.values()), shares)
            self.buffers = [changed.get(index, old) for index, old in enumerate(self.buffers)]
            outcome.changed_buffers = sorted(changed)
            outcome.disputed_buffers = disputed
        elif any(map(self._is_last, order.blends)):  # workers drop what a replay did to their buffers
            outcome.changed_buffers = list(range(len(self.buffers)))

    def _outer_optimizer(self, interval: Interval) -> Nesterov | None:
        outer_step = self.method.outer_step(interval.round, interval.end, interval.share_left)
        if not outer_step:
            self.momentum = None  # so the last checkpoint is home sooner
            return None
        if self.momentum is None:
            self.momentum = torch.zeros_like(self.weights)
        return Nesterov(*outer_step, self.momentum)

    def _advance_base(self, fragment: int) -> None:
        step = self._steps[fragment] = []
        for piece in self.layout.fragments[fragment].pieces:
            base = self.base[piece.flat]
            encoded = self.codec.encode(piece, self.weights[piece.flat] - base)
            base.add_(self.codec.decode(piece, encoded))
            step.append(bytes_of(encoded))
        self.outcome.digests[fragment] = digest_of(self.base[self.layout.fragments[fragment].flat])

    async def compute(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Off the event loop, unless the model is so small that the detour costs more than the work."""
        layout = self.layout
        is_small = layout.count <= PIECE_VALUES and len(layout.specs) < 32
        if is_small and layout.buffer_bytes(range(len(layout.buffers))) < CHUNK:
            return work(*arguments)
        return await asyncio.to_thread(work, *arguments)
