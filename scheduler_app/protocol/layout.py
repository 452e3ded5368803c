"""Which tensors a model has, and where each trainable one lies in one flat fp32 vector.

The vector is cut into fragments, which travel and are merged in turn, and each fragment into pieces, which
are encoded and merged one at a time. Every cut falls between two of a tensor's compression blocks, so no cut
changes a value.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final

import torch
from torch import Tensor

from scheduler_app.protocol.fragments import count_fragments
from scheduler_app.protocol.frames import CHUNK
from scheduler_app.protocol.messages import TensorInfo
from scheduler_app.protocol.tensors import DTYPES, HOST

TRAINABLE: Final = "trainable"
BUFFER: Final = "buffer"
FROZEN: Final = "frozen"
OUTSIDE = "@"  # begins the name of a tensor that `load_state_dict` would not take
BLOCK = 256
PIECE_VALUES = CHUNK // 4
SMALLEST_QUANTIZED = 4096


class TensorSpec(TensorInfo):
    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> TensorSpec:
        fields = fields | {"shape": tuple(fields["shape"]), "aliases": tuple(fields["aliases"])}
        return cls(**fields)

    @property
    def is_in_pairs(self) -> bool:
        """A complex weight is merged as its real and imaginary parts."""
        return self.role == TRAINABLE and DTYPES[self.dtype].is_complex

    @property
    def count(self) -> int:
        return math.prod(self.real_shape)

    @property
    def real_shape(self) -> tuple[int, ...]:
        return (*self.shape, 2) if self.is_in_pairs else self.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=DTYPES[self.dtype], device=HOST)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@dataclass(frozen=True)
class Piece:
    """A stretch of one trainable tensor, small enough for a cache."""

    tensor: int
    within: slice  # of that tensor, flattened
    flat: slice  # of the flat vector
    local: slice  # of its fragment
    count: int
    quantized: bool


@dataclass(frozen=True)
class Fragment:
    flat: slice
    count: int
    pieces: list[Piece]


class Layout:
    def __init__(self, tensors: Iterable[TensorInfo], most_fragments: int = 1) -> None:
        self.specs = [TensorSpec(**vars(tensor)) for tensor in tensors]
        self.trainable = [spec for spec in self.specs if spec.role == TRAINABLE]
        self.buffers = [spec for spec in self.specs if spec.role == BUFFER]
        self.frozen = [spec for spec in self.specs if spec.role == FROZEN]
        self.count = sum(spec.count for spec in self.trainable)
        self.fragments = list(self._cut(count_fragments(self.count, most_fragments)))
        self.pieces = [piece for fragment in self.fragments for piece in fragment.pieces]

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of `flat`, one for each trainable tensor."""
        parts = zip(flat.split([spec.count for spec in self.trainable]), self.trainable, strict=True)
        return [part.view(spec.real_shape) for part, spec in parts]

    def buffer_bytes(self, indices: Sequence[int]) -> int:
        return sum(self.buffers[index].nbytes for index in indices)

    def _cut(self, fragments: int) -> Iterator[Fragment]:
        """Walks along the flat vector. A fragment ends with the first block that reaches its equal share."""
        position = 0  # in the flat vector
        tensor = 0  # that lies there
        start = 0  # the same position, within that tensor
        for number in range(1, fragments + 1):
            first = position
            goal = self.count * number // fragments
            pieces = []
            while position < goal:
                size = self.trainable[tensor].count
                to_goal = math.ceil((goal - position) / BLOCK) * BLOCK
                count = min(size - start, PIECE_VALUES, to_goal)
                if count:
                    within = slice(start, start + count)
                    flat = slice(position, position + count)
                    local = slice(position - first, position - first + count)
                    pieces.append(Piece(tensor, within, flat, local, count, size >= SMALLEST_QUANTIZED))
                position += count
                start += count
                if start == size:
                    tensor += 1
                    start = 0
            yield Fragment(slice(first, position), position - first, pieces)
