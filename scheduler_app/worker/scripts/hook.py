"""The hook of sync/hook.py for a script.

Only a worker's first process knows the Trains. It tells the others when an update is due. It also holds a
meeting alone, since a script may save the model in that process only. The others get the merge at their next
step.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import torch

from scheduler_app.protocol import messages as m
from scheduler_app.worker.metrics.tally import Tally, summarize
from scheduler_app.worker.model.group import Group
from scheduler_app.worker.model.model_state import ModelState
from scheduler_app.worker.sync.hook import Sync
from scheduler_app.worker.sync.leader import Leader
from scheduler_app.worker.sync.protocol import Figures
from scheduler_app.worker.sync.script_protocol import ScriptProtocol, Turn


class ScriptSync(Sync[ScriptProtocol]):
    def __init__(
        self,
        cursor: Callable[[], m.Cursor],
        state: ModelState,
        device: torch.device,
        group: Group,
        leader: Leader[ScriptProtocol] | None,
    ) -> None:
        super().__init__(state, device, group, leader)
        self.cursor = cursor
        self.keeper: int | None = None  # while the script's state is still to be kept
        self.final_step: int | None = None  # once the model holds the final weights

    def await_restore(self) -> m.Restore:
        return self.ask_leader(lambda leader: leader.see_through(leader.protocol.await_restore()))

    def after_step(self, step: int) -> None:
        self.count_step(step)
        self.keep_pace(step)

    def keep_pace(self, step: int) -> None:
        """Sends every update that is due at this step."""
        while self._is_due(step):
            figures = self._take_figures(alone=False)
            if self.leader:
                self.leader.see_through(self.leader.protocol.answer(figures))

    def meet(self, step: int, *, is_exact: bool = False) -> None:
        """Returns once the first process's model holds the merge at `step`."""
        if not self.leader:
            return
        protocol = self.leader.protocol
        take_figures = partial(self._take_figures, alone=self.group.size > 1)
        self.leader.see_through(protocol.meet(step, take_figures))
        if is_exact:
            self.leader.see_through(protocol.fetch_exact(step, take_figures))
        self._after_waiting(protocol.take_keeper())

    def serve_until(self, has_answer: Callable[[], bool], step: int) -> None:
        assert self.leader
        take_figures = partial(self._take_figures, alone=self.group.size > 1)
        self.leader.see_through(self.leader.protocol.serve_until(has_answer, step, take_figures))

    def finish(self, step: int) -> None:
        """Returns once the model holds the final weights."""
        self.curves.send()
        if self.leader:
            self.leader.see_through(self.leader.protocol.finish(step))
        self.keep_pace(step)

    def _is_due(self, step: int) -> bool:
        def take_turn(leader: Leader[ScriptProtocol]) -> Turn:
            leader.report_progress()
            return leader.see_through(leader.protocol.turn_at(step))

        turn = self.ask_leader(take_turn)
        self.final_step = turn.final_step
        self._after_waiting(turn.keeper)
        return turn.is_due

    def _after_waiting(self, keeper: int | None) -> None:
        if keeper is not None:
            self.keeper = keeper
        if not self.tally.steps:  # the wait for a merge is no training
            self.began = time.monotonic()

    def _take_figures(self, *, alone: bool) -> Figures:
        figures = self._own_figures() if alone else self.gather_figures(self.cursor(), complete=True)
        lr = self.tally.lr
        self.tally = Tally()
        self.tally.lr = lr
        self.began = time.monotonic()
        return figures

    def _own_figures(self) -> Figures:
        """The other processes' samples and values go into the next update."""
        figures = summarize([self.tally.totals()])
        figures |= {"cursors": [self.cursor()] * self.group.size, "peak_memory": 0}
        figures |= {"seconds": time.monotonic() - self.began, "complete": True}
        return lambda: figures
