"""Saves the run in the background. A file counts only once the database points to it.

Merges change the weights in place, and the weights are those of one round only from its last merge to the
next round's first. So a checkpoint is written in that gap, under a lock that merges take too. They wait only
until the operating system has the bytes. Flushing them and committing the pointer happen afterwards.

The newest two are kept, and those that `keep-every` asks for. No merge passes one of those unsaved. A script
can go on only from a checkpoint that has its state, a *restore point*, so the newest two of those are kept
too, and those that it had finished with before it was extended.
"""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.ports import Assignment, Recorder
from scheduler_app.engine.storage import checkpoint_files as files
from scheduler_app.engine.storage.checkpoint_files import Snapshot
from scheduler_app.engine.storage.restore_points import DamagedState, KeptState, is_restore_point
from scheduler_app.engine.tasks import uninterrupted
from scheduler_app.errors import RunFailed
from scheduler_app.merging.merger import AnyMerger, Merger
from scheduler_app.protocol.layout import Layout

KEPT = 2
PATHS = ("file", "best", "frozen", "state")
INTERVAL = 3.0
AT_RISK_SECONDS = 5.0
logger = logging.getLogger(__name__)

# "rounds", "steps", "at", the PATHS within the run's folder, and for a restore point the other fields of
# KeptState.
Pointer = dict[str, Any]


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
        is_a_scripts = bool(pointers[0].get("state"))
        if index and is_a_scripts and not is_restore_point(pointer):
            continue
        try:
            if state := KeptState.of(pointer):
                state.verify(folder)
            layout, snapshot = files.load_snapshot(folder / pointer["file"])
            return Restored(layout, snapshot, pointers[index:], warnings)
        except (files.Damaged, DamagedState) as error:
            warnings.append(f"The checkpoint after {pointer['rounds']} rounds is damaged ({error}).")
    raise RunFailed(
        "system_error", f"{' '.join(warnings)} Restore {folder} from a backup, or start a new run."
    )


