"""The coordinator's end of the protocol with one worker. No I/O, clock or tensors.

The worker's messages come in, and are checked against what it was asked. What comes out is either an event
for the run's state, or an order to read the data that follows a message. What is to be sent goes into the
outbox. session.py performs all that with asyncio, and the simulator in the tests without.

A message that no honest worker would send raises ProtocolError.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scheduler_app.engine.core import events
from scheduler_app.engine.core.commands import Sendable
from scheduler_app.engine.core.situation import Situation
from scheduler_app.engine.sessions.outbox import Model, Outbox, Sent
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.frames import ProtocolError

MAX_STRAY_UPDATES = 4


@dataclass(frozen=True)
class ReadUpdate:
    """Answered by `judge`, once the Merger has its data."""

    update: m.Update
    train: m.Train


@dataclass(frozen=True)
class SkipUpdate:
    update: m.Update
    is_duplicate: bool  # or else stale


@dataclass(frozen=True)
class ReadReply:
    """It should answer a request, such as one for weights or an evaluation."""

    message: m.FromWorker


@dataclass(frozen=True)
class NoteChange:
    tensors: list[m.TensorInfo]


@dataclass(frozen=True)
class ReadState:
    """A script's."""

    message: m.Kept


@dataclass(frozen=True)
class ReadOwnWeights:
    """A trainer has replaced the final weights, as by its best checkpoint."""

    message: m.Weights


@dataclass(frozen=True)
class CountExact:
    """So many bytes of exact weights are on their way to the worker."""

    size: int


Order = ReadUpdate | SkipUpdate | ReadReply | NoteChange | ReadState | ReadOwnWeights | CountExact


@dataclass(frozen=True)
class Verdict:
    event: events.UpdateArrived
    rejection: str  # why it does not count, or ""


@dataclass(frozen=True)
class Receipt:
    sent: Sent
    is_of_first_weights: bool
    events: list[events.Event]


