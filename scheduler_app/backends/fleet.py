"""The machines of one attempt at a run."""

import asyncio
import math
from collections.abc import Callable
from typing import Protocol

from django.conf import settings
from django.utils import timezone

from scheduler_app.actions.inventory import machine_for
from scheduler_app.backends import seating
from scheduler_app.backends.launch import start_worker
from scheduler_app.backends.machine import Machine
from scheduler_app.backends.ray.fleet import RayFleet
from scheduler_app.database import Lease, db
from scheduler_app.engine.ports import Placement, Placer, Recorder
from scheduler_app.errors import NodeError
from scheduler_app.models import JobRun, Node, Seat
from scheduler_app.protocol.messages import storable


class Fleet(Placer, Protocol):
    """A Placement's `node` is the name of a Node, where the backend keeps those."""

    async def watch(self) -> None:
        """Runs beside the training, and may raise RunFailed to end it after a checkpoint."""

    async def close(self) -> None:
        """Called once the workers have ended, before the run's end is stored, also if its lease is lost."""


class SeatedFleet:
    """This machine or the inventory: the seats that the run was given when it was claimed."""

    def __init__(self, run: JobRun, lease: Lease) -> None:
        self.lease, self.settings = lease, run.spec
        self.runs_at_once = min(self.settings.concurrency, run.experiment.run_count)
        self.machines: dict[int, Machine] = {}
        self.starts: dict[int, int] = {}  # of each rank on its present node
        self.unreachable: set[int] = set()

    async def place(self, rank: int, status: Callable[[str], None]) -> Placement:
        seat = await db(self._seat, rank)
        node = seat.node
        if node.pk not in self.machines:
            self.machines[node.pk] = machine_for(node)
        try:
            stream = await start_worker(self.machines[node.pk])
        except NodeError as error:
            self.unreachable.add(rank)
            await db(_note_problem, node, str(error))
            raise NodeError(error.public or str(error)) from None  # every user can read a run's records
        self.unreachable.discard(rank)
        if node.problem:
            await db(_note_problem, node, "")
        name = f"{settings.ROUNDHOUSE_INSTALLATION}-{node.pk}-{seat.slot}"
        return Placement(stream, node.name, name, seat.gpus, self._threads(node))

    async def watch(self) -> None:
        pass

    async def close(self) -> None:
        await asyncio.gather(*(machine.close() for machine in self.machines.values()))

    def _seat(self, rank: int) -> Seat:
        """A rank moves to a free node, if any, once its own is unreachable or has failed it twice."""
        with self.lease.writing() as run:
            seat = run.seats.select_related("node").get(rank=rank)
            starts = self.starts[rank] = self.starts.get(rank, 0) + 1
            if rank in self.unreachable or starts > 2 or not seat.node.enabled:
                seat = seating.reseat(seat)
                self.starts[rank] = 1
            return seat

    def _threads(self, node: Node) -> int | None:
        """Workers share a machine's cores out instead of fighting for them."""
        if self.settings.cpus:
            return math.ceil(self.settings.cpus)
        if node.backend == Node.Backend.LOCAL:
            sharing = min(node.slots, self.settings.nodes * self.runs_at_once)
        else:  # a slot is usually one GPU
            sharing = math.ceil(node.slots / (self.settings.gpus or 1))
        return max(1, int(node.facts.get("cpus", 1) // sharing)) if sharing > 1 else None


def _note_problem(node: Node, problem: str) -> None:
    """A worker's start tells as much as a check does, and is more recent."""
    row = Node.objects.filter(pk=node.pk, backend=Node.Backend.INVENTORY)
    row.update(problem=storable(problem), checked_at=timezone.now())


def fleet_for(run: JobRun, lease: Lease, recorder: Recorder) -> Fleet:
    """In the database thread."""
    if run.spec.backend == Node.Backend.VAST:
        from scheduler_app.backends.cloud.fleet import RentedFleet  # imports asyncssh and httpx

        return RentedFleet(run, lease, recorder)
    return RayFleet(run, lease.attempt) if run.spec.backend == "ray" else SeatedFleet(run, lease)
