"""The arithmetic of a merge, in place and piece by piece, so that it needs no second copy of the model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from scheduler_app.merging.orders import Blend
from scheduler_app.merging.spool import Spool, new_scratch
from scheduler_app.protocol.tensors import same_bytes


@dataclass(frozen=True)
class Nesterov:
    """DiLoCo's outer optimizer, which takes the workers' mean change for a gradient."""

    rate: float
    momentum: float
    velocity: Tensor  # flat, like the weights

    def step(self, change: Tensor, where: slice, share_of_round: float) -> None:
        """Turns the mean change into the step. Part of a round gets as much of the momentum."""
        velocity, momentum = self.velocity[where], self.momentum
        ahead = torch.add(change, velocity, alpha=momentum * share_of_round)
        torch.add(ahead, velocity, alpha=1 - share_of_round, out=velocity)
        change.add_(ahead, alpha=momentum).mul_(self.rate)


def norm_of(update: Spool, fragments: list[int], buffers: list[Tensor]) -> float:
    """The L2 norm of an update's change in weights. Not finite if any new value in it is not."""
    for index, buffer in update.buffers() if buffers else ():
        if buffer.is_floating_point() or buffer.is_complex():
            new, old = _wide(buffer), _wide(buffers[index])
            # An attention mask may hold -inf from the start.
            if not (new.isfinite() | (new == old) | (new.isnan() & old.isnan())).all():
                return math.nan
    scratch = new_scratch()
    return math.sqrt(
        sum(float(piece.dot(piece)) for one in fragments for piece in update.pieces(one, scratch))
    )


def merge_fragment(
    weights: Tensor, fragment: int, spools: Mapping[int, Spool], blend: Blend, outer: Nesterov | None
) -> tuple[float, float]:
    """Returns the squared norms of the fragment's new weights and of their change."""
    scratch = new_scratch()
    updates = [spools[rank] for rank in blend.factors]
    shares = list(blend.factors.values())
    readers = [update.pieces(fragment, scratch) for update in updates]
    weight_square = delta_square = 0.0
    for piece in updates[0].layout.fragments[fragment].pieces:
        step = next(readers[0]) * shares[0]
        for reader, share in zip(readers[1:], shares[1:], strict=True):
            step.add_(next(reader), alpha=share)
        if outer:
            outer.step(step, piece.flat, blend.share_of_round)
        merged = weights[piece.flat].sub_(step)
        weight_square += float(merged.dot(merged))
        delta_square += float(step.dot(step))
    return weight_square, delta_square


def merge_buffers(
    before: list[Tensor], updates: list[Spool], shares: list[float]
) -> tuple[dict[int, Tensor], list[int]]:
    """Buffers stay out of the outer optimizer, whose momentum could drive a variance below zero.

    Returns those that changed, and those that cannot be averaged and on which the workers disagree.
    """
    readers = [(set(update.changed_buffers), update.buffers()) for update in updates]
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
