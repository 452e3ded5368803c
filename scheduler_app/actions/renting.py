"""What renting would cost, and whether it can begin.

A page sends back the hourly price that its button showed. If today's quote is clearly above that, nothing
starts and the page asks again. Otherwise the experiment keeps the shown price, and the runner holds all of
its machines together to it, however much later they are rented.
"""

import asyncio
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction

from scheduler_app.backends.cloud import job_needs, waiting
from scheduler_app.backends.cloud.budget import Quote, check_not_spent, clearly_above
from scheduler_app.backends.cloud.choice import CannotAsk, as_refusal
from scheduler_app.backends.cloud.provider import RENTING_BACKEND, AccountError, ProviderError
from scheduler_app.backends.cloud.quoting import search as search
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.cloud.rentals import mark_gone
from scheduler_app.errors import BadInput
from scheduler_app.models import ENDED, Experiment, Job, JobRun, Rental
from scheduler_app.models.locks import lock
from scheduler_app.models.rentals import BY_HAND, Phase, RentalQuerySet
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.plan import layered, make_plan
from scheduler_app.spec.settings import Settings

# The settings that a search and its quote depend on.
FILTERS = ["nodes", "cpus", "mem", "gpus", "concurrency", "precision"]
FILTERS += [
    name for name in Settings.model_fields if Settings.group_of(name) == "Renting" and name != "image"
]


class PriceNotShown(BadInput):
    """Renting would cost clearly more than the user saw, so they have to be asked again."""

    def __init__(self, quote: Quote, shown: float) -> None:
        seen = f"not the ${shown:.2f} that was shown" if shown else "and no price had been shown"
        super().__init__(f"Renting costs ${quote.hourly:.2f} an hour, {seen}.", "shown_hourly")
        self.quote = quote


def planned_runs(outline: Outline, given: Mapping[str, Any]) -> list[Settings]:
    """As submitting to rent would plan them. That insists on a budget, which the offers help to choose."""
    has_budget = layered(outline.settings, given).get("budget") is not None
    plan = make_plan(outline, {**given, "backend": RENTING_BACKEND} | ({} if has_budget else {"budget": 1}))
    return [run.settings.model_copy(update={} if has_budget else {"budget": None}) for run in plan.runs]


def kept_for(user: User | None) -> list[Rental]:
    """The machines that wait for a new experiment of a user's, or else of this machine's command line."""
    return list(waiting.for_user(get_provider(), user.pk if user else None))


@transaction.atomic
def end_waits(rentals: RentalQuerySet) -> list[Rental]:
    """Releases those of them that wait, and never one that a run has just taken. Returns them."""
    ended = lock(rentals.filter(phase=Phase.WAITING))
    Rental.objects.filter(pk__in=[rental.pk for rental in ended]).release(BY_HAND)
    return ended


def check_possible(
    job: Job, runs: Sequence[Settings], shown_hourly: float | None, kept: Sequence[Rental]
) -> None:
    """Refuses a new experiment that could not rent its machines, or not at the price that was shown."""
    if runs[0].backend == RENTING_BACKEND:
        _check_quote(search(*runs, job=job, kept=kept)[1], shown_hourly)


def check_change(
    changed: Mapping[JobRun, Settings], shown_hourly: float | None, *, job: Job | None = None
) -> None:
    """The same for runs of one experiment that are resumed or grow. The price is that of all its machines."""
    first, wanted = next(iter(changed.items()))
    experiment = Experiment.objects.get(pk=first.experiment_id)
    check_not_spent(experiment, wanted)
    unchanged = experiment.runs.exclude(state__in=ENDED).exclude(pk__in=[run.pk for run in changed])
    others = [run.spec.model_copy(update={"budget": wanted.budget}) for run in unchanged]
    try:
        _, quote = search(*changed.values(), *others, job=job or first.job, experiment=experiment)
        _check_quote(quote, shown_hourly)
    except CannotAsk:
        if shown_hourly is not None:  # Without a price to hold to, the run can wait the outage out.
            raise


def has_key() -> bool:
    """A command that only queues a run need not have the key of the scheduler that will rent for it."""
    with suppress(AccountError):
        return bool(get_provider().credentials())
    return False


def _check_quote(quote: Quote, shown_hourly: float | None) -> None:
    if quote.chosen:
        try:
            asyncio.run(get_provider().check_credit())
        except ProviderError as error:
            raise as_refusal(error) from None
    if (quote.wanted.budget or 0) < quote.least_budget:
        raise BadInput(f"budget is too low for {quote}", "budget")
    if shown_hourly is not None and clearly_above(quote.hourly, shown_hourly):
        raise PriceNotShown(quote, shown_hourly)


def warnings_for(job: Job, wanted: Settings, *, is_local_user: bool) -> list[str]:
    rents = wanted.backend == RENTING_BACKEND
    return job_needs.path_warnings(job, wanted, may_look=is_local_user) if rents else []


def read_price(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (price := float(text)) < math.inf:
            return price
    raise BadInput(f"shown_hourly cannot be {text:.40}. Give USD an hour, such as 0.40.", "shown_hourly")


def find_rental(name: str) -> Rental:
    """By its node's name or its instance's id."""
    for rental in Rental.objects.open():
        if name in (str(rental), str(rental.instance_id)):
            return rental
    raise BadInput(f"There is no rented machine called {name}. `nodes list` shows them.")


def forget(rentals: list[Rental]) -> None:
    """Should a listing ever show one again, it is destroyed then, unless it is a stray."""
    mark_gone(Rental.objects.filter(pk__in=[rental.pk for rental in rentals]), "it was forgotten by hand")
