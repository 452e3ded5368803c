"""Depots that only pass bytes between machines. They need no torch, so they can open before it is installed.

One is opened on a worker's machine when it is first needed, and closed with that worker's session.
"""

import asyncio
from contextlib import suppress
from weakref import WeakKeyDictionary

from scheduler_app.engine.attempt import Attempt
from scheduler_app.engine.depots.depot import Depot, DepotLost
from scheduler_app.engine.ports import Placement
from scheduler_app.engine.sessions.post import NotToBeHad
from scheduler_app.engine.sessions.session import Sessions, WorkerSession
from scheduler_app.engine.tasks import uninterrupted
from scheduler_app.protocol import depot_messages as d


class SharingDepot(Depot):
    def __init__(self, attempt: Attempt, sessions: Sessions, placement: Placement) -> None:
        super().__init__(attempt, sessions, placement)
        self.seat = f"{placement.seat}-sharing"  # the one that merges may be beside it
        self.is_settled = asyncio.Event()  # it is open, or lost

    async def keep_open(self) -> None:
        try:
            with suppress(DepotLost):
                await self.open("", is_likely=False)
            self.is_settled.set()
            await self.lost.wait()
        finally:
            await uninterrupted(self.close())

    def locate(self, parcel: str, session: WorkerSession) -> d.Location:
        return d.Location(door=self.door_from(session.post.node), parcel=parcel, patience=self.timeouts.link)


class Hosts:
    def __init__(self, attempt: Attempt, sessions: Sessions) -> None:
        self.attempt = attempt
        self.sessions = sessions
        self._depots: WeakKeyDictionary[WorkerSession, SharingDepot] = WeakKeyDictionary()

    @property
    def able(self) -> list[WorkerSession]:
        """The workers whose machines have a depot, and then those that could."""
        if not self.attempt.assignment.settings.may_merge_on_node:
            return []
        able = filter(self._is_able, self.sessions.values())
        return sorted(able, key=lambda session: (session not in self._depots, session.rank))

    async def depot_on(self, host: WorkerSession) -> SharingDepot:
        """Of one that is `able`. Raises DepotLost, with the cause."""
        if host not in self._depots:
            assert host.placement
            self._depots[host] = SharingDepot(self.attempt, self.sessions, host.placement)
            host.tasks.start(self._depots[host].keep_open())
        depot = self._depots[host]
        try:
            await host.post.while_there(depot.is_settled.wait())
        except NotToBeHad:
            depot.lose("its worker was lost")
        if depot.lost.is_set():
            raise DepotLost(depot.problem)
        return depot

    def _is_able(self, session: WorkerSession) -> bool:
        depot = self._depots.get(session)
        is_gone = session.tasks.are_over or (depot and depot.lost.is_set())
        return bool(session.placement and session.placement.find_address and not is_gone)
