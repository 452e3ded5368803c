"""The model as the coordinator knows it: names, shapes and numbers, but no code.

Workers train from the *base*. Uncompressed, that is the merged weights themselves. Compressed, it follows
them by quantized steps, which every worker adds to its own copy, so all copies have the same bytes. The gap
between weights and base is what compression has left out so far, and goes into the next step.

Memory is one model for the weights, one more for DiLoCo's momentum, and one and a quarter for a compressed
base and its last step.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from scheduler_app.engine.checkpoint_files import Snapshot
from scheduler_app.engine.link import Link
from scheduler_app.engine.merge import Nesterov, merge_buffers, merge_fragment, norm_of
from scheduler_app.engine.progress import Progress
from scheduler_app.engine.spool import Spool
from scheduler_app.engine.vocabulary import Merge, WorkerFailure
from scheduler_app.errors import RunFailed
from scheduler_app.protocol.codec import Codec
from scheduler_app.protocol.frames import CHUNK, ProtocolError
from scheduler_app.protocol.layout import BUFFER, FROZEN, PIECE_VALUES, TRAINABLE, Layout, TensorSpec
from scheduler_app.protocol.messages import Base, TensorInfo, Weights
from scheduler_app.protocol.tensors import DTYPES, bytes_of, digest_of
from scheduler_app.spec.settings import Settings
from scheduler_app.units import GIB
from scheduler_app.worker.resources import memory

MAX_EXPORTED_FROZEN_BYTES = GIB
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


class SharedModel:
    def __init__(self, layout: Layout, snapshot: Snapshot, settings: Settings) -> None:
        self.layout, self.settings, self.codec = layout, settings, Codec(settings.compress)
        self.weights, self.buffers, self.momentum = snapshot.weights, snapshot.buffers, snapshot.momentum
        self.base = self.weights.clone() if self.codec.lossy else self.weights
        count = len(layout.fragments)
        self.overlaps = count > 1
        self.versions = [0] * count  # merges of each fragment in this attempt
        self.intervals = [-1] * count  # the last that merged each
        self.merging: list[int] = []  # fragments that a thread is changing
        self.disputed_buffers: list[str] = []
        self.weight_squares, self.delta_squares = [0.0] * count, [0.0] * count
        self._is_untrained = not snapshot.progress.rounds
        is_hashed = self.codec.lossy or (self.overlaps and self._is_untrained)
        self._digests = [digest_of(self.base[each.flat]) if is_hashed else "" for each in layout.fragments]
        self._steps: list[list[memoryview]] = [[] for _ in range(count)]
        self._changed_buffers: list[int] = []
        self._copies: WeakValueDictionary[tuple[int, int], Tensor] = WeakValueDictionary()

    async def norm_of(self, update: Spool, fragments: list[int]) -> float:
        buffers = self.buffers if fragments[-1] + 1 == len(self.versions) else []
        return await self._compute(norm_of, update, fragments, buffers)

    async def merge(self, command: Merge, updates: dict[int, Spool]) -> None:
        interval = command.interval
        self.merging = interval.fragments
        await self._compute(self._merge, command, updates)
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

    def _merge(self, command: Merge, updates: dict[int, Spool]) -> None:
        interval = command.interval
        outer = self._outer_optimizer(interval.round)
        for fragment, blend in command.blends.items():
            if blend.factors:
                squares = merge_fragment(
                    self.weights, fragment, updates, blend, None if blend.is_plain else outer
                )
                self.weight_squares[fragment], self.delta_squares[fragment] = squares
            if self.codec.lossy and not interval.is_last:
                self._advance_base(fragment)
        if interval.ends_round:
            # Slow nodes see fewer samples; a plain mean would give each of theirs extra weight.
            shares = [weight / sum(command.weights.values()) for weight in command.weights.values()]
            changed, disputed = merge_buffers(self.buffers, list(updates.values()), shares)
            self.buffers = [changed.get(index, old) for index, old in enumerate(self.buffers)]
            self._changed_buffers = sorted(changed)
            self.disputed_buffers = [self.layout.buffers[index].name for index in disputed]
        elif len(self.versions) - 1 in command.blends:  # workers drop what a replay did to their buffers
            self._changed_buffers = list(range(len(self.buffers)))

    def _outer_optimizer(self, round: int) -> Nesterov | None:
        settings = self.settings
        if settings.strategy != "diloco" or round < (settings.outer_warmup or 0):
            return None
        if self.momentum is None:
            self.momentum = torch.zeros_like(self.weights)
        if settings.outer_warmup is None and (risen := (round + 1) / RISING_ROUNDS) < 1:
            return Nesterov(
                1 + risen * (settings.outer_lr - 1), risen * settings.outer_momentum, self.momentum
            )
        return Nesterov(settings.outer_lr, settings.outer_momentum, self.momentum)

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


def exports_frozen(layout: Layout, settings: Settings) -> bool:
    """A script saves its own model, so its frozen weights never travel."""
    return not settings.is_script and sum(spec.nbytes for spec in layout.frozen) <= MAX_EXPORTED_FROZEN_BYTES


async def receive_first_weights(
    link: Link, reply: Weights, layout: Layout, settings: Settings
) -> tuple[Snapshot, dict[str, Tensor]]:
    """Also returns the frozen tensors, which only an export needs."""
    weights = torch.empty(layout.count, dtype=torch.float32)
    buffers = [spec.empty() for spec in layout.buffers]
    frozen = {spec.name: spec.empty() for spec in layout.frozen} if exports_frozen(layout, settings) else {}
    targets = [weights, *buffers, *frozen.values()]
    if reply.size != sum(each.nbytes for each in targets):
        raise ProtocolError("weights of the wrong size")
    await receive_into(link, targets)
    for spec, tensor in zip(layout.trainable, layout.split(weights), strict=True):
        if not tensor.sum().isfinite():
            raise RunFailed("job_error", f"{spec.name} is not finite before any training. Check make_model.")
    return Snapshot(Progress(), weights, buffers), frozen


async def receive_into(link: Link, tensors: list[Tensor]) -> None:
    for target in map(bytes_of, tensors):
        async for chunk in link.data(len(target)):
            target[: len(chunk)] = chunk
            target = target[len(chunk) :]


def models_held(settings: Settings) -> int:
    """The coordinator's peak memory in model sizes, with room for what is in flight."""
    return 2 + (settings.strategy == "diloco") + (settings.compress != "none")