class SessionState:
    ready: m.Ready

    def __init__(self, rank: int, run: Situation, outbox: Outbox, model: Callable[[], Model]) -> None:
        self.rank = rank
        self.run = run
        self.outbox = outbox
        self.model = model  # another after each reshaping
        self.trains: dict[int, m.Train] = {}  # sent and not answered, by id
        self._answered = -1  # the id of the last
        self._strays = 0
        self._largest_update = 0  # in bytes, of any model that it has been asked to train
        self._is_described = False

    @property
    def has_trained(self) -> bool:
        return self._answered >= 0

    @property
    def oldest_train(self) -> m.Train | None:
        return next(iter(self.trains.values()), None)

    # From the driver.

    def announce(self) -> list[events.Event]:
        """The worker is ready, and its model has been checked."""
        ready = self.ready
        return [
            events.WorkerReady(
                self.rank,
                ready.dataset_size,
                ready.waits_for_all,
                ready.step,
                ready.restarts,
                ready.brings_weights,
            )
        ]

    def send(self, message: Sendable) -> None:
        if isinstance(message, m.Train):
            self.describe_model()
            if message.cursors is not None:  # it starts afresh, perhaps with another model
                self._note_model_size()
            self.trains[message.id] = message
            self.outbox.put_after_base(message, self.model())
        else:
            self.outbox.put(message)

    def evaluate(self, *, exact: bool) -> int:
        """Returns the bytes of the weights that go along."""
        self.describe_model()
        if not exact:
            self.outbox.put_on_this_base(m.Evaluate(0))
            return 0
        data = self.model().exact_bytes()
        size = sum(map(len, data))
        self.outbox.put(m.Evaluate(size), data)
        return size

    def describe_model(self) -> None:
        """Tells the worker of the run's tensors, if they are not as it built them."""
        if not self._is_described and not self.has_built_the_runs_model:
            self._describe()
        self._is_described = True

    def follow_new_model(self) -> list[events.Event]:
        """The model has been reshaped, so the worker's base and its Trains are void."""
        self._describe()
        return []

    @property
    def has_built_the_runs_model(self) -> bool:
        return _as_json(self.model().tensors) == _as_json(self.ready.tensors)

    def _describe(self) -> None:
        self._is_described = True
        self.trains.clear()
        self.outbox.start_over(m.Describe(_as_json(self.model().tensors)))

    # From the worker.

    def take(self, message: m.FromWorker) -> list[events.Event | Order]:
        """Any but a notice."""
        if isinstance(message, m.Update):
            return self._take_update(message)
        if isinstance(message, m.Changed):
            has_crossed_a_describe = not self.trains
            return [] if has_crossed_a_describe else [NoteChange(message.tensors), events.ModelChanged()]
        return [ReadReply(message)]

    def judge(self, read: ReadUpdate, norm: float) -> Verdict:
        """`norm` is that of the update's data."""
        train = read.train
        self.trains = {id: later for id, later in self.trains.items() if id > train.id}
        self._answered = train.id
        self._strays = 0
        finite = math.isfinite(norm) and self.has_finite_loss(read.update)
        rejection = "" if finite else "not finite"
        if self.lacks_samples(read.update):
            rejection = "no samples"
        return Verdict(events.UpdateArrived(self.rank, read.update, finite), rejection)

    def has_finite_loss(self, update: m.Update) -> bool:
        return math.isfinite(update.metrics.get("loss", math.nan if update.samples else 0))

    def lacks_samples(self, update: m.Update) -> bool:
        # With overlap, one that is far behind spends its lease before it has caught up. That is no fault.
        may_run_dry = self.model().versions.overlaps and self.ready.dataset_size
        return not (update.samples or may_run_dry)

    def take_receipt(self, receipt: m.Synced) -> Receipt:
        is_first = not self.outbox.has_delivered_base
        sent = self.outbox.confirm(receipt)
        if receipt.matches and sent.message.merged_yours and self.model().versions.overlaps:
            return Receipt(sent, is_first, [events.MergeDelivered(self.rank, sent.message.interval)])
        return Receipt(sent, is_first, [])

    def _take_update(self, update: m.Update) -> list[events.Event | Order]:
        if not self._largest_update:
            raise ProtocolError("an update before it was asked for one")
        train = self.trains.get(update.train_id)
        if not train:
            self._check_stray(update)
            return [SkipUpdate(update, is_duplicate=update.train_id == self._answered)]
        model = self.model()
        # Buffers travel with the last fragment.
        buffers = self._buffer_indices() if model.versions.fragments - 1 in train.fragments else range(0)
        if update.buffers != sorted(set(update.buffers).intersection(buffers)):
            raise ProtocolError("a misshapen update, with buffers that the model lacks")
        size = model.update_size(train.fragments, update.buffers)
        if update.size != size:
            raise ProtocolError(f"a misshapen update of {update.size} bytes instead of {size}")
        if len(update.cursors) != self.run.policy.processes:
            raise ProtocolError("an update from the wrong number of processes")
        return [events.UpdateBegan(self.rank, update), ReadUpdate(update, train)]

    def _note_model_size(self) -> None:
        model = self.model()
        size = model.update_size(range(model.versions.fragments), self._buffer_indices())
        self._largest_update = max(self._largest_update, size)

    def _check_stray(self, update: m.Update) -> None:
        if update.size > self._largest_update:
            raise ProtocolError("a stale and misshapen update")
        self._strays += 1
        if self._strays > MAX_STRAY_UPDATES:
            raise ProtocolError("one stale update after another")

    def _buffer_indices(self) -> range:
        return range(sum(tensor.role == "buffer" for tensor in self.model().tensors))


def _as_json(tensors: Sequence[m.TensorInfo]) -> list[dict[str, object]]:
    return [vars(tensor) for tensor in tensors]
