"""What is still to be sent to one worker.

Messages wait in a queue, but weights do not. The outbox knows which version of each fragment the worker
holds, and sends whatever brings the oldest up to date. So a worker that joins, stalls or has a slow link
costs no memory here, however far it falls behind, and needs no special case to catch up.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from scheduler_app.merging.versions import NONE_HELD, Parcel, Push, Versions
from scheduler_app.protocol.frames import Bytes, ProtocolError
from scheduler_app.protocol.messages import Base, Synced, TensorInfo, ToWorker

NO_BASE = -2  # in place of an interval, of which -1 stands for the first weights


class Model(Protocol):
    """What a session needs of the Merger."""

    versions: Versions

    @property
    def tensors(self) -> Sequence[TensorInfo]: ...

    def update_size(self, fragments: Iterable[int], buffers: Sequence[int]) -> int: ...

    def push(self, fragment: int, held: int, *, is_first: bool, merged_yours: bool) -> Push: ...

    def exact_bytes(self) -> Sequence[Bytes | Parcel]: ...


@dataclass(frozen=True)
class Outgoing:
    message: ToWorker
    data: Iterable[Bytes | Parcel] = ()
    needs: tuple[int, ...] = ()  # the versions that the worker must have been sent first
    push: Push | None = None


@dataclass(frozen=True)
class Sent:
    message: Base
    size: int
    at: float


class Outbox:
    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` is called when `next` may have something new."""
        self._wake = wake
        self._queue: deque[Outgoing] = deque()
        self._model: Model | None = None  # once the worker trains
        self._held: list[int] = []  # the version of each fragment that it was last sent
        self.confirmed_intervals: list[int] = []  # the last that is in each, by the worker's receipts
        self._needed: tuple[int, ...] = ()  # by its newest Train
        self._unconfirmed: deque[Sent] = deque()
        self._void_receipts = 0  # for bases of a model that has been described anew since
        # These are sets of fragments.
        self._confirmed: set[int] = set()
        self._never_sent: set[int] = set()
        self._merged_theirs: set[int] = set()

    def put(self, message: ToWorker, data: Iterable[Bytes | Parcel] = ()) -> None:
        self._queue.append(Outgoing(message, data))
        self._wake()

    def put_first(self, message: ToWorker) -> None:
        self._queue.appendleft(Outgoing(message))
        self._wake()

    def put_after_base(self, message: ToWorker, model: Model) -> None:
        """It waits until the worker has the base as it is now, or a newer one."""
        self.follow(model)
        self._needed = tuple(model.versions.newest)
        self._queue.append(Outgoing(message, needs=self._needed))
        self._wake()

    def put_on_this_base(self, message: ToWorker) -> None:
        """It reaches the worker while that holds the base exactly as it is now."""
        pushes = [self._push(fragment) for fragment in self._old_fragments()]
        self._queue.extendleft(reversed([*pushes, Outgoing(message)]))
        self._wake()

    def follow(self, model: Model) -> None:
        """From now on, the worker's base is kept up to date."""
        if self._model is None:
            self._model = model
            self._held = [NONE_HELD] * model.versions.fragments
            self.confirmed_intervals = [NO_BASE] * model.versions.fragments
            self._never_sent = set(range(model.versions.fragments))
            self._wake()

    def start_over(self, message: ToWorker) -> None:
        """After `message` the worker has no base, and no training to do."""
        self._queue = deque(queued for queued in self._queue if not queued.needs)
        self._model = None
        self._held = []
        self.confirmed_intervals = []
        self._needed = ()
        self._confirmed = set()
        self._merged_theirs = set()
        self._void_receipts = len(self._unconfirmed)
        self.put(message)

    def note_merge(self, fragments: list[int], *, merged_theirs: bool) -> None:
        if merged_theirs:
            self._merged_theirs.update(fragments)
        self._wake()

    def next(self, now: float) -> Outgoing | None:
        """What is to be sent, now that the link is free."""
        if self._queue and all(map(int.__ge__, self._held, self._queue[0].needs)):
            outgoing = self._queue.popleft()
        elif old := self._old_fragments():
            outgoing = self._push(old[0])
        else:
            return None
        if push := outgoing.push:
            self._unconfirmed.append(Sent(push.message, sum(map(len, push.data)), now))
        return outgoing

    def confirm(self, receipt: Synced) -> Sent:
        if not self._unconfirmed or self._unconfirmed[0].message.fragment != receipt.fragment:
            raise ProtocolError("a receipt for weights that it was not sent")
        sent = self._unconfirmed.popleft()
        if self._void_receipts:
            self._void_receipts -= 1
        elif receipt.matches:
            self._confirmed.add(receipt.fragment)
            self.confirmed_intervals[receipt.fragment] = sent.message.interval
        elif sent.message.form == "whole" and not receipt.was_lost:
            raise ProtocolError("the wrong hash for weights that it was given whole")
        else:
            self._held[receipt.fragment] = NONE_HELD
            if not receipt.was_lost:
                self.confirmed_intervals[receipt.fragment] = NO_BASE
            self._wake()
        return sent

    @property
    def has_delivered_base(self) -> bool:
        """Whether the worker has confirmed a good copy of every fragment, of whatever version."""
        return self._model is not None and len(self._confirmed) == len(self._held)

    def _old_fragments(self) -> list[int]:
        """Those that one step brings up to date come first, so that a joiner does not fall behind again."""
        if not self._model or self._model.versions.is_away:
            return []
        versions, held = self._model.versions, self._held
        # Without overlap the base goes with the next round, which may never come.
        wanted = versions.newest if versions.overlaps else self._needed
        old = [
            fragment
            for fragment in range(len(held))
            if held[fragment] < wanted[fragment] and fragment not in versions.merging
        ]

        def urgency(fragment: int) -> tuple[bool, int]:
            is_far_behind = held[fragment] == NONE_HELD or held[fragment] + 1 < wanted[fragment]
            return is_far_behind, versions.intervals[fragment]

        return sorted(old, key=urgency)

    def _push(self, fragment: int) -> Outgoing:
        assert self._model
        push = self._model.push(
            fragment,
            self._held[fragment],
            is_first=fragment in self._never_sent,
            merged_yours=fragment in self._merged_theirs,
        )
        self._held[fragment] = self._model.versions.newest[fragment]
        self._never_sent.discard(fragment)
        self._merged_theirs.discard(fragment)
        return Outgoing(push.message, push.data, push=push)
