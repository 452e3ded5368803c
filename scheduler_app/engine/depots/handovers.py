"""Lets what one rank of a program has for the others go from machine to machine.

A collective's parts and a lent file come to the coordinator as ever, since it must be able to answer alone,
and so must its successor. But its uplink is the narrow way. So the worker that gave a large one is told to
put it into a depot, and the others to fetch it. They check it against the hash of the coordinator's copy, so
each sees the very answer that it would have been sent. If anything fails, it is sent after all.
"""

import asyncio
import base64
import hashlib
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from scheduler_app.engine.depots.depot import DepotLost
from scheduler_app.engine.depots.hosts import Hosts, SharingDepot
from scheduler_app.engine.depots.problems import for_viewers
from scheduler_app.engine.sessions.post import NotToBeHad
from scheduler_app.engine.sessions.session import WorkerSession
from scheduler_app.merging.versions import Parcel
from scheduler_app.protocol import depot_messages as d
from scheduler_app.protocol import messages as m
from scheduler_app.worker.depot.door import INCOMING

WORTH_AN_ERRAND = 256 << 10  # bytes
MOST_FAILURES = 3  # of handovers, after which the coordinator sends everything


@dataclass(frozen=True)
class Content:
    size: int
    digest: str


@dataclass(frozen=True)
class Stored:
    depot: SharingDepot
    parcel: Parcel
    digest: str

    def for_worker(self, session: WorkerSession) -> d.Deposited:
        location = self.depot.locate(self.parcel.name, session)
        return d.Deposited(location=location, size=self.parcel.size, digest=self.digest)


@dataclass
class Handover:
    """Of one part or file, to all who want it. Its parcel is removed once the last of them is done."""

    giver: WorkerSession
    put: Callable[..., d.Errand]  # takes a ticket and a location
    measure: Callable[[], Content]
    stored: Stored | None = None
    is_tried: bool = False
    has_failed: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Handovers:
    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self._handovers: WeakValueDictionary[Hashable, Handover] = WeakValueDictionary()
        self._failures = 0

    async def answer(self, session: WorkerSession, answer: m.Collected) -> None:
        if not (self._is_possible and await self._pass_parts(session, answer)):
            await session.link.send(answer)

    async def pass_file(self, session: WorkerSession, request: m.WantFile, path: Path) -> bool:
        """Whether it has arrived. `path` is the coordinator's copy."""
        giver = self.hosts.sessions.get(request.worker)
        if not (giver and self._is_possible and path.stat().st_size >= WORTH_AN_ERRAND):
            return False
        new = Handover(giver, partial(d.PutFile, name=request.name), partial(_measure_file, path))
        handover = self._handovers.setdefault((request.worker, request.name, request.modified), new)
        if not (stored := await self._store(handover)):
            return False
        content = stored.for_worker(session)
        get = partial(
            d.GetFile, content=content, name=request.name, receipt=request.ticket, modified=request.modified
        )
        return await self._run(session, get, stored, handover)

    @property
    def _is_possible(self) -> bool:
        return self._failures < MOST_FAILURES and bool(self.hosts.able)

    async def _pass_parts(self, session: WorkerSession, answer: m.Collected) -> bool:
        put = partial(d.PutPart, world=answer.world, number=answer.number)
        handovers = {}
        for rank, part in enumerate(answer.parts):
            if part and len(part) >= WORTH_AN_ERRAND:
                new = Handover(self.hosts.sessions[rank], put, partial(_measure_part, part))
                handovers[rank] = self._handovers.setdefault((rank, answer.world, answer.number), new)
        await asyncio.gather(*map(self._store, handovers.values()))
        stored = {rank: handover.stored for rank, handover in handovers.items() if handover.stored}
        if not stored:
            return False
        parts = [
            stored[rank].for_worker(session) if rank in stored else part
            for rank, part in enumerate(answer.parts)
        ]
        get = partial(d.GetParts, world=answer.world, number=answer.number, parts=parts)
        first = min(stored)
        return await self._run(session, get, stored[first], handovers[first])

    async def _store(self, handover: Handover) -> Stored | None:
        async with handover.lock:
            if not handover.is_tried:
                handover.stored = await self._put(handover)
                handover.is_tried = True
        return handover.stored

    async def _put(self, handover: Handover) -> Stored | None:
        giver, able = handover.giver, self.hosts.able
        if giver.tasks.are_over or not (giver.placement and able):
            return None
        try:
            depot = await self.hosts.depot_on(able[0])
            content = await asyncio.to_thread(handover.measure)
        except DepotLost as loss:
            self._note_failure(handover, f"{able[0].post.node} could not open a depot", str(loss))
            return None
        except (ValueError, FileNotFoundError):  # it is no base64, or has been removed since
            return None
        stored = Stored(depot, depot.new_parcel(content.size, INCOMING), content.digest)
        put = partial(handover.put, location=depot.locate(stored.parcel.name, giver))
        return stored if await self._run(giver, put, stored, handover) else None

    async def _run(
        self, session: WorkerSession, errand: Callable[[int], d.Errand], stored: Stored, handover: Handover
    ) -> bool:
        """Whether it went well."""
        with suppress(NotToBeHad):
            problem = await session.post.run_errand(errand)
            if not problem:
                session.post.bytes_carried += stored.parcel.size
                return True
            if not stored.depot.lost.is_set():  # or the next one takes another
                what = f"Worker {session.rank} could not exchange data with {stored.depot.node}"
                self._note_failure(handover, what, problem)
        return False

    def _note_failure(self, handover: Handover, what: str, problem: str) -> None:
        self._failures += not handover.has_failed
        handover.has_failed = True
        self.hosts.attempt.timeline.warn(
            f"{what} ({for_viewers(problem)}), so the coordinator sends what the ranks have for each other."
        )


def _measure_part(text: str) -> Content:
    part = base64.b64decode(text)
    return Content(len(part), hashlib.sha256(part).hexdigest())


def _measure_file(path: Path) -> Content:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return Content(file.tell(), digest)
