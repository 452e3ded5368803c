"""The checkpoints of a run that merges on a node. They come home in the background, and hold up no merge.

A round's end is *captured* in the depot, which takes a moment, and waits there. The home line may need
minutes for one, and traffic is paid for, so checkpoints get a share of its time. A capture that is still
waiting gives way to a newer one, unless `keep-every` asks for it, or it has a script's state and the newer
has none.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from torch import Tensor

from scheduler_app.engine.attempt import Attempt
from scheduler_app.engine.core.failures import MergerLost
from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.depots.depot import DepotLost
from scheduler_app.engine.depots.node_merger import Capture, NodeMerger
from scheduler_app.engine.sessions.post import NotToBeHad
from scheduler_app.engine.storage import checkpoint_files as files
from scheduler_app.engine.storage.checkpoint_files import Snapshot
from scheduler_app.engine.storage.checkpoints import INTERVAL, Checkpoints, Pointer
from scheduler_app.engine.storage.restore_points import KeptState
from scheduler_app.engine.tasks import Changes

HOME_SHARE = 0.2  # of the time
CAPTURE_SHARE = 0.03
MOST_WAITING = 4  # past that, `keep-every` asks for more than the link carries, and merges wait
LOST = (NotToBeHad, DepotLost, MergerLost)


@dataclass(frozen=True)
class PostedState:
    path: str
    bring_home: Callable[[], Awaitable[KeptState]]


@dataclass(frozen=True)
class Best:
    name: str
    progress: Progress
    capture: Capture


@dataclass(eq=False)
class Save:
    progress: Progress
    capture: Capture
    state: KeptState | PostedState | None
    best: Best | None
    at: float = field(default_factory=time.time)


class Homecoming(Checkpoints):
    model: NodeMerger

    def __init__(self, attempt: Attempt, model: NodeMerger, pointers: list[Pointer]) -> None:
        super().__init__(attempt.assignment, model, pointers, attempt.recorder)
        self.timeline = attempt.timeline
        self._run = attempt.run
        self._best_at_home = attempt.run.progress.best  # its score
        self.bring_frozen_home: Callable[[], Awaitable[dict[str, Tensor]]] | None = None
        self._posted_state: PostedState | None = None  # like `state`, but still in the depot
        self._models: dict[str, Best] = {}  # that are staged, by name
        self._waiting: list[Save] = []
        self._under_way: Save | None = None
        self._being_written: set[str] = set()
        self._download: asyncio.Task[tuple[Pointer, KeptState | None]] | None = None
        self._captured_at = self._next_at = -math.inf
        self._last: Capture | None = None
        self._capture_seconds = 0.0
        self._changes = Changes()

    @property
    def seconds_between(self) -> float:
        return self._save_seconds / HOME_SHARE

    def offer(self, progress: Progress, *, ends_round: bool = False) -> None:
        super().offer(progress, ends_round=ends_round)
        self._capture_seconds = (self._last and self._last.seconds) or self._capture_seconds
        has_waited = time.monotonic() - self._captured_at >= max(
            INTERVAL, self._capture_seconds / CAPTURE_SHARE
        )
        if has_waited or self.best or self._posted_state or self.state or self._is_kept(progress.rounds):
            self._capture_offer()

    def offer_posted_state(self, state: PostedState, progress: Progress, *, awaits_files: bool) -> None:
        self.drop_state()
        self._posted_state = state
        if awaits_files:
            self._awaiting_files[state.path] = time.monotonic()
        self.offer(progress)

    @asynccontextmanager
    async def changing_weights(self) -> AsyncIterator[None]:
        async with self._weights:
            while len(self._waiting) > MOST_WAITING:
                self._bring_next()
                await self._committed()
            self._offered = None
            self._is_between_rounds = False
            self.drop_state()
            yield

    async def stage_model(self, progress: Progress, *, exact: bool) -> str:
        async with self._weights:
            name = self.new_name("best")
            self._models[name] = Best(name, progress, self.model.capture(of_base=not exact))
        return name

    async def keep_saving(self) -> None:
        while True:
            await self._changes.until(lambda: bool(self._waiting))
            with suppress(TimeoutError):
                async with asyncio.timeout(self._next_at - time.monotonic()):
                    await self._changes.until(lambda: any(map(self._is_asked_for, self._waiting)))
            self._bring_next()
            await self._committed()

    async def save(self) -> None:
        """Returns once the newest is home, or is lost."""
        self._capture_offer()
        under_way = self._under_way
        if self._waiting and under_way and self._download and self._gives_way(under_way, self._waiting[0]):
            is_same = under_way.capture is self._waiting[0].capture
            if not (is_same or under_way.best):
                self._download.cancel()
        await self._committed()
        while self._waiting or self._under_way:  # another caller may have begun the last
            self._bring_next()
            await self._committed()

    def drop_state(self) -> None:
        """Its save has it by now, and sees to its file."""
        self.state = self._posted_state = None

    def _discard(self, staged: str) -> None:
        self._models.pop(staged, None)
        self._staged.discard(staged)

    def _capture_offer(self) -> None:
        progress, self._offered = self._offered, None
        if progress is None:
            return
        best = self._models.pop(self.best) if self.best else None
        self.best = None
        self._last = self.model.capture()
        self._captured_at = time.monotonic()
        save = Save(progress, self._last, self.state or self._posted_state, best)
        while self._waiting and self._gives_way(self._waiting[-1], save):
            self._let_give_way(self._waiting.pop(), save)
        self._waiting.append(save)
        self._changes.note()

    def _is_asked_for(self, save: Save) -> bool:
        return self._is_kept(save.progress.rounds) or save.best is not None

    def _gives_way(self, older: Save, newer: Save) -> bool:
        is_kept = self._is_kept(older.progress.rounds) and older.progress.rounds != newer.progress.rounds
        return not is_kept and (older.state is None or newer.state is not None)

    def _let_give_way(self, older: Save, newer: Save) -> None:
        if newer.best and older.best:
            self._discard(older.best.name)
        newer.best = newer.best or older.best
        if older.state and older.state is not newer.state:
            self._staged.discard(older.state.path)

    def _bring_next(self) -> None:
        if self._waiting and not self._under_way:
            save = self._under_way = self._waiting.pop(0)
            self._download = asyncio.create_task(self._write(save), name="checkpoint-download")
            self._committing = asyncio.create_task(self._see_through(save, self._download), name="checkpoint")

    async def _see_through(
        self, save: Save, download: asyncio.Task[tuple[Pointer, KeptState | None]]
    ) -> None:
        self._began_at = time.monotonic()
        try:
            await asyncio.wait([download])
            if not download.cancelled():
                news, state = download.result()
                await self._commit(news, save.progress, state, save.at)
                self._best_at_home = save.progress.best if save.best else self._best_at_home
                self._next_at = self._began_at + max(INTERVAL, self.seconds_between)
        except LOST:
            if save.best and self._run.progress.best == save.progress.best:  # or none would replace it
                self._run.change_progress(best=self._best_at_home)
            if save.best or self._is_kept(save.progress.rounds):
                what = "best model so far" if save.best else "checkpoint that keep-every asks for"
                self.timeline.warn(f"The {what}, of step {save.progress.steps:,}, was lost with its machine.")
        finally:
            self._staged -= self._being_written  # what was not committed is pruned
            self._under_way = None

    async def _write(self, save: Save) -> tuple[Pointer, KeptState | None]:
        """Returns what the pointer to it must name."""
        name = self.new_name("latest")
        self._being_written = {name}
        news: Pointer = {"file": await self._write_model(name, save.progress, save.capture)}
        state = await self._state_of(save)
        if state:
            news["state"] = state.path
        if best := save.best:
            news["best"] = await self._write_model(best.name, best.progress, best.capture, is_best=True)
        if self.bring_frozen_home and (frozen := await self.bring_frozen_home()):
            news["frozen"] = self.new_name("frozen")
            await asyncio.to_thread(files.save, self.folder / news["frozen"], frozen)
            self.bring_frozen_home = None
        return news, state

    async def _write_model(
        self, name: str, progress: Progress, capture: Capture, *, is_best: bool = False
    ) -> str:
        tensors = await capture.bring_home()
        snapshot = Snapshot(progress, tensors.weights, tensors.buffers, None if is_best else tensors.momentum)
        await asyncio.to_thread(files.save_snapshot, self.folder / name, capture.layout, snapshot)
        return name

    async def _state_of(self, save: Save) -> KeptState | None:
        """Without it the checkpoint is no restore point, and is still worth having."""
        if not isinstance(save.state, PostedState):
            return save.state
        with suppress(*LOST):
            return await save.state.bring_home()
        return None
