"""What is still to be sent to one worker.

Messages wait in a queue, but weights do not. The outbox knows which version of each fragment the worker
holds, and sends whatever brings the oldest up to date. So a worker that joins, stalls or has a slow link
costs no memory here, however far it falls behind, and needs no special case to catch up.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from scheduler_app.engine.sessions.link import Link
from scheduler_app.protocol.frames import Bytes, ProtocolError
from scheduler_app.protocol.messages import Base, Synced, ToWorker

if TYPE_CHECKING:
    from scheduler_app.merging.merger import Merger, Push


@dataclass(frozen=True)
class Queued:
    message: ToWorker
    data: Iterable[Bytes] = ()
    needs: tuple[int, ...] = ()  # the versions that the worker must have been sent first


@dataclass(frozen=True)
class Sent:
    message: Base
    size: int
    at: float


class Outbox:
    def __init__(self) -> None:
        self.unconfirmed: deque[Sent] = deque()
        self._queue: deque[Queued] = deque()
        self._woken = asyncio.Event()
        self._model: Merger | None = None  # once the worker trains
        self._void_receipts = 0
        self._held: list[int] = []
        self._needed: tuple[int, ...] = ()
        self._confirmed: set[int] = set()
        self._never_sent: set[int] = set()
        self._merged_theirs: set[int] = set()

    def put(self, message: ToWorker, data: Iterable[Bytes] = ()) -> None:
        self._queue.append(Queued(message, data))
        self._woken.set()

    def follow(self, model: "Merger") -> None:
        """From now on, the worker's base is kept up to date."""
        if self._model is None:
            self._model, self._held = model, [-1] * len(model.versions)
            self._never_sent = set(range(len(model.versions)))
            self._woken.set()

    def start_over(self, message: ToWorker) -> None:
        """After `message` the worker has no base, and no training to do."""
        self._queue = deque(queued for queued in self._queue if not queued.needs)
        self._model, self._held, self._needed = None, [], ()
        self._confirmed, self._merged_theirs = set(), set()
        self._void_receipts = len(self.unconfirmed)
        self.put(message)

    def put_after_base(self, message: ToWorker, model: "Merger") -> None:
        """It waits until the worker has the base as it is now, or a newer one."""
        self.follow(model)
        self._needed = tuple(model.versions)
        self._queue.append(Queued(message, needs=self._needed))
        self._woken.set()

    def put_on_this_base(self, message: ToWorker) -> None:
        """It reaches the worker while that holds the base exactly as it is now."""
        pushes = [self._push(fragment) for fragment in self._old_fragments()]
        self._queue.extendleft([Queued(message), *(Queued(push.message, push.data) for push in pushes[::-1])])
        self._woken.set()

    @property
    def has_delivered_base(self) -> bool:
        """Whether the worker has confirmed a good copy of every fragment, of whatever version."""
        return self._model is not None and len(self._confirmed) == len(self._held)

    def note_merge(self, fragments: list[int], *, merged_theirs: bool) -> None:
        self._merged_theirs.update(fragments if merged_theirs else ())
        self._woken.set()

    def confirm(self, reply: Synced) -> Sent:
        if not self.unconfirmed or self.unconfirmed[0].message.fragment != reply.fragment:
            raise ProtocolError("a receipt for weights that it was not sent")
        sent = self.unconfirmed.popleft()
        if self._void_receipts:
            self._void_receipts -= 1
        elif reply.matches:
            self._confirmed.add(reply.fragment)
        else:
            if sent.message.form == "whole":
                raise ProtocolError("the wrong hash for weights that it was given whole")
            self._held[reply.fragment] = -1
            self._woken.set()
        return sent

    async def keep_sending(self, link: Link) -> None:
        while True:
            if self._queue and all(map(int.__ge__, self._held, self._queue[0].needs)):
                await self._send(link, self._queue.popleft())
            elif old := self._old_fragments():
                await self._send(link, self._push(old[0]))
            else:
                self._woken.clear()
                await self._woken.wait()

    async def _send(self, link: Link, item: "Queued | Push") -> None:
        if isinstance(item.message, Base):
            self.unconfirmed.append(Sent(item.message, sum(map(len, item.data)), time.time()))
        await link.send(item.message, item.data)

    def _old_fragments(self) -> list[int]:
        """Those that one step brings up to date come first, so that a joiner does not fall behind again."""
        if not (model := self._model):
            return []
        # Without overlap the base goes with the next round, which may never come.
        wanted = model.versions if model.overlaps else self._needed
        old = [
            fragment
            for fragment, held in enumerate(self._held)
            if held < wanted[fragment] and fragment not in model.merging
        ]
        is_far_behind = [
            held < 0 or held + 1 < version for held, version in zip(self._held, wanted, strict=True)
        ]
        return sorted(old, key=lambda fragment: (is_far_behind[fragment], model.intervals[fragment]))

    def _push(self, fragment: int) -> "Push":
        assert self._model
        is_first, merged_theirs = fragment in self._never_sent, fragment in self._merged_theirs
        push = self._model.push(fragment, self._held[fragment], is_first=is_first, merged_yours=merged_theirs)
        self._held[fragment] = push.version
        self._never_sent.discard(fragment)
        self._merged_theirs.discard(fragment)
        return push
