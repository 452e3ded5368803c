"""Sends nodes the pieces of a run's `data` that they ask for, or names a machine that has them.

It also watches the data for changes.
"""

import asyncio
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NoReturn, Protocol

from scheduler_app.engine.attempt import Attempt
from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.events import Kind
from scheduler_app.engine.policy import reads_in_place
from scheduler_app.engine.ports import DataSource
from scheduler_app.engine.sessions.link import Link
from scheduler_app.errors import RunFailed
from scheduler_app.protocol import depot_messages as d
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.data_store import Copy
from scheduler_app.protocol.frames import ProtocolError
from scheduler_app.protocol.manifest import Manifest, read_piece
from scheduler_app.spec.survey import root_of, what_changed
from scheduler_app.units import size

CHECK_SECONDS = 10.0
SHOW_SECONDS = 0.5


@dataclass(frozen=True)
class Origin:
    node: str
    location: d.Location


class Sources(Protocol):
    """What a feed needs of engine/depots/data_sources.py."""

    async def find(self, rank: int, request: m.NeedData) -> Origin | None: ...

    def note_whole(self, rank: int, digest: str) -> None: ...

    def note_failure(self, rank: int, source: DataSource, problem: str) -> None: ...


class Served:
    """One entry of `data`. Its methods read the disk, so they are for threads."""

    def __init__(self, source: DataSource, store: Path) -> None:
        self.source = source
        self.copy = Copy(store, source.digest)
        self.memory = store / "hashes"
        self.change: str | None = None

    @cached_property
    def manifest(self) -> Manifest:
        return self.copy.manifest

    def read(self, index: int | None) -> bytes:
        if index is None:
            return self.manifest.encoded
        if index >= len(self.manifest.pieces):
            raise ProtocolError("a request for data that the run lacks")
        return read_piece(root_of(self.source.path, self.manifest), self.manifest.pieces[index])

    @property
    def complaint(self) -> str:
        return m.DATA_CHANGED.format(name=f"{self.source.name} ({self.change})")


class RunData:
    def __init__(self, attempt: Attempt, sources: Sources) -> None:
        self.attempt = attempt
        self.sources = sources
        assignment = attempt.assignment
        self._is_in_place = reads_in_place(assignment.settings)
        self._watched = [Served(source, assignment.data_store) for source in assignment.sources]
        self.served = {watched.source.digest: watched for watched in self._watched}
        self.feeds: set[Feed] = set()
        self._shown_at = 0.0

    async def keep_checking(self) -> None:
        while self._watched:
            self.show()  # which clears what a coordinator that crashed has left
            began = time.monotonic()
            await self.check()
            await asyncio.sleep(max(CHECK_SECONDS, 100 * (time.monotonic() - began)))

    async def check(self) -> None:
        """Workers that read the data in place cannot go on once it has changed. Those with a copy can."""
        is_wanted = True

        def stop_if_unwanted(done: int, total: int) -> None:
            if not is_wanted:
                raise InterruptedError

        def compare(served: Served) -> str | None:
            try:
                return what_changed(served.source.path, served.manifest, served.memory, stop_if_unwanted)
            except OSError:
                return "its list of files is gone"

        for watched in self._watched:
            try:
                watched.change = await asyncio.to_thread(compare, watched)
            except asyncio.CancelledError:
                is_wanted = False
                raise
            if watched.change and self._is_in_place:
                raise RunFailed("job_error", watched.complaint)
            if watched.change:
                self.attempt.timeline.warn(
                    f"The data {watched.source.name} has changed since it was submitted. Nodes that have "
                    "their copy train on that, but no other node can join."
                )

    async def check_at_the_end(self) -> None:
        if self._is_in_place:
            await self.check()

    def show(self, *, at_once: bool = False) -> None:
        if not at_once and time.monotonic() - self._shown_at < SHOW_SECONDS:
            return
        self._shown_at = time.monotonic()
        transfers = [feed.transfer for feed in self.feeds if feed.transfer]
        self.attempt.recorder.sending(
            {
                "names": sorted({transfer.source.name for transfer in transfers}),
                "nodes": len(transfers),
                "done": sum(transfer.source.size - transfer.left for transfer in transfers),
                "total": sum(transfer.source.size for transfer in transfers),
                "rate": sum(transfer.sent / max(transfer.seconds, 1e-3) for transfer in transfers),
            }
            if transfers
            else {}
        )


@dataclass
class Transfer:
    source: DataSource
    left: int
    began: float
    origin: Origin | None  # None for the coordinator
    sent: int = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began


