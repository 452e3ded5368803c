"""Performs the worker's protocol, in the worker's first process.

Three threads share the work, so that a slow link never holds up a step. One receives, through a Receiver, and
queues what it delivers. One sends: it encodes updates and waits for the link. The training thread alone
touches the model and the protocol, when the hook calls a method here.
"""

from __future__ import annotations

import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Generic, TypeVar

from scheduler_app.protocol import messages as m
from scheduler_app.protocol.frames import Bytes
from scheduler_app.protocol.layout import TensorSpec
from scheduler_app.worker.channel import Channel, CutShort
from scheduler_app.worker.sync.protocol import Command, Outcome, SendUpdate, Wait, Waiting, WorkerProtocol
from scheduler_app.worker.sync.receiver import Delivery, Receiver
from scheduler_app.worker.sync.replica import Replica, Values

PROGRESS_SECONDS = 0.1
Protocol = TypeVar("Protocol", bound=WorkerProtocol, covariant=True)
logger = logging.getLogger(__name__)


class Leader(Generic[Protocol]):
    def __init__(
        self, channel: Channel, replica: Replica, protocol: Protocol, evaluate: Callable[[], dict[str, float]]
    ) -> None:
        """Tells the coordinator that the worker is ready."""
        self.channel = channel
        self.replica = replica
        self.protocol = protocol
        self.evaluate = evaluate
        self.keep_state: Callable[[], None] = lambda: None
        self._receiver = Receiver()
        self._inbox: queue.SimpleQueue[Delivery | BaseException] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._has_voided_base = threading.Semaphore(0)
        self._reported_at = 0.0
        self._paused = 0.0
        for work in (self._receive, self._send):
            threading.Thread(target=self._report_errors, args=[work], name=work.__name__, daemon=True).start()
        self.send(protocol.ready)

    # For the thread that trains.

    def see_through(self, waiting: Waiting[Outcome]) -> Outcome:
        """Performs one of the protocol's generators, and answers the coordinator while that waits."""
        self.take_news()
        while True:
            try:
                command = next(waiting)
            except StopIteration as end:
                return end.value
            if isinstance(command, Wait):
                self._obey(self._await_delivery())
                self.take_news()
            else:
                self._perform(command)

    def take_news(self) -> None:
        """Does what has come in, without waiting."""
        while not self._inbox.empty():
            self._obey(self._inbox.get())

    def wake(self) -> None:
        """Any thread may have the protocol look again at what it waits for."""
        self._inbox.put(Delivery(m.Ping(0)))

    def take_pause(self) -> float:
        """The seconds that have gone to evaluations since the last call."""
        paused, self._paused = self._paused, 0.0
        return paused

    def send(self, message: m.FromWorker, data: Iterable[Bytes] = ()) -> None:
        """In the background, after whatever is still being sent."""
        self._outbox.put(partial(self.channel.send, message, data))

    def send_later(self, make: Callable[[], m.FromWorker]) -> None:
        """The message is made in the background too, where waiting for the device holds up nothing."""
        self._outbox.put(lambda: self.channel.send(make()))

    def report_progress(self) -> None:
        now = time.monotonic()
        if now - self._reported_at > PROGRESS_SECONDS:
            self._reported_at = now
            self.send(m.Progressing())

    def drain(self) -> None:
        """Waits until all has been sent, since a script may end at any moment, and our threads with it."""
        is_sent = threading.Event()
        self._outbox.put(is_sent.set)
        while not is_sent.wait(0.05):
            self.take_news()

    def _await_delivery(self) -> Delivery | BaseException:
        while True:
            try:
                return self._inbox.get(timeout=2 * PROGRESS_SECONDS)
            except queue.Empty:
                self.report_progress()  # waiting for the coordinator is no stall

    def _obey(self, delivery: Delivery | BaseException) -> None:
        if isinstance(delivery, BaseException):
            raise delivery
        match message := delivery.message:
            case m.Evaluate():
                self._evaluate(delivery.values)
            case m.SendWeights():
                size, data = self.replica.everything(frozen=message.frozen)
                self.channel.send(m.Weights(size, is_start=True), data)
            case m.SendTensors():
                size, data = self.replica.as_they_are(list(map(TensorSpec.from_json, message.tensors)))
                self.send(m.Weights(size), data)
            case m.Describe():
                self.replica = self.replica.described_as(list(map(TensorSpec.from_json, message.tensors)))
                self.protocol.weights = self.replica
        for command in self.protocol.take(delivery):
            self._perform(command)
        if delivery.voids_base:
            self._has_voided_base.release()

    def _evaluate(self, values: Values) -> None:
        began = time.monotonic()
        with self.replica.holding(values):
            metrics = self.evaluate()
        seconds = time.monotonic() - began
        self._paused += seconds
        self.send(m.Evaluation(metrics, seconds))

    def _perform(self, command: Command) -> None:
        if isinstance(command, SendUpdate):
            self._outbox.put(partial(self._send_update, command))
        else:
            self.send(command)

    # For the other two.

    def _receive(self) -> None:
        while True:
            try:
                self._take(self.channel.receive())
            except CutShort as cut:
                self._take(cut.message)

    def _take(self, message: m.ToWorker) -> None:
        if isinstance(message, m.KeepState):
            self.keep_state()
            os._exit(0)
        if isinstance(message, m.SendBase):
            data = self.replica.base_bytes()
            self.send(m.Weights(sum(map(len, data)), is_start=True), data)
            return
        receipt, deliveries = self._receiver.take(message, self.channel, self.replica)
        for delivery in deliveries:
            self._inbox.put(delivery)
            if delivery.voids_base:
                self._has_voided_base.acquire()
        if receipt:  # only now, since it may have to wait for an update that is on its way up
            logger.debug("has taken %s: %s", message, receipt)
            self.channel.send(receipt)

    def _send(self) -> None:
        while True:
            self._outbox.get()()

    def _send_update(self, command: SendUpdate) -> None:
        encoded = command.encode()
        self.channel.send(command.message(encoded), encoded.parts)
        train = command.train
        logger.debug(
            "has sent fragments %s of interval %d, %d bytes", train.fragments, train.number, encoded.size
        )

    def _report_errors(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._inbox.put(error)
