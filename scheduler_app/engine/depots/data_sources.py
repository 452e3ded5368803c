"""Chooses where a node gets a run's `data` and starting weights, so that each goes up the home line once.

A node takes it from a machine that has it. If none has, it follows one that the coordinator is *feeding*
and that is at least as far, piece by piece. Only if there is none of those either is it fed itself. Nobody
waits in a circle, since a node that follows another is never chosen.

A node that fails with one machine keeps what it got, and is given another.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from secrets import token_hex
from weakref import WeakKeyDictionary

from scheduler_app.engine.depots.depot import DepotLost
from scheduler_app.engine.depots.hosts import Hosts
from scheduler_app.engine.depots.problems import for_viewers
from scheduler_app.engine.ports import DataSource
from scheduler_app.engine.sessions.data_feed import Origin
from scheduler_app.engine.sessions.session import WorkerSession
from scheduler_app.protocol import depot_messages as d
from scheduler_app.protocol import messages as m
from scheduler_app.worker.depot.door import OFFERED

WORTH_A_LOGIN = 8 << 20  # bytes
MOST_FAILURES = 3  # of one worker with one entry of `data`, after which it is fed


@dataclass
class Holding:
    """How one worker stands with one entry of `data`."""

    is_whole: bool = False
    is_fed: bool = False
    left: int = 0  # bytes, as it last asked
    host: WorkerSession | None = None  # from which it is getting it
    origin: Origin | None = None  # the way there, once it is open
    failed: list[WorkerSession] = field(default_factory=list)
    parcel: str = ""  # as which its own depot offers it


class DataSources:
    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self.sessions = hosts.sessions
        self._holdings: WeakKeyDictionary[WorkerSession, dict[str, Holding]] = WeakKeyDictionary()

    async def find(self, rank: int, request: m.NeedData) -> Origin | None:
        """None if the coordinator is to send that piece."""
        if request.piece is None:
            return None
        session, digest = self.sessions[rank], request.digest
        holding = self._holding(session, digest)
        holding.left = request.left
        while not holding.origin and request.left >= WORTH_A_LOGIN:
            host = holding.host = self._choose(session, digest)
            if not host:
                break
            holding.is_fed = False
            try:
                holding.origin = await self._way_to(host, session, digest)
            except DepotLost as loss:
                entries = self.hosts.attempt.assignment.sources
                self.note_failure(rank, next(entry for entry in entries if entry.digest == digest), str(loss))
        holding.is_fed = not holding.origin
        return holding.origin

    def note_whole(self, rank: int, digest: str) -> None:
        holding = self._holding(self.sessions[rank], digest)
        holding.is_whole = True
        holding.host = None

    def note_failure(self, rank: int, source: DataSource, problem: str) -> None:
        holding = self._holding(self.sessions[rank], source.digest)
        if not (host := holding.host):
            return
        holding.failed.append(host)
        holding.host = holding.origin = None
        cause = "its worker was lost" if host.tasks.are_over else for_viewers(problem)
        self.hosts.attempt.timeline.warn(
            f"Worker {rank} could not get {source.name} from {host.post.node} ({cause}). "
            "The rest comes from another machine, or from the coordinator."
        )

    def _choose(self, session: WorkerSession, digest: str) -> WorkerSession | None:
        own = self._holding(session, digest)
        if len(own.failed) >= MOST_FAILURES:
            return None
        avoided = {other.post.node for other in (session, *own.failed) if not other.tasks.are_over}
        others = [host for host in self.hosts.able if host.post.node not in avoided]
        # One that an earlier coordinator has left in its training has said nothing of its data.
        whole = [host for host in others if host.is_live or self._holding(host, digest).is_whole]
        holdings = {host: self._holding(host, digest) for host in others}
        ahead = [host for host, theirs in holdings.items() if theirs.is_fed and theirs.left <= own.left]
        in_use = [self._holding(other, digest).host for other in self.sessions.values()]
        return min(whole or ahead, key=in_use.count, default=None)

    async def _way_to(self, host: WorkerSession, session: WorkerSession, digest: str) -> Origin:
        depot = await self.hosts.depot_on(host)
        theirs = self._holding(host, digest)
        if not theirs.parcel:
            theirs.parcel = OFFERED + token_hex(12)
            depot.tell(d.Offer(theirs.parcel, digest))
        return Origin(depot.node, depot.locate(theirs.parcel, session))

    def _holding(self, session: WorkerSession, digest: str) -> Holding:
        return self._holdings.setdefault(session, defaultdict(Holding))[digest]
