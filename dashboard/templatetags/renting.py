"""Costs, and the warning about machines that may still be billing."""

from typing import Any

from django import template

from dashboard.accounts import rules
from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.models import Coordinator, Experiment, Rental
from scheduler_app.reports import formats
from scheduler_app.reports.money import costs, waits
from scheduler_app.reports.tables import Table
from scheduler_app.reports.tables.renting import rentals_table

SHOWN_RENTALS = 100
register = template.Library()
register.filter(formats.usd)
register.filter(costs.run_cost)
register.filter(waits.keeping_advice)
register.simple_tag(costs.experiment_cost)


@register.inclusion_tag("renting/banner.html", takes_context=True)
def still_billing(context: Any) -> dict[str, Any]:
    user = context.get("user")
    warnings = costs.still_billing() if user and user.is_authenticated else []
    return {"warnings": warnings, "user": user, "scheduler_is_up": Coordinator.scheduler_is_up}


@register.inclusion_tag("renting/waits.html", takes_context=True)
def waiting_machines(context: Any) -> dict[str, Any]:
    """Those that the user may release. The tables of rented machines show everyone's."""
    user = context.get("user")
    found = waits.waits(Rental.objects.all()) if user and user.is_authenticated else []
    return {"waits": [wait for wait in found if rules.can_change(user, wait.experiment)]}


@register.simple_tag
def rented(experiment: Experiment | None = None) -> Table | None:
    """An experiment's machines, newest first, or all that are not gone."""
    rentals = Rental.objects.filter(experiment=experiment) if experiment else Rental.objects.open()
    if experiment and experiment.settings["backend"] != RENTING_BACKEND:
        return None
    shown = list(rentals.order_by("-id")[:SHOWN_RENTALS])
    return rentals_table(shown) if shown else None
