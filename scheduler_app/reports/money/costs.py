"""What renting has cost and will cost, and what may be billing unattended."""

import time
from dataclasses import dataclass

from django.db.models import Avg, F, Sum

from scheduler_app.backends.cloud.budget import silent_seconds, unconfirmed_usd
from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.models import LIVE, Coordinator, Experiment, JobRun, Rental, State
from scheduler_app.models.rentals import Phase, RentalQuerySet
from scheduler_app.reports.formats import duration, one_line, usd
from scheduler_app.reports.run.breakdown import seconds_left

ORDERLY_SECONDS = 60.0  # for a coordinator to destroy a machine, beyond the rate limit


@dataclass(frozen=True)
class Cost:
    """Of a whole experiment, in USD."""

    spent: float
    budget: float
    hourly: float
    projected: float | None  # None unless it is live and has a pace
    silent_seconds: float  # for which part of `spent` is only assumed

    def __str__(self) -> str:
        parts = [f"{usd(self.spent)} of {usd(self.budget)}"]
        parts += [f"{usd(self.hourly)}/h"] if self.hourly else []
        if self.projected is not None:
            parts.append(
                f"about {usd(self.projected)} in all{' (over budget)' * (self.projected > self.budget)}"
            )
        if self.silent_seconds:
            parts.append(f"unconfirmed by {get_provider().name} for {duration(self.silent_seconds)}")
        return ", ".join(parts)


@dataclass(frozen=True)
class RunningCost:
    """A run's, in USD. Its machines are metered only now and then, and this goes on from there."""

    time: float
    spent: float
    hourly: float

    def at(self, time: float) -> float:
        return self.spent + self.hourly * (time - self.time) / 3600


def running_cost(run: JobRun) -> RunningCost | None:
    """None unless it rents."""
    if run.settings["backend"] != RENTING_BACKEND:
        return None
    now = time.time()
    machines = list(run.rentals.filter(phase=Phase.READY))
    unmetered = sum(rental.hourly * (now - rental.metered_at) / 3600 for rental in machines)
    return RunningCost(now, run.cost_usd + unmetered, sum(rental.hourly for rental in machines))


def cost_text(metered: float, assumed: float) -> str:
    """A cost goes on rising while the provider is silent, and is marked as assumed."""
    return f"~{usd(metered + assumed)}" if assumed else usd(metered)


def assumed_usd(**which: object) -> float:
    return sum(unconfirmed_usd(rental) for rental in Rental.objects.open().filter(**which))


def run_cost(run: JobRun) -> str:
    return cost_text(run.cost_usd, assumed_usd(run=run))


def experiment_cost(experiment: Experiment) -> Cost | None:
    """None unless it rents."""
    if experiment.settings["backend"] != RENTING_BACKEND:
        return None
    rentals = Rental.objects.filter(experiment=experiment)
    spent = rentals.aggregate(usd=Sum("cost_usd", default=0.0))["usd"] + assumed_usd(experiment=experiment)
    silence = max((silent_seconds(rental) for rental in rentals.open()), default=0.0)
    hourly = _hourly(rentals.wanted() | rentals.waiting())
    projected = _projected(experiment, spent)
    return Cost(spent, experiment.settings["budget"], hourly, projected, silence)


def _projected(experiment: Experiment, spent: float) -> float | None:
    """Live runs go on at their pace, and each waiting one costs what the others do."""
    totals = []
    for run in experiment.runs.filter(state__in=LIVE):
        if (seconds := seconds_left(run)) is not None:
            to_come = _hourly(Rental.objects.held().filter(run=run)) * seconds / 3600
            totals.append(run.cost_usd + assumed_usd(run=run) + to_come)
            spent += to_come
    if not totals:
        return None
    typical = experiment.runs.filter(state=State.FINISHED).aggregate(usd=Avg("cost_usd"))["usd"]
    return spent + experiment.runs.filter(state=State.PENDING).count() * (
        typical or sum(totals) / len(totals)
    )


def _hourly(rentals: RentalQuerySet) -> float:
    return float(rentals.aggregate(usd=Sum(F("hourly") + F("traffic_hourly"), default=0.0))["usd"])


def still_billing() -> list[str]:
    """A sentence for each machine that no run is using and that is not on its way out in good order."""
    if not Rental.objects.open().exists():
        return []
    alive = [coordinator for coordinator in Coordinator.objects.all() if not coordinator.is_gone()]
    # Their runs still count as live until that is corrected, which a full disk prevents.
    orphaned = Rental.objects.held().exclude(run__owner__in=alive)
    rentals = Rental.objects.unaccounted() | orphaned
    provider = get_provider()
    allowed_seconds = provider.clock.real(ORDERLY_SECONDS + provider.destroy_seconds * len(rentals))

    def is_leaving_in_order(rental: Rental) -> bool:
        is_recent = time.time() - rental.kept_at < allowed_seconds
        is_in_trouble = rental.problem or silent_seconds(rental) or rental.phase == Phase.STRAY
        return is_recent and not is_in_trouble and _is_attended(rental, alive) and rental not in orphaned

    return [one_line(_why_billing(rental, alive)) for rental in rentals if not is_leaving_in_order(rental)]


def _is_attended(rental: Rental, alive: list[Coordinator]) -> bool:
    """Any coordinator destroys what is not needed, but only a scheduler takes up a run that waits."""
    waits = rental.run is not None and rental.run.state == State.PENDING
    return any(coordinator.takes_queue or not waits for coordinator in alive)


def _why_billing(rental: Rental, alive: list[Coordinator]) -> str:
    attended = _is_attended(rental, alive)
    known_as = f"instance {rental.instance_id}" if rental.instance_id else f"label {rental.label}"
    if rental.phase == Phase.STRAY:
        why = "It has this installation's label but no record here, so it is left alone."
    elif rental.phase == Phase.RELEASING:
        why = f"It is being destroyed, and {get_provider().name} has not confirmed that yet."
    elif rental.phase == Phase.WAITING:
        why = f"Its wait is over, and {get_provider().name} has not confirmed that it is gone."
    else:
        why = "No run is using it." if attended else "No coordinator is looking after it."
    if attended and silent_seconds(rental) and not rental.problem and rental.phase != Phase.STRAY:
        why += f" {get_provider().name} has not answered for {duration(silent_seconds(rental))}."
    return f"{rental} ({known_as}, up to ${rental.hourly:.3f}/h): {why} {rental.problem}"
