"""Holds one worker's updates on disk until their merge, so that memory does not grow with the workers."""

import asyncio
import os
import tempfile
import weakref
from collections.abc import AsyncIterator, Iterator
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from scheduler_app.protocol.checksum import Checksum
from scheduler_app.protocol.codec import Codec, update_size
from scheduler_app.protocol.frames import CHUNK, ProtocolError
from scheduler_app.protocol.layout import Layout
from scheduler_app.protocol.tensors import bytes_of


class Spool:
    """Each fragment has its own place, so one can arrive while another is merged. Buffers follow the last.

    The file has no name, so no crash can leave it behind.
    """

    def __init__(self, folder: Path, layout: Layout, codec: Codec) -> None:
        self.layout, self.codec = layout, codec
        self.offsets = [0, *accumulate(codec.total_size(fragment.pieces) for fragment in layout.fragments)]
        self.file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.changed_buffers: list[int] = []

    async def fill(self, chunks: AsyncIterator[bytes], fragments: list[int], buffers: list[int]) -> None:
        """`chunks` are an update's data and its checksum. Raises ProtocolError if they disagree."""
        offset = self.offsets[fragments[0]]
        data_left = update_size(self.layout, self.codec, fragments, buffers)
        batch: list[bytes] = []
        found = Checksum()
        claimed = b""
        async for chunk in chunks:
            data = chunk[:data_left]  # the checksum must not be written into the next fragment's place
            claimed += chunk[data_left:]
            data_left -= len(data)
            batch.append(data)
            if sum(map(len, batch)) >= 2 * CHUNK:
                offset = await asyncio.to_thread(self._write, offset, batch, found)
                batch = []
        self._write(offset, batch, found)
        if bytes(found) != claimed:
            raise ProtocolError("an update that does not match its checksum")
        if fragments[-1] + 1 == len(self.layout.fragments):
            self.changed_buffers = buffers

    def pieces(self, fragment: int, scratch: Tensor) -> Iterator[Tensor]:
        """The decoded pieces of the change in weights. Each lasts until `scratch` is used again."""
        offset = self.offsets[fragment]
        for piece in self.layout.fragments[fragment].pieces:
            encoded = scratch[: self.codec.size(piece)]
            offset += os.preadv(self.file.fileno(), [bytes_of(encoded)], offset)
            yield self.codec.decode(piece, encoded)

    def buffers(self) -> Iterator[tuple[int, Tensor]]:
        offset = self.offsets[-1]
        for index in self.changed_buffers:
            buffer = self.layout.buffers[index].empty()
            unread = bytes_of(buffer)
            while unread:
                count = os.preadv(self.file.fileno(), [unread], offset)
                unread, offset = unread[count:], offset + count
            yield index, buffer

    def _write(self, offset: int, chunks: list[bytes], checksum: Checksum) -> int:
        for chunk in (memoryview(data) for data in chunks):
            checksum.add(chunk)
            while chunk:
                count = os.pwrite(self.file.fileno(), chunk, offset)
                chunk, offset = chunk[count:], offset + count
        return offset


def new_scratch() -> Tensor:
    return torch.empty(CHUNK, dtype=torch.uint8)
