"""The arithmetic of a round, piece by piece, so that memory does not grow with the number of workers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from scheduler_app.engine.model import Snapshot
from scheduler_app.engine.rounds import Progress
from scheduler_app.engine.spool import Spool, new_scratch
from scheduler_app.spec.settings import Settings
from scheduler_app.wire.layout import Layout
from scheduler_app.wire.tensors import same_bytes


@dataclass(frozen=True)
class Merged:
    snapshot: Snapshot
    weight_norm: float
    delta_norm: float
    changed_buffers: list[int]
    disputed_buffers: list[str]


def norm_of(update: Spool, before: Snapshot) -> float:
    """The L2 norm of an update's change in weights. Not finite if any new value in it is not."""
    for index, buffer in update.buffers():
        if buffer.is_floating_point() or buffer.is_complex():
            new, old = _wide(buffer), _wide(before.buffers[index])
            # An attention mask may hold -inf from the start.
            if not (new.isfinite() | (new == old) | (new.isnan() & old.isnan())).all():
                return math.nan
    return math.sqrt(sum(float(values.dot(values)) for values in update.pieces(new_scratch())))


def merge(
    layout: Layout,
    before: Snapshot,
    updates: Sequence[tuple[Spool, int]],
    settings: Settings,
    progress: Progress,
) -> Merged:
    """`updates` are in rank order, each with its samples."""
    total = sum(samples for _, samples in updates)
    # Slow nodes see fewer samples; a plain mean would give each of theirs extra weight.
    shares = [samples / total for _, samples in updates]
    outer = settings.strategy == "diloco" and before.progress.rounds >= settings.outer_warmup
    weights = torch.empty_like(before.weights)
    momentum = torch.empty_like(before.weights) if outer else None
    scratch = new_scratch()
    readers = [spool.pieces(scratch) for spool, _ in updates]
    weight_square = delta_square = 0.0

    for piece in layout.pieces:
        step = next(readers[0]) * shares[0]
        for reader, share in zip(readers[1:], shares[1:], strict=True):
            step.add_(next(reader), alpha=share)
        if momentum is not None:  # Nesterov, with the mean change as the gradient
            velocity = momentum[piece.flat].copy_(step)
            if before.momentum is not None:
                velocity.add_(before.momentum[piece.flat], alpha=settings.outer_momentum)
            step.add_(velocity, alpha=settings.outer_momentum).mul_(settings.outer_lr)
        merged = torch.sub(before.weights[piece.flat], step, out=weights[piece.flat])
        weight_square += float(merged.dot(merged))
        delta_square += float(step.dot(step))

    buffers, disputed = _merge_buffers(before.buffers, [spool for spool, _ in updates], shares)
    return Merged(
        Snapshot(progress, weights, [buffers.get(i, old) for i, old in enumerate(before.buffers)], momentum),
        math.sqrt(weight_square),
        math.sqrt(delta_square),
        sorted(buffers),
        [layout.buffers[index].name for index in disputed],
    )


def _merge_buffers(
    before: list[Tensor], updates: list[Spool], shares: list[float]
) -> tuple[dict[int, Tensor], list[int]]:
    """Buffers stay out of the outer optimizer, whose momentum could drive a variance below zero."""
    readers = [(set(update.changed), update.buffers()) for update in updates]
    merged, disputed = {}, []
    for index in sorted(set().union(*(changed for changed, _ in readers))):
        old = before[index]
        values = (next(reader)[1] if index in changed else old for changed, reader in readers)
        if old.is_floating_point() or old.is_complex():
            mean = torch.zeros_like(_wide(old))
            for value, share in zip(values, shares, strict=True):
                mean.add_(_wide(value), alpha=share)
            merged[index] = mean.to(old.dtype)
        elif old.ndim == 0 and old.dtype != torch.bool:  # a counter, such as BatchNorm's
            merged[index] = max(values, key=int)
        else:
            heaviest, chosen, agreed = -1.0, None, True
            for value, share in zip(values, shares, strict=True):
                agreed = agreed and (chosen is None or same_bytes(chosen, value))
                if share > heaviest:
                    heaviest, chosen = share, value
            assert chosen is not None
            merged[index] = chosen
            disputed += [] if agreed else [index]
    return merged, disputed


def _wide(buffer: Tensor) -> Tensor:
    return buffer if buffer.dtype.itemsize >= 4 else buffer.float()
