"""The part of a worker's first process that talks to the coordinator.

Three threads share the work, so that a slow link never holds up a step. One receives: it brings the base up
to date, and queues all else. One sends: it encodes updates and waits for the link. The training thread alone
touches the model, when the hook calls a method here.
"""

from __future__ import annotations

import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from scheduler_app.protocol import messages as m
from scheduler_app.protocol.layout import TensorSpec
from scheduler_app.worker.channel import Channel, CutShort
from scheduler_app.worker.sync.replica import Replica, Values

PROGRESS_SECONDS = 0.1
Figures = Callable[[], dict[str, Any]]
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class News:
    changed: list[str] | None = field(default_factory=list)  # tensors that the others must copy; None is all
    must_hurry: bool = False
    was_passed_over: bool = False
    paused: float = 0.0  # seconds that went to an evaluation


@dataclass(frozen=True)
class Start:
    train: m.Train
    changed: list[str] | None
    ranges: list[m.Range]  # all the data that has been dealt since the last Start
    cursors: list[m.Cursor] | None  # if given, earlier data is void
    was_reset: bool


class Leader:
    def __init__(self, channel: Channel, replica: Replica, evaluate: Callable[[], dict[str, float]]) -> None:
        self.channel, self.replica, self.evaluate = channel, replica, evaluate
        self._inbox: queue.SimpleQueue[tuple[m.ToWorker, Values | None] | BaseException] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._current: m.Train | None = None
        self._held: list[m.ToWorker] = []  # by the thread that receives
        self._coming: deque[m.Train] = deque()
        self._ranges: list[m.Range] = []
        self._cursors: list[m.Cursor] | None = None
        self._was_reset = False
        self.ready: m.Ready | None = None
        self.keep_state: Callable[[], None] = lambda: None
        self._hurried = -1
        self._has_started_over = threading.Semaphore(0)
        self._loaded_through = -1  # the last merge whose base was loaded
        self._reported_at = self._paused = 0.0
        for work in (self._receive, self._send):
            threading.Thread(target=self._report_errors, args=[work], name=work.__name__, daemon=True).start()

    def report_ready(self, ready: m.Ready) -> None:
        """Through the background, so that it follows whatever was still being sent."""
        self.ready = ready
        self.send_later(lambda: ready)

    def next_interval(self) -> Start:
        """Answers the coordinator until there is something to train on."""
        self._serve(until=lambda: self._next_open_train() is not None)
        train = self._take_train()
        start = Start(train, self.replica.take_changed(), self._ranges, self._cursors, self._was_reset)
        self._ranges, self._cursors, self._was_reset, self._paused = [], None, False, 0.0
        logger.debug("begins interval %d of round %d, %d steps", train.number, train.round, train.steps)
        return start

    def send_later(self, make: Callable[[], m.FromWorker]) -> None:
        """The message is made in the background, where waiting for the device holds up nothing."""
        self._outbox.put(lambda: self.channel.send(make()))

    def poll(self) -> News:
        """Does what has come in, without waiting."""
        number = self._current.number if self._current else -1
        self.report_progress()
        self._serve(until=lambda: True)
        self.replica.apply_merges()
        paused, self._paused = self._paused, 0.0
        must_hurry = self._current is None or self._hurried >= number
        return News(self.replica.take_changed(), must_hurry, self.replica.merged_through >= number, paused)

    def report_progress(self) -> None:
        if (now := time.monotonic()) - self._reported_at > PROGRESS_SECONDS:
            self._reported_at = now
            self._outbox.put(partial(self.channel.send, m.Progressing()))

    def send_update(self, figures: Figures) -> bool:
        """False if its Train has become void."""
        # An interval that was merged without this worker needs no answer, but the next may be waiting for
        # one.
        was_passed_over = self._current and self._current.number <= self.replica.merged_through
        if was_passed_over and (later := self._next_open_train()) and not later.is_last:
            self._current = self._coming.popleft()
        self._serve(until=lambda: not (self._current and self.replica.awaits_merge(self._current)))
        if not (train := self._current):
            return False
        if train.ends_round:
            self._report_changes(thoroughly=train.evaluates or train.is_last)
        encode = self.replica.take_update(train, partial(self._share_due, train))
        figures = self._figures_for(train, figures)

        def send() -> None:
            buffers, size, data = encode()
            self.channel.send(m.Update(train.id, **figures(), buffers=buffers, size=size), data)
            logger.debug(
                "has sent fragments %s of interval %d, %d bytes", train.fragments, train.number, size
            )

        self._outbox.put(send)
        return True

    def _share_due(self, train: m.Train, fragment: int) -> float:
        """Of the fragment's change, for that Train's update."""
        return 1

    def _figures_for(self, train: m.Train, figures: Figures) -> Figures:
        return figures

    def _take_train(self) -> m.Train:
        train = self._current = self._coming.popleft()
        has_new_base = not self.replica.overlaps and self.replica.merged_through > self._loaded_through
        if self._cursors is not None or has_new_base:
            self._loaded_through = self.replica.merged_through
            self.replica.load_base()
        self.replica.apply_merges()
        return train

    def _report_changes(self, *, thoroughly: bool) -> None:
        before = self.replica.layout.specs
        now = self.replica.state.describe(before, thoroughly=thoroughly)
        if {spec.name: spec for spec in now} != {spec.name: spec for spec in before}:
            self.send_later(lambda: m.Changed(list(now)))

    def _next_open_train(self) -> m.Train | None:
        while self._coming and self._coming[0].number <= self.replica.merged_through:
            self._coming.popleft()
        return self._coming[0] if self._coming else None

    def _serve(self, until: Callable[[], bool]) -> None:
        while not (self._inbox.empty() and until()):
            try:
                item = self._inbox.get(timeout=2 * PROGRESS_SECONDS)
            except queue.Empty:
                self.report_progress()  # waiting for the coordinator is no stall
                continue
            if isinstance(item, BaseException):
                raise item
            self._obey(*item)

    def _obey(self, message: m.ToWorker, values: Values | None) -> None:
        match message:
            case m.Train():
                self._coming.append(message)
                self._ranges += message.ranges
                self._cursors = self._cursors if message.cursors is None else message.cursors
            case m.Hurry():
                self._hurried = max(self._hurried, message.interval)
            case m.Reset():
                self._current, self._ranges, self._was_reset = None, [], True
                self._coming.clear()
                self.replica.forget_residuals()
            case m.Evaluate() if values:
                began = time.monotonic()
                with self.replica.holding(values):
                    metrics = self.evaluate()
                self._paused += (seconds := time.monotonic() - began)
                self._outbox.put(partial(self.channel.send, m.Evaluation(metrics, seconds)))
            case m.SendWeights():
                size, data = self.replica.everything(frozen=message.frozen)
                self.channel.send(m.Weights(size), data)
            case m.SendTensors():
                size, data = self.replica.as_they_are(list(map(TensorSpec.from_json, message.tensors)))
                self._outbox.put(partial(self.channel.send, m.Weights(size), data))
            case m.Describe():
                specs, old = list(map(TensorSpec.from_json, message.tensors)), self.replica
                old.state.adopt(specs, old.layout.specs)
                self.replica = Replica(old.state, specs, old.device, old.setup)
                self._start_over()
            case m.Rejoin() if self.ready:
                self.replica.forget_merges()
                self._start_over()
                self.report_ready(replace(self.ready, tensors=list(self.replica.layout.specs)))

    def _start_over(self) -> None:
        self._current, self._ranges, self._hurried = None, [], -1
        self._coming.clear()
        self._has_started_over.release()

    def _receive(self) -> None:
        while True:
            try:
                self._take(self.channel.receive())
            except CutShort as cut:
                self._take(cut.message)

    def _take(self, message: m.ToWorker) -> None:
        held = self._held
        if isinstance(message, m.KeepState):
            self.keep_state()
            os._exit(0)
        elif isinstance(message, m.Describe | m.Rejoin):  # the weights that follow must wait for that
            self._inbox.put((message, None))
            self._has_started_over.acquire()
            held.clear()
        elif isinstance(message, m.Evaluate) and message.size:
            self._inbox.put((message, self.replica.receive_exact(self.channel)))
        else:
            if isinstance(message, m.Base):
                matches = self.replica.receive_base(self.channel, message)
                self.channel.send(m.Synced(message.fragment, matches))
                logger.debug(
                    "has fragment %d as a %s, and it matches: %s", message.fragment, message.form, matches
                )
            held.append(message)
            # Whatever follows a base that went wrong waits until that has been sent again.
            while held and not self.replica.spoiled:
                message = held.pop(0)
                self._inbox.put(
                    (message, self.replica.base_values() if isinstance(message, m.Evaluate) else None)
                )

    def _send(self) -> None:
        while True:
            self._outbox.get()()

    def _report_errors(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._inbox.put(error)
