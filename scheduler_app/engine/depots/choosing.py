"""Chooses where to merge, by timing an interval's exchange: each worker sends a fragment and gets one."""

import asyncio
import time
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from scheduler_app.engine.attempt import Attempt
from scheduler_app.engine.core.fitting import SHORTEST_INTERVAL
from scheduler_app.engine.depots.depot import Depot, DepotLost
from scheduler_app.engine.depots.problems import for_viewers
from scheduler_app.engine.description import memory_needed
from scheduler_app.engine.sessions.session import Sessions, WorkerSession
from scheduler_app.engine.tasks import uninterrupted
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.codec import Codec, update_size
from scheduler_app.protocol.layout import Layout

MOST_CANDIDATES = 4
MOST_CALLERS = 8
HOME_SAMPLE = 256 << 10  # bytes from each caller, at most
NODE_SAMPLE = 8 << 20
CLEARLY_FASTER = 1.3  # than the first candidate, which has torch loaded by then
MORE_ROUND_TRIPS = 2  # to the coordinator, that a merge on a node takes


@dataclass(frozen=True)
class Choice:
    depot: Depot | None  # None for the coordinator
    text: str = ""  # for the user
    is_warning: bool = False


@dataclass(frozen=True)
class Timing:
    latency: float
    seconds: float  # of a whole exchange


class Chooser:
    def __init__(self, attempt: Attempt, sessions: Sessions, layout: Layout, *, avoiding: str = "") -> None:
        """`avoiding` names a machine that has just failed. It is tried only if there is no other."""
        self.attempt = attempt
        self.sessions = sessions
        self.layout = layout
        self.settings = attempt.assignment.settings
        able = [session for session in sessions.live if session.placement and session.placement.find_address]
        self.able = [session for session in able if session.post.node != avoiding] or able
        self.callers = self.able[:MOST_CALLERS]
        self.size = update_size(layout, Codec(self.settings.compress), [0], [])
        self._problems: list[str] = []

    async def choose(self, *, must_be_faster: bool) -> Choice:
        home = await self._time_home() if must_be_faster else None
        if home and home.seconds - home.latency < SHORTEST_INTERVAL / 2:  # the link does not set the rounds
            return Choice(None)
        # Worker 0's machine is first. A script starts over when that is lost, so then one loss costs once.
        firsts = {session.post.node: session for session in reversed(self.able)}
        hosts = sorted(firsts.values(), key=lambda session: session.rank)[:MOST_CANDIDATES]
        depots = [Depot(self.attempt, self.sessions, host.placement) for host in hosts if host.placement]
        chosen = None
        try:
            await asyncio.gather(*map(self._prepare, depots, hosts))
            choice = await self._compare([depot for depot in depots if not depot.lost.is_set()], home)
            chosen = choice.depot
            return choice
        finally:
            for session in () if chosen else self.callers:
                session.post.send(m.CloseDoors())
            await uninterrupted(_all(depot.close() for depot in depots if depot is not chosen))

    async def _compare(self, depots: list[Depot], home: Timing | None) -> Choice:
        timings = {depot: await self._time(depot) for depot in depots}
        timings = {depot: seconds for depot, seconds in timings.items() if not depot.lost.is_set()}
        if not timings:
            cause = self._problems[0] if self._problems else "no worker is ready"
            return Choice(None, f"The coordinator merges, since no node can: {cause}.", is_warning=True)
        first, fastest = next(iter(timings)), min(timings, key=timings.__getitem__)
        depot = fastest if timings[first] > CLEARLY_FASTER * timings[fastest] + SHORTEST_INTERVAL else first
        seconds = timings[depot] + (MORE_ROUND_TRIPS * home.latency if home else 0)
        if home and home.seconds <= seconds:
            figures = f"a fragment takes {home.seconds:.2g} s there and back, and {seconds:.2g} s to a node"
            return Choice(None, f"The coordinator merges: {figures}.")
        against = f", against {home.seconds:.3g} s to the coordinator" if home else ""
        return Choice(
            depot, f"{depot.node} merges: a fragment takes {seconds:.2g} s there and back{against}."
        )

    async def _prepare(self, depot: Depot, host: WorkerSession) -> None:
        """Opens it, and each caller's connections to it."""
        with suppress(DepotLost):
            await depot.open(host.state.ready.python, is_likely=host is self.able[0])
        if not depot.lost.is_set() and depot.memory < memory_needed(self.layout.specs, self.settings):
            depot.lose("it has too little memory")
        if depot.lost.is_set():
            self._problems.append(f"{depot.node} could not open a depot ({depot.problem})")
        else:
            await self._time(depot)

    async def _time(self, depot: Depot) -> float:
        sample = min(self.size, NODE_SAMPLE)

        async def call(session: WorkerSession) -> None:
            try:
                async with asyncio.timeout(depot.timeouts.link):
                    problem = await session.post.try_door(depot.door_from(session.post.node), sample)
            except TimeoutError:
                problem = "no answer"
            if problem:
                cause = for_viewers(problem)
                self._problems.append(f"worker {session.rank} cannot reach {depot.node} ({cause})")
                depot.lose(cause)

        seconds = await _timed(map(call, self.callers))
        return seconds * self.size / sample * self._crowd

    async def _time_home(self) -> Timing:
        sample = min(self.size, HOME_SAMPLE)

        async def quickest(size: int) -> float:
            return min([await _timed(session.post.echo(size) for session in self.callers) for _ in range(2)])

        latency = await quickest(0)
        for_bytes = max(0.0, await quickest(sample) - latency)
        return Timing(latency, latency + for_bytes * self.size / sample * self._crowd)

    @property
    def _crowd(self) -> float:
        """All workers, for each one that is timed."""
        return max(1.0, self.settings.nodes / max(1, len(self.callers)))


async def _all(works: Iterable[Awaitable[None]]) -> None:
    await asyncio.gather(*works)


async def _timed(works: Iterable[Awaitable[None]]) -> float:
    began = time.monotonic()
    await _all(works)
    return time.monotonic() - began
