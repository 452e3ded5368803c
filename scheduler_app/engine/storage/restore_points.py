"""A script's state beside a checkpoint.

To the coordinator it is only bytes, which a worker made and reads.

The state at the end of a training is what an *extension* goes on from. A trainer's or a program's serves
nothing else: after a fault, it would train on where it had stopped early.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import IO, Any

from scheduler_app.protocol.frames import CHUNK
from scheduler_app.protocol.messages import Kept


class DamagedState(Exception):
    pass


@dataclass(frozen=True)
class KeptState:
    path: str  # within the run's folder
    name: str  # under which each worker keeps its own state of that step, on its node
    sizes: list[int]  # of all but the optimizers' moments, and of those
    crc32: int
    place: list[int]  # what its script must know before it joins
    only_extends: bool = False

    @classmethod
    def of(cls, pointer: dict[str, Any]) -> "KeptState | None":
        if not pointer.get("state"):
            return None
        return cls(
            pointer["state"],
            pointer["state_name"],
            pointer["state_sizes"],
            pointer["state_crc32"],
            pointer.get("state_place", []),
            pointer.get("state_only_extends", False),
        )

    @property
    def fields(self) -> dict[str, Any]:
        """Those that it adds to a checkpoint's pointer."""
        return {
            "state_name": self.name,
            "state_sizes": self.sizes,
            "state_crc32": self.crc32,
            "state_place": self.place,
            "state_only_extends": self.only_extends,
        }

    @classmethod
    async def receive(
        cls, folder: Path, path: str, name: str, kept: Kept, chunks: AsyncIterator[bytes]
    ) -> "KeptState":
        checksum = 0
        try:
            with (folder / path).open("wb") as file:
                async for chunk in chunks:
                    checksum = zlib.crc32(chunk, checksum)
                    await asyncio.to_thread(file.write, chunk)
        except BaseException:
            (folder / path).unlink(missing_ok=True)
            raise
        return cls(path, name, list(kept.sizes), checksum, kept.place)

    def read(self, folder: Path, size: int) -> Iterator[bytes]:
        """The file is opened at once, so that it may be pruned while it is sent."""
        return _chunks((folder / self.path).open("rb"), size)

    def verify(self, folder: Path) -> None:
        checksum = 0
        try:
            for chunk in self.read(folder, sum(self.sizes)):
                checksum = zlib.crc32(chunk, checksum)
        except OSError as error:
            raise DamagedState(str(error)) from None
        if checksum != self.crc32:
            raise DamagedState("the checksum of the script's state does not match")


def is_restore_point(pointer: dict[str, Any]) -> bool:
    """It needs the script's state, and the files that the script had written by then.

    Before format 3 a checkpoint had no state, and a script goes on from its step and cursor alone.
    """
    if "state" not in pointer or not pointer["rounds"]:
        return True
    return _has_whole_state(pointer) and not pointer.get("state_only_extends")


def _has_whole_state(pointer: dict[str, Any]) -> bool:
    return bool(pointer.get("state")) and not pointer["awaits_files"]


def from_last_restore_point(pointers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One that the script had finished with stays behind that, for `export`."""
    rest = list(dropwhile(lambda pointer: not is_restore_point(pointer), pointers))
    later = pointers[: len(pointers) - len(rest)]
    return [*rest[:1], *(pointer for pointer in later if pointer.get("finished")), *rest[1:]]


def for_extension(pointers: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """A finished script's, ready to go on from its end. None if it has kept no state there.

    The final model and that state are marked as "finished", and are never pruned. They are two checkpoints
    where a trainer has ended by loading its best weights.
    """
    at_the_end = [pointer for pointer in pointers if pointer.get("steps") == pointers[0].get("steps")]
    start = next(filter(_has_whole_state, at_the_end), None)
    if not (start and start.get("state_place")):
        return None
    final, *earlier = (
        pointer | {"finished": True, "state_only_extends": False} if pointer is start else pointer
        for pointer in pointers
    )
    return [final | {"finished": True}, *earlier]


def place_of(pointers: list[dict[str, Any]]) -> list[int] | None:
    """Of the first. None if nothing has been trained by then."""
    if not (pointers and pointers[0]["rounds"]):
        return None
    return pointers[0].get("state_place") or [pointers[0].get("steps", 0)]


def is_tied_to_its_nodes(pointers: list[dict[str, Any]]) -> bool:
    """A script that has told no place could not find its own among another number of workers."""
    for pointer in from_last_restore_point(pointers)[:1]:
        return bool(pointer["rounds"]) and not pointer.get("state_place")
    return False


def _chunks(file: IO[bytes], size: int) -> Iterator[bytes]:
    with file:
        while chunk := file.read(min(CHUNK, size)):
            size -= len(chunk)
            yield chunk
