"""What renting would cost, and whether it can begin.

A page sends back the hourly price that its button showed. If today's quote is clearly above that, nothing
starts and the page asks again. Otherwise the experiment keeps the shown price, and the runner holds all of
its machines together to it, however much later they are rented.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from scheduler_app.backends.cloud import job_needs
from scheduler_app.backends.cloud.budget import Quote, clearly_above, machines_for
from scheduler_app.backends.cloud.choice import best_of, find_offers
from scheduler_app.backends.cloud.provider import (
    RENTING_BACKEND,
    Offer,
    ProviderError,
    get_provider,
)
from scheduler_app.backends.cloud.rentals import mark_gone
from scheduler_app.errors import BadInput
from scheduler_app.models import ENDED, Experiment, Job, Rental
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


def search(*runs: Settings, job: Job | None = None) -> tuple[list[Offer], Quote]:
    """The offers, with those that would be rented first, and the quote for the most that `runs` rent at once.

    Raises BadInput.
    """
    by_gpu: dict[object, list[Settings]] = defaultdict(list)  # A sweep may ask for several kinds.
    for run in job_needs.with_known_memory(job, runs) if job else runs:
        by_gpu[run.gpu_type, run.gpu_memory, run.precision].append(run)
    largest = {gpu: max(alike, key=machines_for) for gpu, alike in by_gpu.items()}
    found = {gpu: find_offers(run, at_least=machines_for(run)) for gpu, run in largest.items()}

    # Each run chooses for itself, among the offers that the others have left.
    first = {gpu: best_of(found[gpu], run) for gpu, run in largest.items()}
    costs = [
        (Quote(run, first[gpu][: machines_for(run)]).hourly, gpu, run)
        for gpu in by_gpu
        for run in by_gpu[gpu]
    ]
    costs.sort(key=lambda each: -each[0])
    chosen: dict[int, Offer] = {}
    for _, gpu, run in costs[: min(runs[0].concurrency, sum(map(len, found.values())))]:
        chosen |= {
            each.id: each for each in best_of([each for each in found[gpu] if each.id not in chosen], run)
        }
    offers = chosen | {each.id: each for alike in found.values() for each in alike}
    return list(offers.values()), Quote(costs[0][2], list(chosen.values()))


def check_possible(job: Job, runs: Sequence[Settings], shown_hourly: float | None) -> None:
    """Refuses a new experiment that could not rent its machines, or not at the price that was shown."""
    wanted = runs[0]
    if wanted.backend != RENTING_BACKEND:
        return
    try:
        asyncio.run(get_provider().check_credit())
    except ProviderError as error:
        raise BadInput(str(error), "backend") from None
    _, quote = search(*runs, job=job)
    if (wanted.budget or 0) < quote.least_budget:
        raise BadInput(f"budget is too low for {quote}", "budget")
    check_price(job, runs, shown_hourly)


def warnings_for(job: Job, wanted: Settings, *, is_local_user: bool) -> list[str]:
    rents = wanted.backend == RENTING_BACKEND
    return job_needs.path_warnings(job, wanted, may_look=is_local_user) if rents else []


def check_price(job: Job, runs: Sequence[Settings], shown_hourly: float | None) -> None:
    if shown_hourly is not None and runs[0].backend == RENTING_BACKEND:
        _, quote = search(*runs, job=job)
        if clearly_above(quote.hourly, shown_hourly):
            raise PriceNotShown(quote, shown_hourly)


def shown_after_resume(experiment: Experiment, resumed: int, shown_hourly: float | None) -> float | None:
    """A resume's price is for the `resumed` runs, so it adds to what the experiment is renting anyway."""
    if shown_hourly is None or experiment.settings["backend"] != RENTING_BACKEND:
        return None
    if experiment.runs.exclude(state__in=ENDED).count() > resumed:
        return experiment.shown_hourly and experiment.shown_hourly + shown_hourly
    return shown_hourly + sum(each.hourly for each in Rental.objects.wanted().filter(experiment=experiment))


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
