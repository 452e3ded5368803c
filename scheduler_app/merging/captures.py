"""A checkpoint's tensors as one row of bytes, between the coordinator and a node that merges.

The weights come first, in fp32, then the buffers, and then the momentum if there is any. That is made of
updates and is soon forgotten, so it is compressed as they are.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from scheduler_app.merging.merger import Tensors
from scheduler_app.protocol.codec import Codec
from scheduler_app.protocol.layout import Layout
from scheduler_app.protocol.tensors import bytes_of


@dataclass(frozen=True)
class Copy:
    weights: Tensor
    buffers: list[Tensor]
    momentum: Tensor | None


@dataclass(frozen=True)
class Packing:
    layout: Layout
    codec: Codec

    def size(self, *, has_momentum: bool) -> int:
        buffers = self.layout.buffer_bytes(range(len(self.layout.buffers)))
        return 4 * self.layout.count + buffers + has_momentum * self.codec.total_size(self.layout.pieces)

    def parts_of(self, tensors: Tensors) -> Iterator[memoryview]:
        yield from map(bytes_of, (tensors.weights, *tensors.buffers))
        if (momentum := tensors.momentum) is not None:
            yield from (
                bytes_of(self.codec.encode(piece, momentum[piece.flat])) for piece in self.layout.pieces
            )

    async def read(self, chunks: AsyncIterator[bytes], *, has_momentum: bool) -> Copy:
        filler = Filler(chunks)
        weights = await filler.fill(torch.empty(self.layout.count))
        buffers = [await filler.fill(spec.empty()) for spec in self.layout.buffers]
        if not has_momentum:
            return Copy(weights, buffers, None)
        momentum = torch.empty_like(weights)
        for piece in self.layout.pieces:
            encoded = await filler.fill(torch.empty(self.codec.size(piece), dtype=torch.uint8))
            momentum[piece.flat] = self.codec.decode(piece, encoded)
        return Copy(weights, buffers, momentum)


class Filler:
    """Gives one tensor after another its bytes."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    async def fill(self, tensor: Tensor) -> Tensor:
        target = bytes_of(tensor)
        while target:
            self._rest = self._rest or memoryview(await anext(self._chunks))
            count = min(len(self._rest), len(target))
            target[:count] = self._rest[:count]
            target, self._rest = target[count:], self._rest[count:]
        return tensor
