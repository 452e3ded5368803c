"""Reaching the machines that have a Node, and the fleet of the backends `local` and `inventory`."""

import asyncio
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from channels.db import database_sync_to_async
from django.conf import settings
from django.db import transaction
from django.utils import timezone

from scheduler_app.backends import allotment, seating
from scheduler_app.backends.launch import probe, start_worker
from scheduler_app.backends.local import LocalMachine
from scheduler_app.backends.machine import Machine
from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.backends.tasks import finish_all
from scheduler_app.database import Lease, db
from scheduler_app.engine.ports import Placement
from scheduler_app.errors import BadInput, LoginRefused, MachineUnfit, NodeError
from scheduler_app.models import JobRun, LastSeat, Node, Seat
from scheduler_app.models.locks import lock
from scheduler_app.protocol.messages import Address, storable

if TYPE_CHECKING:
    from scheduler_app.backends.ssh.machine import SshMachine

in_database = partial(database_sync_to_async, thread_sensitive=False)
logger = logging.getLogger(__name__)


class SeatedFleet:
    """Places each rank on the seat that it was given when the run was claimed."""

    def __init__(self, run: JobRun, lease: Lease) -> None:
        self.label = run.label
        self.lease = lease
        self.wanted = run.spec
        self.runs_at_once = min(self.wanted.concurrency, run.experiment.run_count)
        self.machines: dict[int, Machine] = {}
        self.starts: dict[int, int] = {}  # of each rank on its present node
        self.unreachable: set[int] = set()

    async def place(self, rank: int, status: Callable[[str], None]) -> Placement:
        seat = await db(self._seat, rank)
        node = seat.node
        logger.debug("Run %s: worker %s has %s.", self.label, rank, seat)
        if node.pk not in self.machines:
            self.machines[node.pk] = machine_for(node)
        try:
            stream = await start_worker(self.machines[node.pk])
        except NodeError as error:
            logger.debug("Run %s: worker %s did not start. %s", self.label, rank, error)
            self.unreachable.add(rank)
            await db(_note_problem, node, str(error))
            cause = error.public or str(error)  # Every user can read a run's records.
            if isinstance(error, LoginRefused) and not await db(seating.has_healthy_room, self.wanted):
                raise MachineUnfit(cause) from None
            raise NodeError(cause) from None
        self.unreachable.discard(rank)
        if node.problem:
            await db(_note_problem, node, "")
        name = f"{settings.ROUNDHOUSE_INSTALLATION}-{node.pk}-{seat.slot}"
        threads = allotment.threads(self.wanted, cores=node.facts.get("cpus", 1), workers=self._sharing(node))
        if node.backend == Node.Backend.LOCAL:
            return Placement(stream, node.name, name, seat.gpus, threads)
        connect = partial(start_worker, self.machines[node.pk])
        return Placement(stream, node.name, name, seat.gpus, threads, connect, partial(address_of, node))

    async def resize(self, nodes: int) -> None:
        def free_seats() -> None:
            with self.lease.writing() as run:
                run.seats.filter(rank__gte=max(nodes, run.settings["nodes"])).delete()

        self.wanted = self.wanted.model_copy(update={"nodes": nodes})
        await db(free_seats)

    async def release(self, rank: int) -> None:
        def free_seat() -> None:
            with self.lease.writing() as run:
                run.seats.filter(rank=rank).delete()

        await db(free_seat)
        self.starts.pop(rank, None)
        self.unreachable.discard(rank)

    async def trade(self, rank: int, other: int) -> None:
        def swap_seats() -> None:
            with self.lease.writing() as run:
                seating.trade(run, rank, other)

        await db(swap_seats)
        self.starts[rank] = self.starts[other] = 0
        partner = {rank: other, other: rank}
        self.unreachable = {partner.get(stuck, stuck) for stuck in self.unreachable}

    async def watch(self) -> None:
        pass

    async def close(self) -> None:
        await finish_all(machine.close() for machine in self.machines.values())

    def _seat(self, rank: int) -> Seat:
        """A rank moves to a free node, if any, once its own is unreachable or has failed it twice."""
        with self.lease.writing() as run:
            seat = seating.seat_of(run, rank)
            if seat is None:
                raise NodeError("No node has room for it now.")
            starts = self.starts[rank] = self.starts.get(rank, 0) + 1
            if rank in self.unreachable or starts > 2 or not seat.node.enabled:
                seat = seating.reseat(seat)
                self.starts[rank] = 1
            LastSeat.note(run, rank, seat.node, seat.slot, seat.gpus)
            return seat

    def _sharing(self, node: Node) -> int:
        """How many workers to expect on a node. Elsewhere than on this machine, a slot is usually a GPU."""
        if node.backend == Node.Backend.LOCAL:
            return min(node.slots, self.wanted.nodes * self.runs_at_once)
        return math.ceil(node.slots / (self.wanted.gpus or 1))


