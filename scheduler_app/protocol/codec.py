"""Turns a piece of fp32 values into bytes and back.

int8 and int4 cut it into blocks of 256. Each block has a bf16 scale, and each value a whole-number code.
A code times its scale is exact in fp32, so every machine decodes the same bytes to the same values.
Nothing here shifts bits, which Apple's GPUs cannot do before torch 2.5.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from scheduler_app.protocol.layout import BLOCK, Layout, Piece

BITS = {"none": 32, "int8": 8, "int4": 4}
SMALLEST_SCALE = 2.0**-100


class Codec:
    def __init__(self, name: str) -> None:
        self.bits = BITS[name]
        self.lossy = name != "none"
        self.largest_code = 2 ** (self.bits - 1) - 1

    def size(self, piece: Piece) -> int:
        if not (self.lossy and piece.quantized):
            return 4 * piece.count
        return _blocks(piece) * (2 + BLOCK * self.bits // 8)

    def total_size(self, pieces: Iterable[Piece]) -> int:
        return sum(map(self.size, pieces))

    def encode(self, piece: Piece, values: Tensor) -> Tensor:
        """Bytes on the device of `values`. A value that is not finite makes its block's scale so too."""
        if not (self.lossy and piece.quantized):
            return values.view(torch.uint8)
        if padding := -piece.count % BLOCK:
            values = torch.nn.functional.pad(values, (0, padding))
        blocks = values.view(-1, BLOCK)
        exact = (blocks.abs().amax(1, keepdim=True) / self.largest_code).clamp(min=SMALLEST_SCALE)
        # bf16 is the upper half of fp32. Rounding up keeps the largest value from being clipped.
        bits = exact.nan_to_num(nan=torch.inf, posinf=torch.inf).view(torch.int32)
        scales = ((bits + 0xFFFF) & -0x10000).view(torch.float32)
        upper = scales.view(torch.int16)[:, 1].clone(memory_format=torch.contiguous_format)
        codes = (blocks / scales).round_().clamp_(-self.largest_code, self.largest_code).to(torch.int8)
        if self.bits == 4:  # a block's first half goes into the low four bits, and its second into the high
            codes = (codes[:, : BLOCK // 2] & 0x0F) | (codes[:, BLOCK // 2 :] * 16)
        return torch.cat([upper.view(torch.uint8), codes.view(-1).view(torch.uint8)])

    def decode(self, piece: Piece, encoded: Tensor) -> Tensor:
        """The values of `size(piece)` bytes. The result may share their memory."""
        if not (self.lossy and piece.quantized):
            return encoded.view(torch.float32)
        blocks = _blocks(piece)
        scales = (encoded[: 2 * blocks].view(torch.int16).to(torch.int32) * 0x10000).view(torch.float32)
        codes = encoded[2 * blocks :].view(torch.int8).view(blocks, -1)
        if self.bits == 4:
            # The low four bits, with their sign restored, and then the high four.
            codes = torch.cat([((codes & 0x0F) ^ 8) - 8, (codes & -16) / 16], dim=1)
        return codes.float().mul_(scales[:, None]).view(-1)[: piece.count]


def update_size(layout: Layout, codec: Codec, fragments: Iterable[int], buffers: Sequence[int]) -> int:
    """The bytes of an update of those fragments and buffers, without its checksum."""
    weights = sum(codec.total_size(layout.fragments[fragment].pieces) for fragment in fragments)
    return weights + layout.buffer_bytes(buffers)


def _blocks(piece: Piece) -> int:
    return -(-piece.count // BLOCK)
