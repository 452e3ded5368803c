"""The protocol for a job, which trains for as long as it is told to (engine/core/hurrying.py).

An interval ends after its steps or its seconds, or sooner if the worker is hurried or passed over.
"""

from __future__ import annotations

from dataclasses import dataclass

from scheduler_app.protocol import messages as m
from scheduler_app.worker.sync.protocol import WAIT, Command, Figures, Waiting, WorkerProtocol
from scheduler_app.worker.sync.receiver import Delivery
from scheduler_app.worker.sync.weights import Weights


@dataclass(frozen=True)
class Start:
    train: m.Train
    ranges: list[m.Range]  # all the data that has been dealt since the last Start
    cursors: list[m.Cursor] | None  # if given, earlier data is void
    was_reset: bool


@dataclass(frozen=True)
class News:
    must_hurry: bool = False
    was_passed_over: bool = False


class JobProtocol(WorkerProtocol):
    def __init__(self, weights: Weights, ready: m.Ready) -> None:
        super().__init__(weights, ready)
        # These go into the next Start.
        self._ranges: list[m.Range] = []
        self._cursors: list[m.Cursor] | None = None
        self._was_reset = False

    def take(self, delivery: Delivery) -> list[Command]:
        message = delivery.message
        if isinstance(message, m.Train):
            self._ranges += message.ranges
            if message.cursors is not None:
                self._cursors = message.cursors
        elif isinstance(message, m.Reset):
            self._ranges = []
            self._was_reset = True
        elif delivery.voids_base:
            self._ranges = []
        return super().take(delivery)

    def next_interval(self) -> Waiting[Start]:
        while not self._next_open_train():
            yield WAIT
        start = Start(self.begin_train(), self._ranges, self._cursors, self._was_reset)
        self._ranges = []
        self._cursors = None
        self._was_reset = False
        return start

    def after_step(self) -> News:
        """Needed only with overlap, where merges come back in the middle of an interval."""
        self.weights.apply_merges()
        if not self.current:
            return News(must_hurry=True, was_passed_over=True)
        number = self.current.number
        return News(self.hurried_through >= number, self.merged_through >= number)

    def end_interval(self, figures: Figures) -> Waiting[None]:
        # An interval that was merged without this worker needs no answer, but the next may be waiting for
        # one.
        if self.current and self.current.number <= self.merged_through:
            later = self._next_open_train()
            if later and not later.is_last:
                self.current = self.coming.popleft()
        train = yield from self.await_earlier_merge()
        if train:
            yield from self.send_update(train, figures, dict.fromkeys(train.fragments, 1))

    def _next_open_train(self) -> m.Train | None:
        while self.coming and self.coming[0].number <= self.merged_through:
            self.coming.popleft()
        return self.coming[0] if self.coming else None


class Countdown:
    """Tells when an interval ends. Every process of a worker has one, so that they need not ask the first."""

    train: m.Train

    def __init__(self) -> None:
        self.is_complete = False  # it has taken all its steps
        self._steps_left = 0
        self._steps_taken = 0
        self._share = 0.0  # of the interval that is done

    @property
    def progress(self) -> float:
        """From 0 to 1 over the run, before the coming step."""
        start, length, total = self.train.progress
        return min(1.0, max(0.0, start + self._share * length) / total)

    @property
    def step(self) -> int:
        """Of the run, before the coming step. A worker that was hurried is behind it."""
        return self.train.end - self._steps_left

    def begin(self, start: Start, fragments: int) -> None:
        train = self.train = start.train
        # Steps that a hurried worker left out are made up if it can, but no more than a round of them.
        may_catch_up = fragments > 1 and start.cursors is None
        left_out = min(self._steps_left, train.steps * fragments) if may_catch_up else 0
        self._steps_left = train.steps + left_out
        self._steps_taken = 0
        self._share = 0.0 if train.seconds else -left_out / train.steps
        self.is_complete = False

    def count_step(self, news: News, seconds: float) -> bool:
        """Whether the interval ends here. `seconds` of it have passed, which matters only if it is timed."""
        train = self.train
        self._steps_taken += 1
        if train.seconds:
            self._steps_left = 0
            self._share = seconds / train.seconds
            half_a_step = self._share / self._steps_taken / 2
            is_done = self._share + half_a_step >= 1  # this step ends nearest to its time
        else:
            self._steps_left -= 1
            self._share = (train.steps - self._steps_left) / train.steps
            is_done = not self._steps_left
        if news.was_passed_over:
            self._steps_left = 0
        self.is_complete = is_done and not news.was_passed_over
        return is_done or news.must_hurry or news.was_passed_over
