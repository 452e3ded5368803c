"""The model as the coordinator knows it: names, shapes and numbers, but no code."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, TypeVar

import psutil
from torch import Tensor

from scheduler_app.engine.messages import Described
from scheduler_app.engine.rounds import Progress
from scheduler_app.errors import RunFailed
from scheduler_app.units import GIB
from scheduler_app.wire.frames import CHUNK, ProtocolError
from scheduler_app.wire.layout import FROZEN, PIECE_VALUES, TRAINABLE, Layout, TensorSpec
from scheduler_app.wire.tensors import DTYPES

MAX_EXPORTED_FROZEN_BYTES = GIB
COPIES_HELD = 3
Result = TypeVar("Result")


@dataclass(frozen=True)
class Snapshot:
    """The run after some round. No tensor of it is ever written to, so it can be saved at leisure."""

    progress: Progress
    weights: Tensor  # the trainable ones, flat, in fp32
    buffers: list[Tensor]
    momentum: Tensor | None = None


async def compute(layout: Layout, work: Callable[..., Result], *arguments: Any) -> Result:
    """Runs tensor work off the event loop, unless the model is so small that the detour costs more."""
    if (
        layout.count <= PIECE_VALUES
        and len(layout.specs) < 32
        and layout.buffer_bytes(range(len(layout.buffers))) < CHUNK
    ):
        return work(*arguments)
    return await asyncio.to_thread(work, *arguments)


def specs_of(described: list[Described]) -> list[TensorSpec]:
    return [TensorSpec(**dict(each)) for each in described]


def checked_layout(specs: list[TensorSpec]) -> Layout:
    """The layout of a node's description, unless believing it would do harm."""
    names = [name for spec in specs for name in (spec.name, *spec.aliases)]
    if len(set(names)) != len(names) or "__metadata__" in names:
        raise ProtocolError("a model with a repeated or reserved name")
    for spec in specs:
        if spec.dtype not in DTYPES or (spec.role == TRAINABLE and not DTYPES[spec.dtype].is_floating_point):
            raise ProtocolError(f"a model whose {spec.name} is {spec.dtype}")
        if math.prod(max(1, side) for side in spec.shape) >= 2**48:
            raise ProtocolError(f"a model whose {spec.name} is impossibly large")
    if not any(spec.count for spec in specs if spec.role == TRAINABLE):
        raise ProtocolError("a model with nothing to train")
    size = sum(
        4 * spec.count if spec.role == TRAINABLE else spec.nbytes for spec in specs if spec.role != FROZEN
    )
    if COPIES_HELD * size > (memory := psutil.virtual_memory().total):
        raise ProtocolError(
            f"a model that takes {COPIES_HELD * size / GIB:.1f} GiB to merge, and the coordinator has "
            f"{memory / GIB:.1f}. Freeze part of it, or coordinate from a larger machine"
        )
    return Layout(specs)


def exports_frozen(layout: Layout) -> bool:
    return sum(spec.nbytes for spec in layout.frozen) <= MAX_EXPORTED_FROZEN_BYTES


def check_same_model(layout: Layout, specs: list[TensorSpec], rank: int) -> None:
    for ours, theirs in zip_longest(layout.specs, specs):
        if ours == theirs:
            continue
        if ours and theirs and ours == replace(theirs, digest=ours.digest):
            raise RunFailed(
                "job_error",
                f"The frozen parameter {ours.name} differs on worker {rank}. Frozen weights are not sent, "
                "so make_model must build the same ones everywhere.",
            )
        raise RunFailed(
            "job_error",
            f"Worker {rank} built a model with {_shown(theirs)} where the run has {_shown(ours)}. "
            "make_model must build the same model everywhere.",
        )


def _shown(spec: TensorSpec | None) -> str:
    return f"{spec.role} {spec.name} ({spec.dtype}, {list(spec.shape)})" if spec else "no more tensors"
