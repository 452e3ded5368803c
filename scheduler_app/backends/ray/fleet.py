"""The actors of one attempt at a run. Ray keeps the inventory, so its machines have no Node."""

import asyncio
import logging
from collections.abc import Callable

from django.conf import settings

from scheduler_app.backends import allotment
from scheduler_app.backends.launch import start_worker
from scheduler_app.backends.ray.machine import Cluster, Needs, NoNodeFits, RayMachine
from scheduler_app.engine.ports import Placement
from scheduler_app.errors import NodeError, RunFailed
from scheduler_app.models import JobRun, Reason

logger = logging.getLogger(__name__)


class RayFleet:
    def __init__(self, run: JobRun, attempt: int) -> None:
        self.label = run.label
        self.wanted = run.spec
        self.needs = Needs.of(run.spec)
        self.cluster = Cluster(f"roundhouse-{settings.ROUNDHOUSE_INSTALLATION}-{run.label}", attempt)
        self.has_trained = bool(run.checkpoints)
        self.has_placed = False
        self._goes_first: int | None = None
        self._first_has_asked = asyncio.Event()

    async def place(self, rank: int, status: Callable[[str], None]) -> Placement:
        if self._goes_first not in (None, rank):
            await self._first_has_asked.wait()
        try:
            return await self._start(rank, status)
        finally:
            self._let_others_ask(rank)

    async def _start(self, rank: int, status: Callable[[str], None]) -> Placement:
        """A cluster or a node that has served the run may come back, so only a first failure is final."""
        logger.debug("Run %s: asking Ray for %s for worker %s.", self.label, self.needs, rank)
        machine = RayMachine(self.cluster, self.needs, settings.ROUNDHOUSE_RAY_WAIT, on_wait=status)
        try:
            stream = await start_worker(machine)
        except NoNodeFits as error:
            if self.has_placed:
                raise
            raise RunFailed(Reason.NODES_LOST, str(error)) from None
        except NodeError as error:
            if self.cluster.was_reached or self.has_trained:
                raise
            raise RunFailed(Reason.SYSTEM_ERROR, str(error)) from None
        self.has_placed = True
        # The seat includes the node's id, because the nodes of a cluster may share their home folder.
        seat = f"{settings.ROUNDHOUSE_INSTALLATION}-{machine.node_id}-{self.label}.{rank}"
        # The actor's cores are all that the worker may count on, whatever else the node has.
        threads = allotment.threads(self.wanted, cores=self.needs.cpus, workers=1) or 1
        return Placement(stream, machine.name, seat, machine.gpu_uuids, threads)

    async def resize(self, nodes: int) -> None:
        """Each rank has an actor of its own, which comes and goes with it."""

    async def release(self, rank: int) -> None:
        """Its actor has ended with its stream."""
        self._let_others_ask(rank)

    async def trade(self, rank: int, other: int) -> None:
        """Ray gives its room to whoever asks first, so the others wait until `rank` has its answer."""
        self._goes_first = rank
        self._first_has_asked.clear()

    async def watch(self) -> None:
        pass

    async def close(self) -> None:
        await self.cluster.close()

    def _let_others_ask(self, rank: int) -> None:
        if rank == self._goes_first:
            self._goes_first = None
            self._first_has_asked.set()
