"""A checkpoint's tensors as one row of bytes, between the coordinator and a node that merges.

The weights come first, in fp32, then the buffers, and then the momentum if there is any. Where updates are
compressed the momentum is no more exact than they are, so it travels in half the bytes.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from scheduler_app.merging.merger import Tensors
from scheduler_app.merging.orders import Method
from scheduler_app.protocol.layout import PIECE_VALUES, Layout
from scheduler_app.protocol.tensors import bytes_of


@dataclass(frozen=True)
class Captured:
    weights: Tensor
    buffers: list[Tensor]
    momentum: Tensor | None

    @classmethod
    def of(cls, layout: Layout, room: list[Tensor]) -> Captured:
        """Once that is filled."""
        weights, *others = room
        buffers, momentum = others[: len(layout.buffers)], others[len(layout.buffers) :]
        return cls(weights, buffers, momentum[0].float() if momentum else None)


def momentum_type(method: Method) -> torch.dtype:
    return torch.float32 if method.compress == "none" else torch.bfloat16


def room_for(layout: Layout, method: Method, *, has_momentum: bool) -> list[Tensor]:
    momentum = [torch.empty(layout.count, dtype=momentum_type(method))] if has_momentum else []
    return [torch.empty(layout.count), *(spec.empty() for spec in layout.buffers), *momentum]


def parts_of(tensors: Tensors, method: Method) -> Iterator[memoryview]:
    yield from map(bytes_of, (tensors.weights, *tensors.buffers))
    if tensors.momentum is not None:
        yield from (
            bytes_of(piece.to(momentum_type(method))) for piece in tensors.momentum.split(PIECE_VALUES)
        )


async def read_into(tensors: list[Tensor], chunks: AsyncIterator[bytes]) -> None:
    """`chunks` have just the bytes of those."""
    targets = (bytes_of(tensor) for tensor in tensors)
    target = memoryview(b"")
    async for chunk in chunks:
        data = memoryview(chunk)
        while data:
            while not target:
                target = next(targets)
            count = min(len(data), len(target))
            target[:count] = data[:count]
            target, data = target[count:], data[count:]
