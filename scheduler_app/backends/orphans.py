"""Ends the workers that a run has left on the inventory's nodes with no coordinator attached."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from django.conf import settings
from django.utils import timezone

from scheduler_app.backends.inventory import machine_for
from scheduler_app.backends.launch import start_worker
from scheduler_app.backends.tasks import finish_all
from scheduler_app.engine.core.failures import LINK_FAILURES
from scheduler_app.engine.sessions.reconnecting import dismiss
from scheduler_app.errors import RoundhouseError
from scheduler_app.models import JobRun, Node, Reason
from scheduler_app.protocol.messages import Dismiss

CONNECT_SECONDS = 10.0


def nodes_with_orphans(run: JobRun, *, while_live: bool = False) -> list[Node]:
    """A live run has ended those that it could reach. A rented machine is destroyed, or gets a new worker."""
    since = timezone.now() - timedelta(seconds=run.spec.orphan_timeout)
    workers = run.workers.filter(ended_at__gt=since, pid__isnull=False)
    if while_live:
        workers = workers.filter(reason__in=(*LINK_FAILURES, Reason.INTERRUPTED))
    return list(Node.objects.filter(backend=Node.Backend.INVENTORY, workers__in=workers).distinct())


async def end_orphans(label: str, nodes: list[Node], *, keeps_state: bool, keeps_files: bool = True) -> None:
    async def end_on(node: Node) -> None:
        request = Dismiss(label, f"{settings.ROUNDHOUSE_INSTALLATION}-{node.pk}-*", keeps_state, keeps_files)
        with suppress(RoundhouseError):
            machine = machine_for(node)
            await dismiss(lambda: asyncio.wait_for(start_worker(machine), CONNECT_SECONDS), request)

    await finish_all(map(end_on, nodes))
