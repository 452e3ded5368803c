"""The machines that wait for a next run: what they bill, and until when."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.models import Experiment, JobRun, Reason, Rental
from scheduler_app.models.rentals import RentalQuerySet
from scheduler_app.reports.formats import duration, moment, usd
from scheduler_app.units import counted

SUGGESTED_MINUTES = 10


@dataclass(frozen=True)
class Wait:
    """Of the machines that one run left."""

    experiment: Experiment
    names: list[str]
    hourly: float
    ends: datetime

    @property
    def subject(self) -> str:
        verb = "waits" if len(self.names) == 1 else "wait"
        return (
            f"{counted(len(self.names), 'machine')} of experiment {self.experiment} {verb} for the next run"
        )

    @property
    def price(self) -> str:
        seconds = max(0, round(self.ends.timestamp() - time.time()))
        left = duration(seconds) if seconds >= 60 else f"{seconds}s"
        return f"{left} more at ${self.hourly:.3f}/h, so up to {usd(self.hourly * seconds / 3600)}"

    def __str__(self) -> str:
        return f"{self.subject} until {moment(self.ends)}: {self.price}."

    def document(self) -> dict[str, Any]:
        return {"nodes": self.names, "hourly_usd": self.hourly, "until": self.ends.timestamp()}


def waits(among: RentalQuerySet) -> list[Wait]:
    together: dict[tuple[Experiment, float], list[Rental]] = {}
    for rental in among.waiting().select_related("experiment"):
        if rental.experiment and rental.deadline:
            together.setdefault((rental.experiment, rental.deadline), []).append(rental)
    return [
        Wait(
            experiment,
            [str(rental) for rental in machines],
            sum(rental.hourly for rental in machines),
            datetime.fromtimestamp(deadline, UTC),
        )
        for (experiment, deadline), machines in together.items()
    ]


def waits_of(experiment: Experiment) -> list[Wait]:
    rents = experiment.settings["backend"] == RENTING_BACKEND
    return waits(Rental.objects.filter(experiment=experiment)) if rents else []


def keeping_advice(run: JobRun) -> str:
    """For a run whose mended code would need a new boot, setup and upload."""
    spec = run.settings
    if run.reason != Reason.JOB_ERROR or spec["backend"] != RENTING_BACKEND or spec["keep_machines"]:
        return ""
    if not run.workers.exclude(
        pid=None
    ).exists():  # No machine got as far as the code, as with a wrong image.
        return ""
    return (
        f"With keep-machines {SUGGESTED_MINUTES}, the machines wait that many minutes for your next try, "
        "which then needs no boot, setup or upload of data."
    )
