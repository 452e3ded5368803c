"""Saves the newest snapshot in the background. A file counts only once the database points to it."""

import asyncio
import itertools
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from scheduler_app.engine import checkpoint_files as files
from scheduler_app.engine.model import Snapshot
from scheduler_app.engine.ports import Recorder
from scheduler_app.errors import RunFailed
from scheduler_app.wire.layout import Layout

KEPT = 2
PATHS = ("file", "best", "frozen")
INTERVAL = 3.0
AT_RISK_SECONDS = 5.0

Pointer = dict[str, Any]  # "rounds", and the paths "file", "best" and "frozen" within the run's folder


@dataclass(frozen=True)
class Restored:
    layout: Layout
    snapshot: Snapshot
    pointers: list[Pointer]  # from the one that was read
    warnings: list[str]


def restore(folder: Path, pointers: list[Pointer]) -> Restored:
    """The newest checkpoint that is whole."""
    warnings: list[str] = []
    for index, pointer in enumerate(pointers):
        try:
            return Restored(*files.load_snapshot(folder / pointer["file"]), pointers[index:], warnings)
        except files.Damaged as error:
            warnings.append(f"The checkpoint after {pointer['rounds']} rounds is damaged ({error}).")
    raise RunFailed(
        "system_error", f"{' '.join(warnings)} Restore {folder} from a backup, or start a new run."
    )


class Checkpoints:
    def __init__(
        self, folder: Path, attempt: int, layout: Layout, pointers: list[Pointer], recorder: Recorder
    ) -> None:
        self.folder, self.layout, self.pointers, self.recorder = folder, layout, pointers, recorder
        self.attempt = attempt
        self._numbers = itertools.count()
        self._latest: Snapshot | None = None
        self._best: Snapshot | None = None
        self._frozen: dict[str, Tensor] = {}
        self._offered_at: float | None = None  # of the oldest snapshot that no write has taken
        self._writing_since: float | None = None  # likewise, of those that the running write covers
        self._write_seconds = 0.0
        self._offered = asyncio.Event()
        self._writing: asyncio.Task[None] | None = None

    def offer(
        self, snapshot: Snapshot, *, is_best: bool = False, frozen: dict[str, Tensor] | None = None
    ) -> None:
        self._latest = snapshot
        self._best = replace(snapshot, momentum=None) if is_best else self._best
        self._frozen = frozen or self._frozen
        self._offered_at = self._offered_at or time.monotonic()
        self._offered.set()

    async def keep_saving(self) -> None:
        while True:
            await self._offered.wait()
            await asyncio.gather(self.save(), asyncio.sleep(INTERVAL))

    async def keep_up(self) -> None:
        """Holds the next round back while a crash would lose more than is promised. Only a slow disk does."""
        oldest = self._writing_since or self._offered_at
        if oldest and self._writing and time.monotonic() - oldest > max(AT_RISK_SECONDS, self._write_seconds):
            await asyncio.shield(self._writing)

    async def save(self) -> None:
        """Returns once all that was offered is safe. Cancelling this leaves the write running."""
        while self._writing and not self._writing.done():
            await asyncio.shield(self._writing)
        if self._latest:
            self._writing = asyncio.create_task(self._write(), name="checkpoint")
            await asyncio.shield(self._writing)

    async def _write(self) -> None:
        if not self._latest:
            return
        latest, best, frozen = self._latest, self._best, self._frozen
        self._latest, self._best, self._frozen = None, None, {}
        self._writing_since, self._offered_at, began = self._offered_at, None, time.monotonic()
        self._offered.clear()
        try:
            pointer = await asyncio.to_thread(self._write_files, latest, best, frozen)
        except OSError as error:
            self._latest, self._best, self._frozen = self._latest or latest, self._best or best, frozen
            raise RunFailed.full_disk(self.folder, error.strerror or error) from None
        pointers = [pointer, *self.pointers][:KEPT]
        await self.recorder.commit_checkpoints(pointers)
        self.pointers, self._writing_since, self._write_seconds = pointers, None, time.monotonic() - began
        await asyncio.to_thread(self._prune)

    def _write_files(self, latest: Snapshot, best: Snapshot | None, frozen: dict[str, Tensor]) -> Pointer:
        prefix = f"attempt-{self.attempt}/{next(self._numbers)}"
        (self.folder / prefix).parent.mkdir(exist_ok=True)
        pointer: Pointer = self.pointers[0].copy() if self.pointers else {"best": None, "frozen": None}
        if frozen:
            pointer["frozen"] = f"{prefix}-frozen.safetensors"
            files.save(self.folder / pointer["frozen"], frozen)
        if best:
            pointer["best"] = f"{prefix}-best.safetensors"
            files.save_snapshot(self.folder / pointer["best"], self.layout, best)
        pointer |= {"file": f"{prefix}-latest.safetensors", "rounds": latest.progress.rounds}
        files.save_snapshot(self.folder / pointer["file"], self.layout, latest)
        return pointer

    def _prune(self) -> None:
        """Safe even if late: a newer owner points only to its own files and to those just committed."""
        kept = {self.folder / pointer[key] for pointer in self.pointers for key in PATHS if pointer[key]}
        for attempt in range(self.attempt + 1):
            folder = self.folder / f"attempt-{attempt}"
            with suppress(OSError):
                for path in set(folder.iterdir()) - kept:
                    path.unlink()
                folder.rmdir()
