"""Adding, reaching, checking and removing the user's own machines."""

import asyncio
import itertools
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from channels.db import database_sync_to_async
from django.conf import settings
from django.db import transaction
from django.utils import timezone

from scheduler_app.actions.control import release_abandoned
from scheduler_app.backends.machine import Machine
from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.backends.ssh.listing import Entry
from scheduler_app.errors import BadInput, NodeError, RoundhouseError, suggestion
from scheduler_app.models import JobRun, Node
from scheduler_app.protocol.messages import storable
from scheduler_app.spec.settings import MAX_WORKERS

if TYPE_CHECKING:
    from scheduler_app.backends.ssh.machine import SshMachine

CHECKS_AT_ONCE = 32
in_database = partial(database_sync_to_async, thread_sensitive=False)


class PinnedKeys:
    """Read afresh at each login, so forgetting a key also helps a run that is under way."""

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
        keys = {name: key} | (self._row.select_for_update().values_list("host_keys", flat=True).first() or {})
        self._row.update(host_keys=keys)
        return keys[name]


def machine_for(node: Node) -> Machine:
    if node.backend == Node.Backend.LOCAL:
        from scheduler_app.backends.local import LocalMachine

        return LocalMachine(home=str(settings.ROUNDHOUSE_HOME / "node"))

    if node.backend == Node.Backend.VAST and not node.ssh:
        raise NodeError(f"{node} has not come up yet.")
    return ssh_machine(node, SshLine.parse(node.ssh))


def ssh_machine(node: Node, line: SshLine) -> "SshMachine":
    from scheduler_app.backends.ssh.machine import SshMachine
    from scheduler_app.backends.ssh.route import resolve

    return SshMachine(
        node.name,
        partial(resolve, line),
        PinnedKeys(node),
        python=node.python,
        home=node.folder,
        link_timeout=settings.ROUNDHOUSE_LINK_TIMEOUT,
    )


async def check(node: Node) -> None:
    """Stores what the node has, or why it cannot be used."""
    from scheduler_app.backends.launch import probe

    found: dict[str, object] = {}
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
    found["checked_at"] = timezone.now()
    await in_database(Node.objects.filter(pk=node.pk).update)(**found)
    vars(node).update(found)


async def check_all(nodes: Iterable[Node]) -> None:
    turns = asyncio.Semaphore(CHECKS_AT_ONCE)

    async def in_turn(node: Node) -> None:
        async with turns:
            await check(node)

    await asyncio.gather(*map(in_turn, nodes))


def find(name: str) -> Node:
    if node := Node.objects.filter(name=name).first():
        return node
    hint = suggestion(name, Node.objects.values_list("name", flat=True)) or " `nodes list` shows them."
    raise BadInput(f"There is no node called {name}.{hint}")


@transaction.atomic
def add(entries: Iterable[Entry]) -> list[Node]:
    """Stores all or none. A login that is there already is updated and enabled, unless the entry
    gives it another name, which makes it a second node."""
    known = {
        node: SshLine.parse(node.ssh)
        for node in Node.objects.filter(backend=Node.Backend.INVENTORY).exclude(ssh="")
    }
    added = []
    for entry in entries:
        same = (node for node, line in known.items() if line.same_login(entry.line))
        node = next((node for node in same if entry.name in ("", node.name)), Node(slots_follow_gpus=True))
        node.name = node.name or entry.name or free_name(entry.line)
        node.ssh, node.enabled = str(entry.line), True
        node.python, node.folder = entry.python or node.python, entry.folder or node.folder
        if entry.slots is not None:
            node.slots, node.slots_follow_gpus = entry.slots, False
        validate(node)
        node.save()
        known[node] = entry.line
        added.append(node)
    return list(dict.fromkeys(added))


def free_name(line: SshLine) -> str:
    names = itertools.chain([line.name], (f"{line.name}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not Node.objects.filter(name=name).exists())


def validate(node: Node) -> None:
    if not 1 <= node.slots <= MAX_WORKERS:
        raise BadInput(f"slots cannot be {node.slots}: it must be from 1 to {MAX_WORKERS}.", "slots")
    for field, limit in (("name", 255), ("python", 1000), ("folder", 1000)):
        if len(text := getattr(node, field)) > limit or not text.isprintable():
            raise BadInput(f"A node's {field} must be one line of at most {limit} characters.", field)
    if Node.objects.filter(name=node.name).exclude(pk=node.pk).exists():
        raise BadInput(
            f"Another node is called {node.name}. Choose another name, or remove that one.", "name"
        )


def forget_host_keys(nodes: Iterable[Node]) -> None:
    Node.objects.filter(pk__in=[node.pk for node in nodes]).update(host_keys={})


def remove(node: Node) -> None:
    """A node that is in use is disabled instead, so that no run loses a worker."""
    if node.backend != Node.Backend.INVENTORY:
        rented = node.backend == Node.Backend.VAST
        raise BadInput(
            f"{node} is rented. End that with `nodes release {node}`."
            if rented
            else f"{node} is this machine, which is always there."
        )
    release_abandoned()
    with transaction.atomic():
        row = Node.objects.filter(pk=node.pk)
        row.update(enabled=False)  # takes the lock that seating needs
        users = ", ".join(map(str, JobRun.objects.filter(seats__node=node).distinct()))
        if not users:
            row.delete()
            return
    raise RoundhouseError(
        f"{node} is in use by run {users}, so it was only disabled: it keeps its workers and gets no "
        "new ones. Remove it once that has ended."
    )
