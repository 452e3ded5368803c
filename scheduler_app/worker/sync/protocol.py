"""The worker's end of the protocol, with no thread, socket, clock or tensor.

Two things happen to it. Messages are delivered, which `take` answers with commands. And the training loop
reaches a point where something is due, such as the end of an interval. That may have to wait for the
coordinator, so each such method is a generator: it yields commands, and WAIT when it cannot go on until
another message has been taken. leader.py performs them with threads, and the simulator in the tests without.

The coordinator asks for intervals with Trains, several ahead if the model is cut into fragments. One is
*current*, and the rest are *coming*. This class holds what jobs and scripts share: job_protocol.py and
script_protocol.py say when a Train begins and ends.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from scheduler_app.protocol import messages as m
from scheduler_app.worker.sync.receiver import Delivery
from scheduler_app.worker.sync.weights import Encoded, Weights

Figures = Callable[[], dict[str, Any]]  # an Update's. Reading them may wait for the device


class Wait:
    pass


@dataclass(frozen=True)
class SendUpdate:
    """It is encoded in the background, while training goes on."""

    train: m.Train
    encode: Callable[[], Encoded]
    figures: Figures
    step: int  # that a script has reached

    def message(self, encoded: Encoded) -> m.Update:
        figures = self.figures()
        return m.Update(self.train.id, **figures, buffers=encoded.buffers, size=encoded.size, step=self.step)


WAIT = Wait()
Command = m.FromWorker | SendUpdate  # a message is sent as it is
Outcome = TypeVar("Outcome")
Waiting = Generator[Command | Wait, None, Outcome]


class WorkerProtocol:
    def __init__(self, weights: Weights, ready: m.Ready) -> None:
        self.weights = weights
        self.ready = ready
        self.current: m.Train | None = None
        self.coming: deque[m.Train] = deque()
        self.starts_afresh = False  # from the base, with the next Train
        # These three are numbers of intervals.
        self.hurried_through = -1
        self.merged_through = -1
        self.loaded_through = -1  # the last merge whose base was loaded

    @property
    def overlaps(self) -> bool:
        return self.weights.fragments > 1

    def take(self, delivery: Delivery) -> list[Command]:
        message = delivery.message
        if isinstance(message, m.Base):
            self.merged_through = max(self.merged_through, message.interval)
        elif isinstance(message, m.Train):
            self.coming.append(message)
            if message.cursors is not None:
                self.starts_afresh = True
        elif isinstance(message, m.Hurry):
            self.hurried_through = max(self.hurried_through, message.interval)
        elif isinstance(message, m.Reset):
            self.drop_trains()
            self.weights.forget_residuals()
        elif delivery.voids_base:
            self.drop_trains()
            self.hurried_through = self.merged_through = self.loaded_through = -1
        if isinstance(message, m.Rejoin):
            self.weights.forget_merges()
            return [replace(self.ready, tensors=list(self.weights.tensors))]
        return []

    def drop_trains(self) -> None:
        self.current = None
        self.coming.clear()

    def begin_train(self) -> m.Train:
        """Makes the next one current, with every merge so far in the model."""
        self.current = self.coming.popleft()
        has_new_base = not self.overlaps and self.merged_through > self.loaded_through
        if self.starts_afresh or has_new_base:
            self.starts_afresh = False
            self.loaded_through = self.merged_through
            self.weights.load_base()
        self.weights.apply_merges()
        return self.current

    def await_earlier_merge(self) -> Waiting[m.Train | None]:
        """A fragment has one update under way at most. Returns the current Train, unless that is void now."""
        while self.current and self.weights.awaits_merge(self.current):
            yield WAIT
        return self.current

    def send_update(
        self, train: m.Train, figures: Figures, shares: Mapping[int, float], step: int = 0
    ) -> Waiting[None]:
        if train.ends_round:
            tensors = self.weights.changed_tensors(thoroughly=train.evaluates or train.is_last)
            if tensors is not None:
                yield m.Changed(list(tensors))
        yield SendUpdate(train, self.weights.take_update(train, shares), figures, step)