def _note_problem(node: Node, problem: str) -> None:
    """A worker's start tells as much as a check does, and is more recent."""
    row = Node.objects.filter(pk=node.pk, backend=Node.Backend.INVENTORY)
    row.update(problem=storable(problem), checked_at=timezone.now())


def machine_for(node: Node) -> Machine:
    if node.backend == Node.Backend.LOCAL:
        return LocalMachine(home=str(settings.ROUNDHOUSE_HOME / "node"))
    if node.backend != Node.Backend.INVENTORY and not node.ssh:
        raise NodeError(f"{node} has not come up yet.")
    return ssh_machine(node, SshLine.parse(node.ssh))


def ssh_machine(node: Node, line: SshLine) -> "SshMachine":
    from scheduler_app.backends.ssh.machine import SshMachine  # asyncssh is slow to import
    from scheduler_app.backends.ssh.route import resolve

    return SshMachine(
        node.name,
        partial(resolve, line),
        PinnedKeys(node),
        python=node.python,
        home=node.folder,
        link_timeout=settings.ROUNDHOUSE_LINK_TIMEOUT,
    )


async def address_of(node: Node) -> Address:
    """As this machine reaches it, but for any jump host. Its host key is pinned by then."""
    from scheduler_app.backends.ssh.route import resolve

    hop = (await asyncio.to_thread(resolve, SshLine.parse(node.ssh)))[-1]
    host_key = await PinnedKeys(node).pinned(hop.pin_name)
    return Address(host=hop.host, port=hop.port, user=hop.user, host_key=host_key or "")


async def check(node: Node) -> NodeError | BadInput | None:
    """Stores what the node has. If it cannot be used, stores and returns why."""
    found: dict[str, object]
    failure = None
    try:
        machine = machine_for(node)
        try:
            facts = await probe(machine)
        finally:
            await machine.close()
        found = {"facts": facts.model_dump(), "problem": ""}
        if node.slots_follow_gpus:
            found["slots"] = len(facts.gpus) or 1
    except (NodeError, BadInput) as error:
        found = {"problem": storable(str(error))}
        failure = error
    logger.debug("Checked %s: %s", node, failure or found["facts"])
    found["checked_at"] = timezone.now()
    await in_database(Node.objects.filter(pk=node.pk).update)(**found)
    vars(node).update(found)
    return failure


class PinnedKeys:
    """A node's host keys. They are read afresh at each login, so forgetting one also helps a live run."""

    def __init__(self, node: Node) -> None:
        self._row = Node.objects.filter(pk=node.pk)

    async def pinned(self, name: str) -> str | None:
        keys = await in_database(self._row.values_list("host_keys", flat=True).first)()
        # ssh writes host names in lower case, and a stored pin may be as the user typed it.
        return next((key for known, key in (keys or {}).items() if known.lower() == name.lower()), None)

    async def pin(self, name: str, key: str) -> str:
        return await in_database(self._pin)(name, key)

    @transaction.atomic
    def _pin(self, name: str, key: str) -> str:
        keys = {name: key} | next((node.host_keys for node in lock(self._row)), {})
        self._row.update(host_keys=keys)
        return keys[name]
