"""The worker's core: a hook that a training loop calls after each optimizer step.

It counts steps, ends each interval, and puts merges into the model. Everything that the coordinator wants of
a worker happens inside the hook, between two steps, so the loop around it needs to know nothing of rounds.
Without overlap the hook blocks at a round's end until the merged weights are back. With overlap it hands a
copy of one fragment to a background thread and returns at once.

Every process of a worker has a hook. Only the first has a Leader, which talks to the coordinator, and the
others do as it tells them through the process group. This is the part that jobs/hook.py and scripts/hook.py
share.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from scheduler_app.protocol.layout import FROZEN
from scheduler_app.protocol.messages import Cursor
from scheduler_app.worker.metrics.curves import Curves
from scheduler_app.worker.metrics.devices import peak_memory
from scheduler_app.worker.metrics.tally import Tally, summarize
from scheduler_app.worker.model.group import Group
from scheduler_app.worker.model.model_state import ModelState
from scheduler_app.worker.sync.leader import Leader, Protocol
from scheduler_app.worker.sync.protocol import Figures

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Word(Generic[Answer]):
    """What the first process tells the others."""

    answer: Answer
    changed: list[str] | None  # tensors that they must copy; None is all
    paused: float  # seconds that went to an evaluation


class Sync(Generic[Protocol]):
    def __init__(
        self, state: ModelState, device: torch.device, group: Group, leader: Leader[Protocol] | None
    ) -> None:
        self.state = state
        self.device = device
        self.group = group
        self.leader = leader
        self.fragments = 0
        self.tally = Tally()
        self.curves = Curves(group, device, leader.send_later if leader else None)
        self.began = 0.0  # the training that the tally counts
        self._specs = state.describe() if leader is None else []  # that the other processes go by

    def count_step(self, step: int) -> None:
        """`step` is the loop's count, this one included."""
        self.tally.steps += 1
        self.curves.collect(self.tally, step)
        self.curves.send_if_due()

    def ask_leader(self, ask: Callable[[Leader[Protocol]], Answer]) -> Answer:
        """Every process gets the answer, and what the leader has put into its model meanwhile."""
        word: Any = None
        if leader := self.leader:
            word = Word(ask(leader), leader.replica.take_changed(), leader.take_pause())
        word = self.group.broadcast(word)
        self.began += word.paused
        self.group.copy_from_leader(
            self.state, self._follow_layout() if word.changed is None else word.changed
        )
        return word.answer

    def gather_figures(self, cursor: Cursor, *, complete: bool) -> Figures:
        """Of the training since the last update, from every process."""
        tally = self.tally
        self.curves.send()

        def gather() -> dict[str, Any]:
            own = (tally.totals(), cursor, peak_memory(self.device))
            totals, cursors, peaks = zip(*self.group.all_gather(own), strict=True)
            return summarize(totals) | {"cursors": cursors, "peak_memory": max(peaks)}

        # Reading the tally waits for the device, so it is left to the background where that is possible.
        gathered = None if self.fragments > 1 and self.group.size == 1 else gather()
        timing = {"seconds": time.monotonic() - self.began, "complete": complete}
        return lambda: (gathered or gather()) | timing

    def _follow_layout(self) -> list[str]:
        """The model may have been described anew. Returns the names of all that travels."""
        described: Any = (self.leader.replica.tensors, self.leader.replica.fragments) if self.leader else None
        specs, self.fragments = self.group.broadcast(described)
        if not self.leader and specs != self._specs:
            self.state.adopt(specs, self._specs)
        self._specs = specs
        return [spec.name for spec in specs if spec.role != FROZEN]