class Checkpoints:
    """Its methods raise OSError if the disk fails."""

    def __init__(
        self, assignment: Assignment, model: AnyMerger, pointers: list[Pointer], recorder: Recorder
    ) -> None:
        self.folder = assignment.folder
        self.attempt = assignment.attempt
        self.keep_every = assignment.settings.keep_every
        self.model = model
        self.pointers = pointers
        self.recorder = recorder
        self.frozen: dict[str, Tensor] = {}  # saved once, with the first checkpoint
        self.best: str | None = None  # from `stage_model`, for the next checkpoint to point to
        self._weights = asyncio.Lock()
        self._pointing = asyncio.Lock()
        self._is_between_rounds = True
        self._offered: Progress | None = None
        self._has_offer = asyncio.Event()
        self._staged: set[str] = set()  # files that no pointer names yet
        self.state = KeptState.of(pointers[0]) if pointers else None  # a script's, at the present weights
        self._state_saved_at = -math.inf
        self._awaiting_files: dict[str, float] = {}  # when each of these states came, by its path
        # A script that starts over has saved under this attempt before.
        names = (path.name.partition("-")[0] for path in self.folder.glob(f"attempt-{self.attempt}/*"))
        self._numbers = itertools.count(1 + max((int(name) for name in names if name.isdigit()), default=-1))
        self._state_being_saved: KeptState | None = None
        self._committing: asyncio.Task[None] | None = None
        self._began_at = -math.inf
        self._save_seconds = 0.0

    def offer(self, progress: Progress, *, ends_round: bool = False) -> None:
        """In mid-round nothing can be saved, and the round's end will offer the same news."""
        if ends_round:
            self._is_between_rounds = True
        if self._is_between_rounds:
            self._offered = progress
            self._has_offer.set()

    def offer_state(self, state: KeptState, progress: Progress, *, awaits_files: bool) -> None:
        self.drop_state()
        self.state = state
        if awaits_files:
            self._awaiting_files[state.path] = time.monotonic()
        self.offer(progress)

    async def note_files(self, until: float) -> None:
        """All that the script had written by then has come back. A restart does not write that again."""
        self._awaiting_files = {path: at for path, at in self._awaiting_files.items() if at > until}
        async with self._pointing:
            pointers = self._with_files(self.pointers)
            if pointers != self.pointers:
                await self.recorder.commit_checkpoints(pointers)
                self.pointers = pointers

    def _with_files(self, pointers: list[Pointer]) -> list[Pointer]:
        return [
            pointer | {"awaits_files": pointer["state"] in self._awaiting_files}
            if pointer.get("state")
            else pointer
            for pointer in pointers
        ]

    def drop_state(self) -> None:
        if self.state and self.state.path in self._staged and self.state is not self._state_being_saved:
            (self.folder / self.state.path).unlink()
            self._staged.discard(self.state.path)
            self._awaiting_files.pop(self.state.path, None)
        self.state = None

    @asynccontextmanager
    async def changing_weights(self) -> AsyncIterator[None]:
        """Encloses a merge. What was offered cannot be saved afterwards, so this is its last chance."""
        async with self._weights:
            since = time.monotonic() - self._began_at
            is_due = self._must_save_offer()
            is_disk_slow = since > max(AT_RISK_SECONDS - INTERVAL, self._save_seconds)
            if is_due or is_disk_slow:
                await self._committed()
            if is_due or since >= INTERVAL:
                await self._begin_save()
            self._offered = None
            self._is_between_rounds = False
            self.drop_state()
            yield

    def _must_save_offer(self) -> bool:
        """It is a round that `keep-every` asks for, or a script's first restore point in a while."""
        if self._offered is None:
            return False
        is_state_due = self.state is not None and time.monotonic() - self._state_saved_at >= INTERVAL
        return self._is_kept(self._offered.rounds) or is_state_due

    async def stage_model(self, progress: Progress, *, exact: bool) -> str:
        """Writes the model that is being evaluated, in case it turns out to be the best."""
        async with self._weights:
            name = self.new_name("best")
            model = cast(Merger, self.model)
            snapshot = Snapshot(progress, model.weights if exact else model.base, model.buffers)
            await asyncio.to_thread(files.save_snapshot, self.folder / name, self.model.layout, snapshot)
        return name

    def settle(self, staged: str | None, *, is_best: bool) -> None:
        if is_best:
            unwanted = self.best
            self.best = staged
        else:
            unwanted = staged
        if unwanted:
            self._discard(unwanted)

    def _discard(self, staged: str) -> None:
        (self.folder / staged).unlink()  # first, or pruning may get there before us
        self._staged.discard(staged)

    async def keep_saving(self) -> None:
        while True:
            await self._has_offer.wait()
            await asyncio.sleep(self._began_at + INTERVAL - time.monotonic())
            self._has_offer.clear()
            await uninterrupted(self.save())

    async def save(self) -> None:
        """Returns once what was offered is safe."""
        await self._committed()
        async with self._weights:
            await self._committed()  # a merge may have begun another meanwhile
            await self._begin_save()
        await self._committed()

    async def _committed(self) -> None:
        if self._committing:
            await asyncio.shield(self._committing)

    async def _begin_save(self) -> None:
        progress = self._offered
        model = cast(Merger, self.model)
        if progress is None or (self._committing and not self._committing.done()):
            return
        self._offered = None
        self._began_at = time.monotonic()
        news: Pointer = {"file": self.new_name("latest")}
        state = self.state
        self._state_being_saved = state
        if state:
            news["state"] = state.path
            self._state_saved_at = self._began_at
        if self.best:
            news["best"] = self.best
            self.best = None
        if self.frozen:
            news["frozen"] = self.new_name("frozen")
            await asyncio.to_thread(files.save, self.folder / news["frozen"], self.frozen)
            self.frozen = {}
        snapshot = Snapshot(progress, model.weights, model.buffers, model.momentum)
        await asyncio.to_thread(files.save_snapshot, self.folder / news["file"], model.layout, snapshot)
        self._committing = asyncio.create_task(
            self._commit(news, progress, state, time.time()), name="checkpoint"
        )

    async def _commit(self, news: Pointer, progress: Progress, state: KeptState | None, at: float) -> None:
        """`at` is when the weights were so."""
        for name in news.values():
            await asyncio.to_thread(files.flush, self.folder / name)
        older = self.pointers[0] if self.pointers else {"best": None, "frozen": None}
        newest = {"best": older["best"], "frozen": older["frozen"], "state": None} | news
        if state:
            newest |= state.fields
        newest |= {"rounds": progress.rounds, "steps": progress.steps, "at": at}
        async with self._pointing:
            pointers = self._worth_keeping(self._with_files([newest, *self.pointers]))
            await self.recorder.commit_checkpoints(pointers)
            self.pointers = pointers
        self._save_seconds = time.monotonic() - self._began_at
        self._staged.difference_update(news.values())
        logger.debug("%s: saved %d rounds in %.3f s", self.folder.name, progress.rounds, self._save_seconds)
        await asyncio.to_thread(self._prune)

    def _is_kept(self, rounds: int) -> bool:
        return bool(rounds and self.keep_every and rounds % self.keep_every == 0)

    def _worth_keeping(self, pointers: list[Pointer]) -> list[Pointer]:
        """Of pointers that are ordered from the newest."""
        at_the_end = [pointer for pointer in pointers if pointer.get("state_only_extends")]
        with_state = [pointer for pointer in pointers if pointer.get("state") and pointer not in at_the_end]
        waiting = [pointer for pointer in with_state if pointer["awaits_files"]]
        ready = [pointer for pointer in with_state if not pointer["awaits_files"]]
        # Of those that wait for their files, the oldest will be the first to be of use.
        restore_points = [*waiting[:1], *waiting[-1:], *ready[:KEPT], *at_the_end[:1]]
        kept = pointers[:KEPT]
        for newer, pointer in itertools.pairwise(pointers[KEPT - 1 :]):
            # A round is saved again after its evaluation, and then the newer will do.
            is_asked_for = self._is_kept(pointer["rounds"]) and pointer["rounds"] != newer["rounds"]
            if is_asked_for or pointer in restore_points or pointer.get("finished"):
                kept.append(pointer)
        return kept

    def new_name(self, kind: str, suffix: str = "safetensors") -> str:
        """Of a file that is spared until a pointer names it."""
        name = f"attempt-{self.attempt}/{next(self._numbers)}-{kind}.{suffix}"
        self._staged.add(name)
        (self.folder / name).parent.mkdir(exist_ok=True)
        return name

    def _prune(self) -> None:
        """Safe even if late: a newer owner points only to its own files and to those just committed."""
        for attempt in range(self.attempt + 1):
            folder = self.folder / f"attempt-{attempt}"
            with suppress(OSError):
                # safetensors writes under a temporary name, and this attempt may be staging a model just now.
                pattern = "[0-9]*-*" if attempt == self.attempt else "*"
                found = set(folder.glob(pattern))  # first, or a file staged meanwhile would pass for old
                named = {pointer[key] for pointer in self.pointers for key in PATHS if pointer.get(key)}
                kept = self._staged | named
                for path in found - {self.folder / name for name in kept}:
                    path.unlink(missing_ok=True)
                folder.rmdir()
