"""Starts a self-test. Its checks are the runs of one set, so they share a budget and a rented machine."""

import asyncio
import platform
from collections.abc import Mapping, Sequence
from typing import Any

from django.contrib.auth.models import User

from scheduler_app.actions import renting
from scheduler_app.actions.control import stop
from scheduler_app.actions.jobs import tentative_snapshot
from scheduler_app.actions.submission import submit
from scheduler_app.backends import inventory, seating
from scheduler_app.backends.cloud.budget import machines_for
from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.backends.tasks import finish_all
from scheduler_app.bundled import BASE_DIR
from scheduler_app.errors import BadInput
from scheduler_app.models import Coordinator, Experiment, Node, State, Worker
from scheduler_app.spec.selftest import PLAIN, Case
from scheduler_app.spec.settings import Settings

JOB = BASE_DIR / "jobs" / "checks" / "selftest.py"
RENTAL_RESTARTS = (
    2  # A bad host is replaced. Elsewhere a worker that crashes must not pass at its second try.
)


def start(
    cases: Sequence[Case], chosen: Mapping[str, Any], *, user: User | None, coordinator: Coordinator | None
) -> tuple[Experiment | None, dict[str, str]]:
    """Returns the set, unless no case can run, and why each of the others is skipped."""
    wanted = Settings.parse(PLAIN | dict(chosen))
    _check_machines(wanted)
    runs = {}
    skipped = {}
    # The most demanding come first, so that the machine which is rented for them suits the rest.
    for case in sorted(cases, key=lambda case: (not case.needs_gpu, "precision" not in case.settings)):
        try:
            runs[case.name] = _settings_for(case, chosen, wanted)
        except BadInput as obstacle:
            skipped[case.name] = str(obstacle)
    if not runs:
        return None, skipped
    with tentative_snapshot(JOB) as job:
        return submit(
            job, next(iter(runs.values())), user=user, coordinator=coordinator, checks=runs
        ), skipped


def stop_if_hopeless(experiment: Experiment) -> None:
    """If a run failed and no worker has ever started, each of the others would wait and pay for the same."""
    started = Worker.objects.filter(run__experiment=experiment).exclude(pid=None)
    if experiment.runs.filter(state=State.FAILED).exists() and not started.exists():
        stop(experiment.runs.all())


def _check_machines(wanted: Settings) -> None:
    """Refuses a backend that could run no check at all."""
    if wanted.backend == Node.Backend.INVENTORY:  # What is skipped depends on what the nodes have.
        unknown = list(Node.objects.filter(backend=wanted.backend, enabled=True, checked_at=None))
        asyncio.run(finish_all(map(inventory.check, unknown)))
    seating.check_possible(wanted)
    if wanted.backend == RENTING_BACKEND:
        renting.search(wanted)


def _check_nodes_may_meet(wanted: Settings) -> None:
    if wanted.backend not in (Node.Backend.INVENTORY, RENTING_BACKEND):
        raise BadInput("It needs two machines that are reached by SSH.")
    if wanted.merge_on != "node":
        rents = wanted.backend == RENTING_BACKEND
        effect = "rents a second machine" if rents else "lets one machine log in to another"
        raise BadInput(f"It needs --merge-on node, as it {effect}.")


def _settings_for(case: Case, chosen: Mapping[str, Any], wanted: Settings) -> dict[str, Any]:
    """Raises BadInput with the reason why the case cannot run there."""
    rents = wanted.backend == RENTING_BACKEND
    if case.is_between_nodes:
        _check_nodes_may_meet(wanted)
        case = case.with_workers(wanted.gpus_per_machine + 1) if rents else case
    given = case.given(chosen)
    gpus = given["gpus"]
    if wanted.gpus is not None and gpus > wanted.gpus:
        raise BadInput(f"It needs --gpus {gpus} or more.")
    if gpus and wanted.backend == "ray" and wanted.gpus is None:
        raise BadInput(f"Ray is asked for GPUs only with --gpus {gpus} or more.")
    if (
        gpus == 1
        and wanted.backend == "local"
        and (platform.system(), platform.machine()) == ("Darwin", "arm64")
    ):
        given["gpus"] = None  # Apple's GPU is not counted, and a worker takes it unasked.
    given |= {"gpu_count": wanted.gpus_per_machine, "max_restarts": RENTAL_RESTARTS} if rents else {}
    settings = Settings.parse(given)
    needs_more = machines_for(settings) > 1 or gpus > wanted.gpus_per_machine
    if rents and needs_more and not case.is_between_nodes:
        raise BadInput("It needs --gpu-count 2, as only one machine is rented.")
    if rents and settings.precision != wanted.precision:
        renting.search(settings)
    try:
        seating.check_possible(settings)
    except BadInput:
        lack = {0: "room for two workers", 1: "GPU that nvidia-smi lists", 2: "machine with two GPUs"}[gpus]
        raise BadInput(f"There is no {lack}.") from None
    return given
