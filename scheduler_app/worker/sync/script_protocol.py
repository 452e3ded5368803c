"""The protocol for a script, whose workers keep in step (engine/core/in_step.py).

An interval ends at a step of the script's own loop. A worker answers every Train whose end it has reached,
and may be past it, if that is a meeting. It then sends the share of its change that the steps up to the
meeting stand for, and keeps the rest in its weights for later updates. So a merge holds just the training up
to its step, and in the end each worker's steps weigh the same.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from scheduler_app.protocol import messages as m
from scheduler_app.worker.sync.protocol import WAIT, Command, Figures, Waiting, WorkerProtocol
from scheduler_app.worker.sync.receiver import Delivery
from scheduler_app.worker.sync.weights import Values, Weights


@dataclass(frozen=True)
class Turn:
    is_due: bool  # an update
    keeper: int | None  # if the script's state is to be kept, the worker that sends it
    final_step: int | None  # once the model holds the final weights


@dataclass(frozen=True)
class Sent:
    """The last update of one fragment."""

    interval: int
    since: int  # it holds the training from this step
    up_to: int


class ScriptProtocol(WorkerProtocol):
    def __init__(self, weights: Weights, ready: m.Ready, rank: int) -> None:
        super().__init__(weights, ready)
        self.rank = rank
        self.restore: m.Restore | None = None
        self.restored_state: list[bytes] = []
        self.final_weights: Values = None
        self._step: int | None = None  # of the loop, once it has started
        self._first_step = -1  # of those that the base lacks, for a fragment that has not been sent
        self._merged_step = -1  # the model holds the merge at this step, or did when it was there
        self._exact_step = -1  # the same, for the exact weights
        self._step_seen_last = -1  # its loop ended with the merge at this step, under an earlier coordinator
        self._final_step: int | None = None
        self._exact: Values = None
        self._answered: m.Train | None = None
        self._was_whole = False  # that update had every fragment
        self._sent: dict[int, Sent] = {}  # by fragment
        self._keeper: int | None = None
        self._is_finishing = False
        self._was_outrun = False  # by the others, whose loops are longer
        self._was_taken_over = False  # by another coordinator, whose base must leave the model as it is

    def take(self, delivery: Delivery) -> list[Command]:
        match message := delivery.message:
            case m.Train() if message.voids_from is not None:
                self._void(message.voids_from)
            case m.Restore():
                self._take_restore(message, delivery.state)
            case m.Keep():
                self._keeper = self.rank
            case m.Exact():
                self._exact = delivery.values
            case m.Final():
                self._take_final(message.step, delivery.values)
            case m.Describe():
                self._first_step = max((sent.up_to for sent in self._sent.values()), default=self._first_step)
                self._sent = {}
            case m.Rejoin():
                self._was_taken_over = self._step is not None
                self.restore = self.restore if self._was_taken_over else None
                self.ready = replace(self.ready, step=self._step, was_outrun=self._was_outrun)
                self._answered = None
                if self._is_finishing and self._merged_step == self._step:
                    self._step_seen_last = self._merged_step
                self._merged_step = -1
                self._sent = {}
        return super().take(delivery)

    def await_restore(self) -> Waiting[m.Restore]:
        """Until the model holds the weights to start from. Before then, the script has not joined."""
        while not (self.restore and (self.coming or self._final_step is not None)):
            yield WAIT
        restore = self.restore
        self._step = self._merged_step = self._exact_step = restore.step
        if self._final_step is None:
            yield from self._begin_train()
        return restore

    def turn_at(self, step: int) -> Waiting[Turn]:
        """After each step, and after each update. It waits only if there is nothing to train on."""
        self._step = step
        is_due = yield from self._await_due(step)
        if self._final_step is None:  # a base that was late would be added to the final weights
            self.weights.apply_merges()
        return Turn(is_due, self.take_keeper(), self._final_step)

    def take_keeper(self) -> int | None:
        keeper, self._keeper = self._keeper, None
        return keeper

    def answer(self, figures: Figures) -> Waiting[None]:
        """Sends the update that is due."""
        step = self._step or 0
        train = yield from self.await_earlier_merge()
        while not train:  # it was made void meanwhile
            if not (yield from self._await_due(step)):
                return
            train = yield from self.await_earlier_merge()
        reached = min(step, train.end)
        shares = {}
        for fragment in train.fragments:
            since = self._sent[fragment].up_to if fragment in self._sent else self._first_step
            is_ahead = step > max(train.end, since)
            shares[fragment] = max(0, train.end - since) / (step - since) if is_ahead else 1
            self._sent[fragment] = Sent(train.number, since, reached)
        self._answered = train
        self._was_outrun |= step < train.end
        self._was_whole = len(train.fragments) == self.weights.fragments
        self.current = None
        if train.keeper is not None:
            self._keeper = train.keeper
        yield from self.send_update(train, figures, shares, reached)

    def meet(self, step: int, take_figures: Callable[[], Figures]) -> Waiting[None]:
        """Until the model holds the merge at `step`."""
        own_step = step
        while self._merged_step != (step := self._or_later(own_step)):
            if not self._was_taken_over:  # or else a meeting is coming anyway
                yield m.Looking(step)
            while self.current and self.current.end > step:
                yield WAIT
            while (yield from self._await_due(step)):
                yield from self.answer(take_figures())

    def _or_later(self, step: int) -> int:
        """Workers with longer loops may have taken the run past it."""
        if self._was_outrun and self._answered and self._final_step is None:
            return max(step, self._answered.end)
        return step

    def fetch_exact(self, step: int, take_figures: Callable[[], Figures]) -> Waiting[None]:
        """After `meet`. A compressed base is a little off the weights that `export` gives."""
        step = self._or_later(step)
        while self.weights.is_lossy and self._exact_step != step:
            yield m.WantExact()
            while self._exact is None and self._merged_step == step:
                yield WAIT
            if self._exact is None:  # another coordinator has taken over
                yield from self.meet(step, take_figures)
            else:
                self.weights.load_exact(self._exact)
                self._exact = None
                self._exact_step = step

    def serve_until(
        self, has_answer: Callable[[], bool], step: int, take_figures: Callable[[], Figures]
    ) -> Waiting[None]:
        """While the script waits in a collective.

        It is hurried if the others' loops have taken more steps.
        """
        # No step may be taken between an update and the next Train, whose base may replace the weights.
        while not (has_answer() and (self.current or self._final_step is not None)):
            if self._final_step is not None or not (self.current or self.coming):
                yield WAIT
            elif not self.current:
                yield from self._begin_train()
            elif self.current.end <= step or self.hurried_through >= self.current.number:
                yield from self.answer(take_figures())
            else:
                yield WAIT

    def finish(self, step: int) -> Waiting[None]:
        """From now on an update is due only when it is hurried for."""
        self._is_finishing = True
        yield m.Finishing(step)

    def _await_due(self, step: int) -> Waiting[bool]:
        while self._final_step is None:
            if not self.current and self.coming:
                yield from self._begin_train()
            elif self.current and not self._is_finishing:
                return self.current.end <= step
            elif self.current and self.hurried_through >= self.current.number:
                return True
            else:
                yield WAIT
        return False

    def _begin_train(self) -> Waiting[None]:
        was_taken_over, self._was_taken_over = self._was_taken_over, False
        if was_taken_over:
            self.starts_afresh = False
            self.weights.ignore_merges()
        train = self.begin_train()
        if last := self._answered:
            was_void = train.voids_from is not None and train.voids_from <= last.number
            # No Train follows a merge of every fragment until that merge is back.
            if self._was_whole and not was_void:
                self._merged_step = train.step
        if was_taken_over and self._is_finishing:
            yield m.Finishing(self._step or 0)

    def _void(self, first: int) -> None:
        """A meeting takes the place of the intervals from `first` on."""
        self.coming = deque(train for train in self.coming if train.number < first)
        if self.current and self.current.number >= first:
            self.current = None
        for fragment, sent in self._sent.items():
            if sent.interval >= first:
                self.weights.forget_update(fragment)
                self._sent[fragment] = Sent(-1, sent.since, sent.since)

    def _take_restore(self, restore: m.Restore, state: list[bytes]) -> None:
        """It also comes from a coordinator that takes over, and says how far that one's base is."""
        self.restore = restore
        self.restored_state = state
        self._first_step = restore.step
        for fragment, behind in enumerate(restore.behind):
            self._sent[fragment] = Sent(-1, restore.step - behind, restore.step - behind)

    def _take_final(self, step: int, values: Values) -> None:
        # A script that has seen this merge may have changed the model since, as by loading its best.
        if step in (self._merged_step, self._step_seen_last):
            self.weights.load_exact(values)
        else:
            self.weights.load(values)
        self._final_step = self._merged_step = self._exact_step = step
        self.final_weights = values
        self.drop_trains()