class Feed:
    """Answers one worker, which asks only while nothing else with data is being sent to it."""

    def __init__(self, rank: int, data: RunData) -> None:
        self.rank = rank
        self.data = data
        self.attempt = data.attempt
        self.transfer: Transfer | None = None
        self._requests: asyncio.Queue[m.NeedData] = asyncio.Queue()
        self._read: asyncio.Queue[tuple[m.NeedData, bytes | Origin]] = asyncio.Queue(1)
        self._asked: set[tuple[str, int | None]] = set()

    def take(self, notice: m.NeedData | m.DataLeft) -> None:
        if notice.digest not in self.data.served:
            raise ProtocolError("a request for data that it should not need")
        if isinstance(notice, m.DataLeft):
            self._take_report(notice)
            return
        key = (notice.digest, notice.piece)
        if key in self._asked or self._requests.qsize() > m.MAX_PIECES_AHEAD:
            raise ProtocolError("a request for data that it should not need")
        self._asked.add(key)
        self._requests.put_nowait(notice)

    def _take_report(self, report: m.DataLeft) -> None:
        if not (report.left or report.problem):
            self.data.sources.note_whole(self.rank, report.digest)
        transfer = self.transfer
        if not (transfer and transfer.origin and transfer.source.digest == report.digest):
            return
        arrived = max(0, transfer.left - report.left)
        self.attempt.account.carried("messages", arrived)
        self.attempt.account.carried("data between nodes", arrived)
        if report.problem:
            self.data.sources.note_failure(self.rank, transfer.source, report.problem)
            self.transfer = None
        else:
            self._advance(transfer, arrived)

    async def keep_reading(self) -> NoReturn:
        """The next piece is read while the last one is sent."""
        while True:
            request = await self._requests.get()
            served = self.data.served[request.digest]
            if origin := await self.data.sources.find(self.rank, request):
                self._asked.remove((request.digest, request.piece))
                await self._read.put((request, origin))
                continue
            try:
                if not served.change:
                    await self._read.put((request, await asyncio.to_thread(served.read, request.piece)))
                    continue
            except OSError as error:
                served.change = f"{error.filename!a}: {error.strerror}"
            except ProtocolError as error:
                raise WorkerFailure("protocol", f"sent {error}") from None
            raise WorkerFailure("job_error", served.complaint, signature="data changed")

    async def keep_sending(self, link: Link) -> NoReturn:
        self.data.feeds.add(self)
        try:
            while True:
                request, answer = await self._read.get()
                if isinstance(answer, Origin):
                    self._begin(request, answer)
                    await link.send(d.DataElsewhere(answer.location))
                    continue
                self._begin(request, None)
                await link.send(m.File(len(answer)), [answer])
                self.attempt.account.carried("data", len(answer))
                if self.transfer:
                    self._advance(self.transfer, len(answer))
        finally:
            self.data.feeds.remove(self)
            if self.transfer:
                self.data.show(at_once=True)

    def _begin(self, request: m.NeedData, origin: Origin | None) -> None:
        """Unless it is under way."""
        is_under_way = self.transfer and (not origin or self.transfer.origin == origin)
        if request.piece is None or not request.left or is_under_way:
            return
        source = self.data.served[request.digest].source
        self.transfer = Transfer(source, min(request.left, source.size), time.monotonic(), origin)
        self._announce(self.transfer)

    def _advance(self, transfer: Transfer, sent: int) -> None:
        transfer.sent += sent
        transfer.left -= sent
        if transfer.left <= 0:
            self._end(transfer)
        self.data.show(at_once=not self.transfer)

    def _announce(self, transfer: Transfer) -> None:
        source, whole = transfer.source, size(transfer.source.size)
        amount = (
            whole if transfer.left == source.size else f"the {size(transfer.left)} of {whole} that it lacks"
        )
        self.attempt.timeline.note(f"Sending {self._way_of(transfer)}: {amount}.", warning=False)
        self.data.show(at_once=True)

    def _end(self, transfer: Transfer) -> None:
        self.transfer = None
        rate = size(transfer.sent / max(transfer.seconds, 1e-3))
        text = f"Sent {self._way_of(transfer)}, at {rate}/s."
        if transfer.origin:  # it says nothing of the coordinator's link
            self.attempt.timeline.note(text, warning=False)
            return
        self.attempt.recorder.event(
            Kind.NOTE, text=text, warning=False, data_bytes=transfer.sent, seconds=transfer.seconds
        )

    def _way_of(self, transfer: Transfer) -> str:
        origin = f" from {transfer.origin.node}" if transfer.origin else ""
        return f"{transfer.source.name}{origin} to worker {self.rank}"
