"""The hook of sync/hook.py for a script, whose workers keep in step.

An interval ends at a step of the script's own loop. A worker answers every Train whose end it has reached,
and may be past it, if that is a meeting (engine/core/script_state.py). It then sends the share of its change
that the steps up to the meeting stand for, and keeps the rest in its weights for later updates. So a merge
holds just the training up to its step, and in the end each worker's steps weigh the same.

Only a worker's first process knows the Trains. It tells the others when an update is due. It also holds a
meeting alone, since a script may save the model in that process only. The others get the merge at their next
step.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from threading import Event
from typing import Any

from scheduler_app.protocol import messages as m
from scheduler_app.worker.metrics.tally import Tally, summarize
from scheduler_app.worker.sync.hook import Sync
from scheduler_app.worker.sync.leader import Figures, Leader
from scheduler_app.worker.sync.replica import Values


@dataclass(frozen=True)
class Turn:
    """What the first process tells the others."""

    changed: list[str] | None  # tensors that they must copy; None is all
    is_due: bool  # an update
    keeper: int | None  # if the script's state is to be kept, the worker that sends it
    final_step: int | None


class ScriptLeader(Leader):
    def __init__(self, *arguments: Any) -> None:
        self.restore: m.Restore | None = None
        self.restored_parts: list[bytes] = []
        self._merged_step = -1  # the model holds the merge at this step, or did when it was there
        self._first_step = self._exact_step = -1
        self._answered: m.Train | None = None
        self._sent_in: dict[int, int] = {}  # by fragment, the interval of its last update
        # By fragment, the step up to which its updates hold the training: the last one, and the one before.
        self._sent_up_to: dict[int, int] = {}
        self._merged_up_to: dict[int, int] = {}
        self._keeper: int | None = None
        self._is_finishing = self._was_whole = False
        self._step: int | None = None  # of the loop, once it has started
        self._was_taken_over = False  # by another coordinator, whose base must leave the model as it is
        self._exact: Values | None = None
        self._final_step: int | None = None
        super().__init__(*arguments)

    def await_restore(self) -> m.Restore:
        self._serve(until=lambda: self.restore is not None)
        assert self.restore
        self._first_step = self._merged_step = self._exact_step = self.restore.step
        return self.restore

    def turn_at(self, step: int) -> Turn:
        """Does what has come in. It waits only if there is nothing to train on."""
        self._step = step
        self.report_progress()
        self._serve(until=lambda: True)
        is_due = self._await_due(step)
        self.replica.apply_merges()
        return Turn(self.replica.take_changed(), is_due, self.take_keeper(), self._final_step)

    def take_keeper(self) -> int | None:
        keeper, self._keeper = self._keeper, None
        return keeper

    def answer(self, figures: Figures) -> None:
        while not self.send_update(figures):  # its Train was made void while it waited for an earlier merge
            if not self._await_due(self._step or 0):
                return
        train = self._current
        assert train
        for fragment in train.fragments:
            self._sent_in[fragment] = train.number
            self._merged_up_to[fragment] = self._sent_up_to.get(fragment, self._first_step)
            self._sent_up_to[fragment] = self._reached(train)
        self._answered, self._current = train, None
        self._was_whole = len(train.fragments) == len(self.replica.parts)
        self._keeper = self._keeper if train.keeper is None else train.keeper

    def meet(self, step: int, take_figures: Callable[[], Figures]) -> None:
        """Returns once the model holds the merge at `step`."""
        while self._merged_step != step:
            if not self._was_taken_over:  # or else a meeting is coming anyway
                self.send_later(lambda: m.Looking(step))
            self._serve(until=lambda: self._current is None or self._current.end <= step)
            while self._await_due(step):
                self.answer(take_figures())

    def fetch_exact(self, step: int, take_figures: Callable[[], Figures]) -> None:
        """After `meet`. A compressed base is a little off the weights that `export` gives."""
        while self.replica.codec.lossy and self._exact_step != step:
            self.send_later(m.WantExact)
            self._serve(until=lambda: self._exact is not None or self._merged_step != step)
            if self._exact:
                self.replica.load_exact(self._exact)
                self._exact, self._exact_step = None, step
            else:  # another coordinator has taken over
                self.meet(step, take_figures)

    def finish(self, step: int) -> None:
        self._is_finishing = True
        self.send_later(lambda: m.Finishing(step))

    def send_state(self, message: m.Kept, data: Iterator[bytes]) -> None:
        self._outbox.put(partial(self.channel.send, message, data))

    def drain(self) -> None:
        """Waits until all has been sent, since the script may end at any moment, and our threads with it."""
        self._outbox.put((sent := Event()).set)
        while not sent.wait(0.05):
            self._serve(until=lambda: True)

    def _await_due(self, step: int) -> bool:
        while self._final_step is None:
            if self._current is None:
                self._begin_train()
            elif not self._is_finishing:
                return self._current.end <= step
            elif self._hurried >= self._current.number:
                return True
            else:
                self._serve(until=self._has_news_for_a_finished_loop)
        return False

    def _has_news_for_a_finished_loop(self) -> bool:
        return self._final_step is not None or not self._current or self._hurried >= self._current.number

    def _begin_train(self) -> None:
        self._serve(until=lambda: self._final_step is not None or bool(self._coming))
        if self._final_step is not None:
            return
        if self._was_taken_over:
            self._was_taken_over, self._cursors = False, None
            self.replica.ignore_merges()
            if self._is_finishing:
                self.send_later(partial(m.Finishing, self._step or 0))
        train, last = self._take_train(), self._answered
        self._cursors = None
        was_void = last and train.voids_from is not None and train.voids_from <= last.number
        if last and not was_void and self._was_whole:
            self._merged_step = train.step

    def _obey(self, message: m.ToWorker, values: Values | None) -> None:
        match message:
            case m.Train() if message.voids_from is not None:
                self._void(message.voids_from)
                super()._obey(message, values)
            case m.Restore():
                self.restore = message
            case m.Rejoin() if self.ready:
                self._was_taken_over = self._step is not None
                self.ready = replace(self.ready, step=self._step)
                self._answered, self._merged_step, self._sent_in, self._loaded_through = None, -1, {}, -1
                super()._obey(message, values)
            case m.Describe():
                super()._obey(message, values)
                self._sent_in, self._sent_up_to, self._first_step = {}, {}, self._step or self._first_step
            case m.Keep():
                self._keeper = self.replica.setup.rank
            case m.Exact():
                self._exact = values
            case m.Final() if values:
                was_shown = self._merged_step == message.step  # and the script may have changed it since
                self.replica.load_exact(values) if was_shown else self.replica.load(values)
                self._final_step = self._merged_step = self._exact_step = message.step
            case _:
                super()._obey(message, values)

    def _figures_for(self, train: m.Train, figures: Figures) -> Figures:
        reached = self._reached(train)
        return lambda: figures() | {"step": reached}

    def _reached(self, train: m.Train) -> int:
        return min(self._step or 0, train.end)

    def _share_due(self, train: m.Train, fragment: int) -> float:
        step, since = self._step or 0, self._sent_up_to.get(fragment, self._first_step)
        return max(0, train.end - since) / (step - since) if step > max(train.end, since) else 1

    def _void(self, first: int) -> None:
        self._coming = deque(train for train in self._coming if train.number < first)
        if self._current and self._current.number >= first:
            self._current = None
        for fragment in [fragment for fragment, number in self._sent_in.items() if number >= first]:
            self.replica.parts[fragment].sent = None  # no merge will come for it
            self._sent_up_to[fragment] = self._merged_up_to[fragment]
            del self._sent_in[fragment]

    def _take(self, message: m.ToWorker) -> None:
        if isinstance(message, m.Restore):
            self.restored_parts = [self._received(size) for size in message.sizes]
            self._inbox.put((message, None))
        elif isinstance(message, m.Exact | m.Final):
            self._inbox.put((message, self.replica.receive_exact(self.channel)))
        else:
            super()._take(message)

    def _received(self, size: int) -> bytes:
        self.channel.receive_into(memoryview(part := bytearray(size)))
        return bytes(part)


class ScriptSync(Sync):
    leader: ScriptLeader | None
    keeper: int | None = None  # while the script's state is still to be kept
    final_step: int | None = None  # once the model holds the final weights

    def await_restore(self) -> m.Restore:
        return self._from_leader(ScriptLeader.await_restore)

    def keep_pace(self, step: int) -> None:
        """Sends every update that is due at this step."""
        while self._hear(step).is_due:
            figures = self._take_figures(self._figures)
            if self.leader:
                self.leader.answer(figures)

    def after_step(self, step: int) -> None:
        self.tally.steps += 1
        self.curves.collect(self.tally, step)
        self.curves.send_if_due()
        self.keep_pace(step)

    def meet(self, step: int, *, is_exact: bool = False) -> None:
        if self.leader:
            take_figures = partial(self._take_figures, self._own_figures)
            self.leader.meet(step, take_figures)
            if is_exact:
                self.leader.fetch_exact(step, take_figures)
            self._note_keeper(self.leader.take_keeper())
            self._began = self._began if self.tally.steps else time.monotonic()

    def finish(self, step: int) -> None:
        """Returns once the model holds the final weights."""
        self.curves.send()
        if self.leader:
            self.leader.finish(step)
        self.keep_pace(step)

    def _hear(self, step: int) -> Turn:
        turn: Turn = self._from_leader(lambda leader: leader.turn_at(step))
        self._follow_leader(None if turn.final_step is not None else turn.changed)
        self._note_keeper(turn.keeper)
        self.final_step = turn.final_step
        if not self.tally.steps:  # the wait for a merge is no training
            self._began = time.monotonic()
        return turn

    def _note_keeper(self, keeper: int | None) -> None:
        if keeper is not None:
            self.keeper = keeper

    def _take_figures(self, gather: Callable[..., Figures]) -> Figures:
        figures, lr = gather(complete=True), self.tally.lr
        self.tally = Tally()
        self.tally.lr, self._began = lr, time.monotonic()
        return figures

    def _own_figures(self, *, complete: bool) -> Figures:
        """The other processes' samples and values go into the next update."""
        if self.group.size == 1:
            return self._figures(complete=complete)
        figures = summarize([self.tally.totals()])
        figures |= {"cursors": [self.loop.end_interval()] * self.group.size, "peak_memory": 0}
        figures |= {"seconds": time.monotonic() - self._began, "complete": complete}
        return lambda: figures
