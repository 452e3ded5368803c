"""The one interface of a backend."""

from typing import Protocol

from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.inventory import SeatedFleet
from scheduler_app.backends.ray.fleet import RayFleet
from scheduler_app.database import Lease
from scheduler_app.engine.ports import Placer, Recorder
from scheduler_app.models import JobRun


class Fleet(Placer, Protocol):
    """The machines of one attempt at a run. A Placement's `node` names a Node, if the backend keeps any."""

    async def watch(self) -> None:
        """Runs beside the training, and may raise RunFailed to end it after a checkpoint."""

    async def close(self) -> None:
        """Called once the workers have ended, before the run's end is stored, also if its lease is lost."""


def fleet_for(run: JobRun, lease: Lease, recorder: Recorder) -> Fleet:
    """Call it in the database thread."""
    if run.spec.backend == RENTING_BACKEND:
        from scheduler_app.backends.cloud.fleet import RentedFleet  # asyncssh is slow to import

        return RentedFleet(run, lease, recorder, get_provider())
    return RayFleet(run, lease.attempt) if run.spec.backend == "ray" else SeatedFleet(run, lease)
