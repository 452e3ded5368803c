"""Gives out the slots, cores, memory and GPUs of this machine and of the inventory."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from scheduler_app.backends import allotment
from scheduler_app.backends.local import local_facts
from scheduler_app.errors import ADD_NODES, BadInput
from scheduler_app.models import JobRun, LastSeat, Node, Seat
from scheduler_app.models.coordinators import this_host
from scheduler_app.models.locks import lock
from scheduler_app.spec.settings import MAX_WORKERS, Settings
from scheduler_app.units import GIB, counted

SEATED_BACKENDS = (Node.Backend.LOCAL, Node.Backend.INVENTORY)


@dataclass(frozen=True)
class Obstacle:
    """What keeps a run in the queue."""

    message: str
    is_lack_of_room: bool = False


@dataclass
class Room:
    """A node and the seats taken on it."""

    node: Node
    seats: list[Seat] = field(default_factory=list)

    def free_gpus(self) -> list[str]:
        taken = {gpu for seat in self.seats for gpu in seat.gpus}
        return [gpu["uuid"] for gpu in self.node.facts.get("gpus", []) if gpu["uuid"] not in taken]

    def fits(self, wanted: Settings) -> bool:
        facts = self.node.facts
        cpus = sum(seat.cpus for seat in self.seats) + (wanted.cpus or 0)
        mem = sum(seat.mem for seat in self.seats) + (wanted.mem or 0)
        return (
            len(self.seats) < self.node.slots
            and cpus <= facts.get("cpus", 0) + 1e-9
            and mem * GIB <= (facts.get("memory") or 0)
            and (wanted.gpus or 0) <= len(self.free_gpus())
        )

    def take(self, rank: int, wanted: Settings) -> Seat:
        used = {seat.slot for seat in self.seats}
        seat = Seat(
            rank=rank,
            node=self.node,
            slot=next(slot for slot in itertools.count() if slot not in used),
            cpus=wanted.cpus or 0,
            mem=wanted.mem or 0,
            gpus=allotment.gpus(wanted, self.free_gpus()),
        )
        self.seats.append(seat)
        return seat

    def take_again(self, last: LastSeat, wanted: Settings) -> Seat | None:
        """The same slot and GPUs, if the node is well and they are free."""
        is_free = all(seat.slot != last.slot for seat in self.seats) and {*last.gpus} <= {*self.free_gpus()}
        if self.node.problem or not is_free or not self.fits(wanted):
            return None
        seat = self.take(last.rank, wanted)
        seat.slot, seat.gpus = last.slot, last.gpus or seat.gpus
        return seat


def check_possible(wanted: Settings) -> None:
    """Refuses a request that the nodes could not meet even if all were idle."""
    if wanted.backend not in SEATED_BACKENDS:
        return
    if wanted.backend == Node.Backend.LOCAL:
        refresh_local_node()
    rooms = [Room(node) for node in _nodes(wanted)]
    # What a node has is unknown until its first check, which a scheduler makes before seating.
    unchecked = sum(room.node.slots for room in rooms if not room.node.checked_at)
    held = len(_arrange([room for room in rooms if room.node.checked_at], wanted)) + unchecked
    if held >= wanted.nodes:
        return
    local = wanted.backend == Node.Backend.LOCAL
    fixes = [f"lower nodes to {held}"] if held else []
    fixes += ["ask for less"] if _each(wanted) else []
    fixes += ["use another backend" if local else f"add or enable machines {ADD_NODES}"]
    raise BadInput(
        f"nodes is {wanted.nodes}, but {'this machine' if local else 'the inventory'} has room for "
        f"{counted(held, 'worker')}{_each(wanted)}. To go on, {' or '.join(fixes)}.",
        "nodes",
        advice=ADD_NODES,
    )


def seat(run: JobRun, older: Iterable[JobRun] = ()) -> Obstacle | None:
    """Seats every rank of a run, or none and returns what it must wait for. Needs a transaction.

    It takes no room that one of the `older` runs will need.
    """
    wanted = run.spec
    if wanted.backend not in SEATED_BACKENDS:
        return None
    if wanted.backend == Node.Backend.LOCAL and not Node.objects.filter(name=_local_name()).exists():
        refresh_local_node()  # it was submitted on another host
    rooms = _rooms(wanted)
    if unchecked := [room.node.name for room in rooms if not room.node.checked_at]:
        return Obstacle(f"Waiting for the first check of {unchecked[0]}.")
    earlier_nodes = run.workers.exclude(pid=None).order_by("pk").values_list("rank", "node_id")
    seats = _arrange(rooms, wanted, _seats_to_return_to(run), dict(earlier_nodes))
    if len(seats) < wanted.nodes:
        needed = counted(wanted.nodes, "worker") + _each(wanted)
        message = f"Waiting for room for {needed}; there is room for {len(seats)}."
        return Obstacle(message, is_lack_of_room=True)
    for other in older:
        if _would_delay(other, rooms):
            return Obstacle(f"Waiting behind run {other}, which is older and needs the room.")
    for arranged in seats:
        arranged.run = run
    Seat.objects.bulk_create(seats)
    return None


def seat_more(run: JobRun, ranks: range) -> None:
    """Seats the ranks that a live run has gained, or refuses. Needs a transaction."""
    if run.spec.backend not in SEATED_BACKENDS:
        return
    for rank in ranks:
        if not seat_of(run, rank):
            raise BadInput(
                f"There is room for {counted(rank, 'worker')} now. Lower nodes, or add machines.", "nodes"
            )


def seat_of(run: JobRun, rank: int) -> Seat | None:
    """A rank without a seat is given one, if there is room. Needs a transaction."""
    if seat := run.seats.select_related("node").filter(rank=rank).first():
        return seat
    wanted = run.spec
    room = _best([room for room in _rooms(wanted) if room.node.checked_at], wanted)
    if room is None:
        return None
    seat = room.take(rank, wanted)
    seat.run = run
    seat.save()
    return seat


@transaction.atomic
def has_healthy_room(wanted: Settings) -> bool:
    """Whether a rank could move to a node that has not failed."""
    return any(room.fits(wanted) and not room.node.problem for room in _rooms(wanted))


def trade(run: JobRun, rank: int, other: int) -> None:
    """If `other` has given up its seat, `rank` gets the best free one. Needs a transaction."""
    lock(_nodes(run.spec))
    pair = run.seats.filter(rank__in=(rank, other))
    seats = list(pair)
    pair.delete()  # No two seats may have one rank, even for a moment.
    for seat in seats:
        seat.rank = other if seat.rank == rank else rank
        seat.save()
        LastSeat.note(run, seat.rank, seat.node, seat.slot, seat.gpus)
    seat_of(run, rank)


def _seats_to_return_to(run: JobRun) -> list[LastSeat]:
    """After orphan-timeout no worker is left there, and a better seat may be free."""
    wanted = run.spec
    long_ago = timezone.now() - timedelta(seconds=wanted.orphan_timeout)
    may_be_left = run.workers.exclude(ended_at__lt=long_ago).exists()
    return list(run.last_seats.filter(rank__lt=wanted.nodes)) if may_be_left else []


def _would_delay(older: JobRun, rooms: list[Room]) -> bool:
    """Whether the seats of younger runs, the unsaved ones included, are enough to keep it out."""
    wanted = older.spec
    younger = {
        None,
        *Seat.objects.filter(run__experiment__gt=older.experiment_id).values_list("pk", flat=True),
    }
    idle = [Room(room.node) for room in rooms]
    left = [Room(room.node, [taken for taken in room.seats if taken.pk in younger]) for room in rooms]
    # One that no longer fits even on idle nodes must not hold up the queue.
    return len(_arrange(left, wanted)) < wanted.nodes <= len(_arrange(idle, wanted))


@transaction.atomic
def reseat(old: Seat) -> Seat:
    """Moves a rank to another node with room, if there is one."""
    wanted = old.run.spec
    room = _best([room for room in _rooms(wanted) if room.node != old.node], wanted)
    if room is None:
        return old
    new = room.take(old.rank, wanted)
    new.run = old.run
    new.pk = old.pk
    new.save(force_update=True)
    return new


def refresh_local_node() -> None:
    found = {"facts": local_facts().model_dump(), "checked_at": timezone.now(), "slots": MAX_WORKERS}
    Node.objects.update_or_create(name=_local_name(), backend=Node.Backend.LOCAL, defaults=found)


def _local_name() -> str:
    return f"local ({this_host().split()[0]})"


def _nodes(wanted: Settings) -> QuerySet[Node]:
    nodes = Node.objects.filter(backend=wanted.backend, enabled=True).order_by("id")
    if wanted.backend == Node.Backend.LOCAL:
        nodes = nodes.filter(name=_local_name())
    return nodes


def _rooms(wanted: Settings) -> list[Room]:
    rooms = {node.pk: Room(node) for node in lock(_nodes(wanted))}
    for taken in Seat.objects.filter(node__in=rooms):
        rooms[taken.node_id].seats.append(taken)
    return list(rooms.values())


def _arrange(
    rooms: list[Room],
    wanted: Settings,
    last_seats: Iterable[LastSeat] = (),
    earlier_nodes: Mapping[int, int | None] = {},
) -> list[Seat]:
    """As many ranks as there is room for. Each goes back to its last seat, where its worker may still be, or
    else to its last node, which may have its files.
    """
    room_of = {room.node.pk: room for room in rooms}
    seats: dict[int, Seat] = {}
    for last in last_seats:
        if (room := room_of.get(last.node_id)) and (seat := room.take_again(last, wanted)):
            seats[last.rank] = seat
    for rank in range(wanted.nodes):
        own = [room for room in rooms if room.node.pk == earlier_nodes.get(rank) and not room.node.problem]
        if rank not in seats and (room := _best(own, wanted) or _best(rooms, wanted)):
            seats[rank] = room.take(rank, wanted)
    return list(seats.values())


def _best(rooms: list[Room], wanted: Settings) -> Room | None:
    def preference(room: Room) -> tuple[bool, bool, int]:
        gpu_on_offer = bool(room.free_gpus())
        return bool(room.node.problem), gpu_on_offer == (wanted.gpus == 0), len(room.seats)

    return min((room for room in rooms if room.fits(wanted)), key=preference, default=None)


def _each(wanted: Settings) -> str:
    asked = [(wanted.cpus, "CPUs"), (wanted.mem, "GiB"), (wanted.gpus, "GPU" if wanted.gpus == 1 else "GPUs")]
    amounts = [f"{amount:g} {unit}" for amount, unit in asked if amount]
    return f" with {' and '.join(amounts)} each" if amounts else ""