def check_description(tensors: list[TensorInfo], settings: Settings) -> None:
    """Refuses a node's description of its model if believing it would do harm."""
    specs = [TensorSpec(**vars(each)) for each in tensors]
    names = [name for spec in specs for name in (spec.name, *spec.aliases)]
    if len(set(names)) != len(names) or "__metadata__" in names:
        raise ProtocolError("a model with a repeated or reserved name")
    for spec in specs:
        if spec.dtype not in DTYPES or (
            spec.role == TRAINABLE and "float" not in spec.dtype and not spec.is_in_pairs
        ):
            raise ProtocolError(f"a model whose {spec.name} is {spec.dtype}")
        if math.prod(max(1, side) for side in spec.shape) >= 2**48:
            raise ProtocolError(f"a model whose {spec.name} is impossibly large")
    if not any(spec.count for spec in specs if spec.role == TRAINABLE):
        raise ProtocolError("a model with nothing to train")
    if shortage := lack_of_memory(specs, settings):
        raise WorkerFailure("too_large", shortage, signature="too large")


def lack_of_memory(specs: list[TensorSpec], settings: Settings) -> str | None:
    size = sum(
        4 * each.count if each.role == TRAINABLE else each.nbytes for each in specs if each.role != FROZEN
    )
    needed, (available, _) = models_held(settings) * size, memory()
    if needed <= available:
        return None
    return (
        f"The coordinator needs {needed / GIB:.1f} GiB to merge this model, and may use "
        f"{available / GIB:.1f}. Use a larger machine for it, raise its limit, or freeze part of the model."
    )


def difference(layout: Layout, tensors: list[TensorInfo], rank: int) -> str | None:
    """What sets a worker's model apart from the run's, beyond the roles and buffers that training changes."""
    ours, theirs = ({each.name: each for each in specs} for specs in (layout.specs, tensors))
    for name in ours | theirs:
        our, their = ours.get(name), theirs.get(name)
        if all(each is None or each.role == BUFFER for each in (our, their)):
            continue
        # bitsandbytes casts a frozen bias in its first batch, which a new worker has not had yet.
        if our and their and (our.role, their.role, our.shape) == (BUFFER, FROZEN, their.shape):
            continue
        if our and their and (our.dtype, our.shape, our.aliases) == (their.dtype, their.shape, their.aliases):
            if our.role != FROZEN or our.digest == their.digest:
                continue
            if their.role == FROZEN:
                return (
                    f"The frozen parameter {name} differs on worker {rank}. Frozen weights are not sent, "
                    "so make_model must build the same ones everywhere."
                )
        return (
            f"Worker {rank} built a model with {_shown(their, name)} where the run has {_shown(our, name)}. "
            "It must be the same model everywhere."
        )
    return None


def _shown(spec: TensorInfo | None, name: str) -> str:
    return f"{spec.role} {spec.name} ({spec.dtype}, {list(spec.shape)})" if spec else f"no {name}"
