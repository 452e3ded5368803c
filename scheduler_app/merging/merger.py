"""The run's model as it is merged: names, shapes and numbers, but no code.

Workers train from the *base*. Uncompressed, that is the merged weights themselves. Compressed, it follows
them by quantized steps, which every worker adds to its own copy, so all copies have the same bytes. The gap
between weights and base is what compression has left out so far, and goes into the next step.

Memory is one model for the weights, one more for DiLoCo's momentum, and one and a quarter for a compressed
base and its last step.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from scheduler_app.merging.arithmetic import Nesterov, merge_buffers, merge_fragment, norm_of
from scheduler_app.merging.spool import Spool
from scheduler_app.merging.terms import MergeOrder, Method
from scheduler_app.protocol.codec import Codec
from scheduler_app.protocol.frames import CHUNK
from scheduler_app.protocol.layout import PIECE_VALUES, Layout
from scheduler_app.protocol.messages import Base
from scheduler_app.protocol.tensors import bytes_of, digest_of

# Outer momentum overshoots while the model is young, so DiLoCo grows out of plain averaging.
RISING_ROUNDS = 30
Result = TypeVar("Result")

# Merging is bound by memory, and more threads would only take cores from local workers.
torch.set_num_threads(1)


@dataclass(frozen=True)
class Push:
    message: Base
    version: int
    data: list[memoryview]
    copy: Tensor | None = None  # keeps the fragment's copy in the cache while it is sent


class Tensors(Protocol):
    """What a checkpoint holds of the model."""

    @property
    def weights(self) -> Tensor: ...  # the trainable ones, flat, in fp32

    @property
    def buffers(self) -> list[Tensor]: ...

    @property
    def momentum(self) -> Tensor | None: ...


class Merger:
    def __init__(self, layout: Layout, start: Tensors, method: Method, *, is_untrained: bool) -> None:
        self.layout, self.method, self.codec = layout, method, Codec(method.compress)
        self.weights, self.buffers, self.momentum = start.weights, start.buffers, start.momentum
        self.base = self.weights.clone() if self.codec.lossy else self.weights
        count = len(layout.fragments)
        self.overlaps = count > 1
        self.versions = [0] * count  # merges of each fragment in this attempt
        self.intervals = [-1] * count  # the last that merged each
        self.merging: list[int] = []  # fragments that a thread is changing
        self.disputed_buffers: list[str] = []
        self.weight_squares, self.delta_squares = [0.0] * count, [0.0] * count
        self._is_untrained = is_untrained
        is_hashed = self.codec.lossy or (self.overlaps and self._is_untrained)
        self._digests = [
            digest_of(self.base[fragment.flat]) if is_hashed else "" for fragment in layout.fragments
        ]
        self._steps: list[list[memoryview]] = [[] for _ in range(count)]
        self._changed_buffers: list[int] = []
        self._copies: WeakValueDictionary[tuple[int, int], Tensor] = WeakValueDictionary()

    async def norm_of(self, update: Spool, fragments: list[int]) -> float:
        buffers = self.buffers if fragments[-1] + 1 == len(self.versions) else []
        return await self._compute(norm_of, update, fragments, buffers)

    async def merge(self, order: MergeOrder, updates: dict[int, Spool]) -> None:
        interval = order.interval
        self.merging = interval.fragments
        await self._compute(self._merge, order, updates)
        self.merging = []
        for fragment in () if interval.is_last else interval.fragments:
            self.versions[fragment] += 1
            self.intervals[fragment] = interval.number

    def push(self, fragment: int, held: int, *, is_first: bool, merged_yours: bool) -> Push:
        """The fewest bytes that bring a worker's fragment from version `held`, which is -1 if it has none."""
        version, is_next = self.versions[fragment], held >= 0 and held + 1 == self.versions[fragment]
        form: Literal["whole", "step", "own"] = "whole"
        weights, copy = [], None
        if is_next and self.codec.lossy:
            form, weights = "step", self._steps[fragment]
        elif is_first and self.overlaps and self._is_untrained and not version:
            form = "own"  # make_model is seeded, so the worker most likely has these very weights
        else:
            values = self.base[self.layout.fragments[fragment].flat]
            if self.overlaps:  # the next merge does not wait for this worker's link
                values = copy = self._copies.get((fragment, version), values)
                if (fragment, version) not in self._copies:
                    values = copy = self._copies[fragment, version] = values.clone()
            weights = [bytes_of(values)]
        buffers = self._changed_buffers if is_next else list(range(len(self.buffers)))
        buffers = buffers if fragment + 1 == len(self.versions) else []
        digest = self._digests[fragment] if self.codec.lossy or form == "own" else ""
        message = Base(fragment, form, buffers, digest, self.intervals[fragment], merged_yours)
        return Push(message, version, weights + [bytes_of(self.buffers[index]) for index in buffers], copy)

    def exact_bytes(self) -> list[memoryview]:
        return [bytes_of(tensor) for tensor in (self.weights, *self.buffers)]

    def _merge(self, order: MergeOrder, updates: dict[int, Spool]) -> None:
        interval = order.interval
        outer = self._outer_optimizer(interval.round)
        for fragment, blend in order.blends.items():
            if blend.factors:
                squares = merge_fragment(
                    self.weights, fragment, updates, blend, None if blend.is_plain else outer
                )
                self.weight_squares[fragment], self.delta_squares[fragment] = squares
            if self.codec.lossy and not interval.is_last:
                self._advance_base(fragment)
        if interval.ends_round:
            # Slow nodes see fewer samples; a plain mean would give each of theirs extra weight.
            shares = [weight / sum(order.weights.values()) for weight in order.weights.values()]
            changed, disputed = merge_buffers(self.buffers, list(updates.values()), shares)
            self.buffers = [changed.get(index, old) for index, old in enumerate(self.buffers)]
            self._changed_buffers = sorted(changed)
            self.disputed_buffers = [self.layout.buffers[index].name for index in disputed]
        elif len(self.versions) - 1 in order.blends:  # workers drop what a replay did to their buffers
            self._changed_buffers = list(range(len(self.buffers)))

    def _outer_optimizer(self, round: int) -> Nesterov | None:
        method = self.method
        if method.strategy != "diloco" or round < (method.outer_warmup or 0):
            return None
        if self.momentum is None:
            self.momentum = torch.zeros_like(self.weights)
        risen = (round + 1) / RISING_ROUNDS
        if method.outer_warmup is None and risen < 1:
            return Nesterov(1 + risen * (method.outer_lr - 1), risen * method.outer_momentum, self.momentum)
        return Nesterov(method.outer_lr, method.outer_momentum, self.momentum)

    def _advance_base(self, fragment: int) -> None:
        step = self._steps[fragment] = []
        for piece in self.layout.fragments[fragment].pieces:
            base = self.base[piece.flat]
            encoded = self.codec.encode(piece, self.weights[piece.flat] - base)
            base.add_(self.codec.decode(piece, encoded))
            step.append(bytes_of(encoded))
        self._digests[fragment] = digest_of(self.base[self.layout.fragments[fragment].flat])

    async def _compute(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Off the event loop, unless the model is so small that the detour costs more than the work."""
        layout = self.layout
        is_small = layout.count <= PIECE_VALUES and len(layout.specs) < 32
        if is_small and layout.buffer_bytes(range(len(layout.buffers))) < CHUNK:
            return work(*arguments)
        return await asyncio.to_thread(work, *arguments)
