"""The actors of one attempt at a run. Ray keeps the inventory, so its machines have no Node."""

import math
from collections.abc import Callable

from django.conf import settings

from scheduler_app.backends.launch import start_worker
from scheduler_app.backends.ray.machine import Cluster, Needs, NoNodeFits, RayMachine
from scheduler_app.engine.ports import Placement
from scheduler_app.errors import NodeError, RunFailed
from scheduler_app.models import JobRun, Reason


class RayFleet:
    def __init__(self, run: JobRun, attempt: int) -> None:
        self.label, self.needs = run.label, Needs.of(run.spec)
        self.cluster = Cluster(f"roundhouse-{settings.ROUNDHOUSE_INSTALLATION}-{run.label}", attempt)
        self.has_placed = False

    async def place(self, rank: int, status: Callable[[str], None]) -> Placement:
        machine = RayMachine(self.cluster, self.needs, settings.ROUNDHOUSE_RAY_WAIT, on_wait=status)
        try:
            stream = await start_worker(machine)
        except NoNodeFits as error:
            if self.has_placed:  # so such a node may come back
                raise
            raise RunFailed(Reason.NODES_LOST, str(error)) from None
        except NodeError as error:
            if self.cluster.was_reached:  # so it may come back
                raise
            raise RunFailed(Reason.SYSTEM_ERROR, str(error)) from None
        self.has_placed = True
        # With the node's id, as the nodes of a cluster may share their home folder.
        seat = f"{settings.ROUNDHOUSE_INSTALLATION}-{machine.node_id}-{self.label}.{rank}"
        return Placement(stream, machine.name, seat, machine.gpu_uuids, math.ceil(self.needs.cpus))

    async def watch(self) -> None:
        pass

    async def close(self) -> None:
        await self.cluster.close()
