"""A depot's parcels, as the files that door.py lays out."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable
from itertools import count
from pathlib import Path

from scheduler_app.protocol.data_store import Copy
from scheduler_app.protocol.frames import Bytes
from scheduler_app.worker.depot.door import CHUNK, in_chunks, next_pause, write_chunk

LOOK_SECONDS = 0.2


class Shelf:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, parcel: str, parts: Iterable[Bytes]) -> None:
        for index, chunk in enumerate(in_chunks(parts)):
            write_chunk(self.folder / f"{parcel}.{index}", chunk)

    def offer(self, parcel: str, copy: Copy) -> None:
        """Returns once the copy is whole."""
        unoffered = set(range(len(copy.manifest.pieces)))
        while True:
            lacking = set(copy.lacking())
            for index in sorted(unoffered - lacking):
                spans = [(f"{copy.root}/{name}", *part) for name, *part in copy.manifest.pieces[index].spans]
                write_chunk(self.folder / f"{parcel}.{index}", json.dumps(spans).encode())
            unoffered &= lacking
            if not unoffered:
                return
            time.sleep(LOOK_SECONDS)

    async def read(self, parcel: str, size: int) -> AsyncIterator[bytes]:
        """Its first `size` bytes, as they arrive."""
        for index, start in enumerate(range(0, size, CHUNK)):
            path = self.folder / f"{parcel}.{index}"
            began = time.monotonic()
            while not path.exists():
                await asyncio.sleep(next_pause(time.monotonic() - began))
            yield path.read_bytes()[: size - start]

    def remove(self, parcel: str) -> None:
        for index in count():
            try:
                (self.folder / f"{parcel}.{index}").unlink()
            except FileNotFoundError:
                return
