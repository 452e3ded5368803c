"""The worker's core: a hook that a training loop calls after each optimizer step.

It counts steps, ends each interval, and puts merges into the model. Everything that the coordinator wants of
a worker happens inside the hook, between two steps, so the loop around it needs to know nothing of rounds.
Without overlap the hook blocks at a round's end until the merged weights are back. With overlap it hands a
copy of one fragment to a background thread and returns at once.

Every process of a worker has a hook. Only the first has a Leader, which talks to the coordinator, and the
others do as it tells them through the process group.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, Protocol

import torch

from scheduler_app.protocol.layout import FROZEN
from scheduler_app.protocol.messages import Cursor, Train
from scheduler_app.worker.metrics.curves import Curves
from scheduler_app.worker.metrics.devices import peak_memory
from scheduler_app.worker.metrics.tally import Tally, summarize
from scheduler_app.worker.model.group import Group
from scheduler_app.worker.model.model_state import ModelState
from scheduler_app.worker.sync.leader import Leader, News, Start


class Loop(Protocol):
    """What the hook asks of the loop that calls it."""

    def begin_interval(self, start: Start) -> None: ...

    def end_interval(self) -> Cursor:
        """Returns the place in its own data."""


class Sync:
    train: Train

    def __init__(
        self, loop: Loop, state: ModelState, device: torch.device, group: Group, leader: Leader | None
    ) -> None:
        self.loop, self.state, self.device, self.group, self.leader = loop, state, device, group, leader
        self.fragments = 0
        self._specs = state.describe() if leader is None else []  # that the other processes go by
        self.tally = Tally()
        self.curves = Curves(group, device, leader.send_later if leader else None)
        self._share = 0.0  # of the interval that is done
        self._steps_left = 0
        self._began = 0.0

    @property
    def progress(self) -> float:
        """From 0 to 1 over the run, before the coming step."""
        start, length, total = self.train.progress
        return min(1.0, max(0.0, start + self._share * length) / total)

    @property
    def step(self) -> int:
        """Of the run, before the coming step. A worker that was hurried is behind it."""
        return self.train.step + self.train.steps - self._steps_left

    def start(self) -> None:
        """Returns once the model holds the run's weights."""
        start: Start = self._from_leader(Leader.next_interval)
        self._follow_leader(start.changed)
        self.train, self.tally = start.train, Tally()
        # Steps that a hurried worker left out are made up if it can, but no more than a round of them.
        may_catch_up = self.fragments > 1 and start.cursors is None
        self._steps_left = self.train.steps + may_catch_up * min(
            self._steps_left, self.train.steps * self.fragments
        )
        self._share = 0.0 if self.train.seconds else (self.train.steps - self._steps_left) / self.train.steps
        self.loop.begin_interval(start)
        self._began = time.monotonic()

    def after_step(self, step: int) -> None:
        """`step` is the loop's count, this one included."""
        train, tally = self.train, self.tally
        tally.steps += 1
        self.curves.collect(tally, step)
        self.curves.send_if_due()
        news = News()
        if self.fragments > 1:
            news = self._from_leader(Leader.poll)
            self.group.copy_from_leader(self.state, news.changed)
            self._began += news.paused
        elif self.leader:
            self.leader.report_progress()

        if train.seconds:
            self._share = self.group.broadcast((time.monotonic() - self._began) / train.seconds)
            is_complete = (
                self._share * (1 + 0.5 / tally.steps) >= 1
            )  # stop at the step that ends nearest to it
        else:
            self._steps_left -= 1
            self._share, is_complete = (train.steps - self._steps_left) / train.steps, not self._steps_left
        if news.was_passed_over or train.seconds:
            self._steps_left = 0
        if is_complete or news.must_hurry or news.was_passed_over:
            self.end_interval(complete=is_complete and not news.was_passed_over)

    def end_interval(self, *, complete: bool = False) -> None:
        """The loop calls this itself if it runs out of data."""
        self._send_update(complete=complete)
        self.start()

    def _follow_leader(self, changed: list[str] | None) -> None:
        if changed is None:
            specs, self.fragments = self._from_leader(
                lambda leader: (leader.replica.layout.specs, len(leader.replica.parts))
            )
            if not self.leader and specs != self._specs:
                self.state.adopt(specs, self._specs)
            self._specs, changed = specs, [spec.name for spec in specs if spec.role != FROZEN]
        self.group.copy_from_leader(self.state, changed)

    def _send_update(self, *, complete: bool) -> None:
        figures = self._figures(complete=complete)
        if self.leader:
            self.leader.send_update(figures)

    def _figures(self, *, complete: bool) -> Callable[[], dict[str, Any]]:
        tally, cursor = self.tally, self.loop.end_interval()
        self.curves.send()

        def gather() -> dict[str, Any]:
            own = (tally.totals(), cursor, peak_memory(self.device))
            totals, cursors, peaks = zip(*self.group.all_gather(own), strict=True)
            return summarize(totals) | {"cursors": cursors, "peak_memory": max(peaks)}

        # Reading the tally waits for the device, so it is left to the background where that is possible.
        gathered = None if self.fragments > 1 and self.group.size == 1 else gather()
        timing = {"seconds": time.monotonic() - self._began, "complete": complete}
        return lambda: (gathered or gather()) | timing

    def _from_leader(self, ask: Callable[[Any], Any]) -> Any:
        return self.group.broadcast(ask(self.leader) if self.leader else None)
