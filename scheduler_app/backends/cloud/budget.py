"""The total budget with which an experiment that has run out of money can go on."""

import re
from collections.abc import Iterable

from django.db.models import Sum

from scheduler_app.actions.renting import dollars, least_budget, machines_for, teardown_seconds
from scheduler_app.backends.cloud.vast.offers import IMAGE_GB
from scheduler_app.errors import BadInput
from scheduler_app.models import Experiment, JobRun, Reason, Rental
from scheduler_app.spec.settings import Settings

ADVISED = re.compile(r"a total budget of \$(\d+\.\d\d) or more")


def spent(experiment_id: int) -> float:
    return Rental.objects.filter(experiment_id=experiment_id).aggregate(usd=Sum("cost_usd"))["usd"] or 0.0


def advice(total: float) -> str:
    return f"Resume it with a total budget of ${dollars(total)} or more."


def advised_total(runs: Iterable[JobRun]) -> str | None:
    """The highest total that the failure of any of them named."""
    messages = (run.message for run in runs if run.reason == Reason.BUDGET)
    return max(ADVISED.findall(" ".join(messages)), key=float, default=None)


def total_to_go_on(experiment_id: int, wanted: Settings) -> float:
    """Pays for the past, for destroying the open machines, and for new ones as dear as the latest."""
    rentals = Rental.objects.filter(experiment_id=experiment_id)
    still_hourly = [each.hourly for each in rentals.open()]
    teardown = sum(still_hourly) * teardown_seconds(len(still_hourly)) / 3600
    count = machines_for(wanted)
    latest = rentals.exclude(instance_id=None).reverse()[:count]
    hourly = max((each.hourly for each in latest), default=0.0)
    image = max((IMAGE_GB * each.down_price for each in latest), default=0.0)
    return spent(experiment_id) + teardown + least_budget(wanted, count * hourly, count * image)


def check_not_spent(experiment: Experiment, wanted: Settings) -> None:
    """Whether what is left pays for a machine depends on the offers, which the run itself looks at."""
    if wanted.budget is not None and wanted.budget <= (used := spent(experiment.pk)):
        raise BadInput(
            f"Experiment {experiment} has spent ${used:.2f}, so a budget of ${wanted.budget:.2f} leaves "
            f"nothing. {advice(total_to_go_on(experiment.pk, wanted))}",
            "budget",
        )
