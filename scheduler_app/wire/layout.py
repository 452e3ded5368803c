"""Which tensors a model has, and where each trainable one lies in one flat fp32 vector."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from scheduler_app.wire.frames import CHUNK
from scheduler_app.wire.tensors import DTYPES, HOST

TRAINABLE, BUFFER, FROZEN = "trainable", "buffer", "frozen"
PIECE_VALUES = CHUNK // 4
SMALLEST_QUANTIZED = 4096


@dataclass(frozen=True)
class TensorSpec:
    name: str
    role: str
    dtype: str
    shape: tuple[int, ...]
    aliases: tuple[str, ...] = ()  # other names of a tied tensor
    digest: str = ""  # of a frozen one

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * DTYPES[self.dtype].itemsize

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=DTYPES[self.dtype], device=HOST)


@dataclass(frozen=True)
class Piece:
    """A stretch of one trainable tensor: the unit of encoding and merging, small enough for a cache."""

    tensor: int
    within: slice  # of that tensor, flattened
    flat: slice  # of the flat vector
    count: int
    quantized: bool


class Layout:
    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self.specs = list(specs)
        self.trainable, self.buffers, self.frozen = (
            [spec for spec in self.specs if spec.role == role] for role in (TRAINABLE, BUFFER, FROZEN)
        )
        self.count = sum(spec.count for spec in self.trainable)
        self.pieces = list(self._cut())

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of `flat`, one for each trainable tensor."""
        parts = flat.split([spec.count for spec in self.trainable])
        return [part.view(spec.shape) for part, spec in zip(parts, self.trainable, strict=True)]

    def buffer_bytes(self, indices: Sequence[int]) -> int:
        return sum(self.buffers[index].nbytes for index in indices)

    def _cut(self) -> Iterator[Piece]:
        offset = 0
        for index, spec in enumerate(self.trainable):
            for start in range(0, spec.count, PIECE_VALUES):
                stop = min(start + PIECE_VALUES, spec.count)
                flat = slice(offset + start, offset + stop)
                yield Piece(index, slice(start, stop), flat, stop - start, spec.count >= SMALLEST_QUANTIZED)
            offset += spec.count
