"""Holds one worker's update until the merge, on disk unless it is small."""

import asyncio
import io
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from scheduler_app.wire.codec import Codec
from scheduler_app.wire.frames import CHUNK
from scheduler_app.wire.layout import Layout
from scheduler_app.wire.tensors import bytes_of


class Spool:
    """Reused from round to round. Its file has no name, so no crash can leave it behind."""

    def __init__(self, folder: Path, layout: Layout, codec: Codec) -> None:
        self.layout, self.codec = layout, codec
        self.weights_size = codec.total_size(layout.pieces)
        self.largest = self.weights_size + sum(spec.nbytes for spec in layout.buffers)
        self.on_disk = self.largest > 2 * CHUNK
        self.file = tempfile.TemporaryFile(dir=folder) if self.on_disk else io.BytesIO()  # noqa: SIM115
        self.changed: list[int] = []  # the buffers that follow the weights

    async def fill(self, chunks: AsyncIterator[memoryview], changed: list[int]) -> None:
        self.changed = changed
        self.file.seek(0)
        batch: list[memoryview] = []
        async for chunk in chunks:
            batch.append(chunk)
            if self.on_disk and sum(map(len, batch)) >= CHUNK:
                await asyncio.to_thread(self.file.writelines, batch)
                batch = []
        self.file.writelines(batch)

    def pieces(self, scratch: Tensor) -> Iterator[Tensor]:
        """The decoded pieces of the change in weights. Each lasts until `scratch` is used again."""
        self.file.seek(0)
        for piece in self.layout.pieces:
            encoded = scratch[: self.codec.size(piece)]
            self.file.readinto(bytes_of(encoded))
            yield self.codec.decode(piece, encoded)

    def buffers(self) -> Iterator[tuple[int, Tensor]]:
        self.file.seek(self.weights_size)
        for index in self.changed:
            buffer = self.layout.buffers[index].empty()
            self.file.readinto(bytes_of(buffer))
            yield index, buffer

    def close(self) -> None:
        with suppress(OSError):  # on a full disk, flushing fails once more
            self.file.close()


def new_scratch() -> Tensor:
    return torch.empty(CHUNK, dtype=torch.uint8)
