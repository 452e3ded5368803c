"""Adding, checking and removing the user's own machines."""

import asyncio
import itertools
from collections.abc import Iterable

from django.db import transaction

from scheduler_app.actions.control import release_abandoned
from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.backends.inventory import check
from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.backends.ssh.listing import Entry
from scheduler_app.backends.tasks import finish_all
from scheduler_app.errors import BadInput, RoundhouseError, suggestion
from scheduler_app.models import JobRun, Node
from scheduler_app.models.locks import lock, lock_key, update_all
from scheduler_app.spec.settings import MAX_WORKERS

CHECKS_AT_ONCE = 32


async def check_all(nodes: Iterable[Node]) -> None:
    limit = asyncio.Semaphore(CHECKS_AT_ONCE)

    async def limited(node: Node) -> None:
        async with limit:
            await check(node)

    await finish_all(map(limited, nodes))


def find(name: str) -> Node:
    if node := Node.objects.filter(name=name).first():
        return node
    hint = suggestion(name, Node.objects.values_list("name", flat=True)) or " `nodes list` shows them."
    raise BadInput(f"There is no node called {name}.{hint}")


@transaction.atomic
def add(entries: Iterable[Entry]) -> list[Node]:
    """Stores all or none. A login that is there already is updated and enabled, unless the entry
    gives it another name, which makes it a second node."""
    lock_key("inventory")
    known = {
        node: SshLine.parse(node.ssh)
        for node in lock(Node.objects.filter(backend=Node.Backend.INVENTORY).exclude(ssh=""))
    }
    added = []
    for entry in entries:
        same = (node for node, line in known.items() if line.same_login(entry.line))
        node = next((node for node in same if entry.name in ("", node.name)), Node(slots_follow_gpus=True))
        node.name = node.name or entry.name or free_name(entry.line, node)
        node.ssh = str(entry.line)
        node.enabled = True
        node.python, node.folder = entry.python or node.python, entry.folder or node.folder
        if entry.slots is not None:
            node.slots = entry.slots
            node.slots_follow_gpus = False
        validate(node)
        node.save()
        known[node] = entry.line
        added.append(node)
    return list(dict.fromkeys(added))


def free_name(line: SshLine, node: Node) -> str:
    others = Node.objects.exclude(pk=node.pk)
    names = itertools.chain([line.name], (f"{line.name}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not others.filter(name=name).exists())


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
    update_all(Node.objects.filter(pk__in=[node.pk for node in nodes]), host_keys={})


def remove(node: Node) -> None:
    """A node that is in use is disabled instead, so that no run loses a worker."""
    if node.backend != Node.Backend.INVENTORY:
        rented = node.backend == RENTING_BACKEND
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
