"""The one quote: what an experiment would rent, given the machines that it holds and the money that it spent.

Submitting, changing, resuming and a dry run all ask `search`. It chooses as the renter will (choice.py), so
what is shown is what is rented. A quote is for the most that the experiment has at once: its dearest runs, as
many as run side by side. Each keeps the held machines that suit it, takes its user's waiting ones that
fit, and the best offers for the rest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from scheduler_app.backends.cloud import job_needs, waiting
from scheduler_app.backends.cloud.budget import (
    NOTHING_SPENT,
    Quote,
    Spending,
    least_to_take,
    machines_for,
    spending,
)
from scheduler_app.backends.cloud.choice import best_of, find_offers
from scheduler_app.backends.cloud.provider import Offer
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.cloud.rentals import offer_of, suits, takeable
from scheduler_app.backends.cloud.torch_builds import TorchNeeds, torch_needs
from scheduler_app.backends.cloud.traffic import Traffic
from scheduler_app.models import Experiment, Job, Rental
from scheduler_app.spec.methods import resolved
from scheduler_app.spec.settings import Settings


@dataclass(frozen=True)
class Supply:
    """The machines that runs which ask for the same GPU can have."""

    held: list[Offer]
    waiting: list[Offer]
    offers: list[Offer]


def search(
    *runs: Settings, job: Job | None = None, experiment: Experiment | None = None, kept: Sequence[Rental] = ()
) -> tuple[list[Offer], Quote]:
    """The offers, with those that would be rented first, and the quote. Raises BadInput.

    For an `experiment` that exists, `runs` are all that it has still to train, as they are to be.
    `kept` are the waiting machines that a new one may take.
    """
    planned = [resolved(run) for run in runs]
    planned = job_needs.with_known_memory(job, planned) if job else planned
    rentals: list[Rental] = []
    so_far = NOTHING_SPENT
    if experiment:
        rentals = list((Rental.objects.wanted() | takeable(get_provider())).filter(experiment=experiment))
        so_far = spending(experiment.pk)
        kept = list(waiting.for_experiment(get_provider(), experiment).exclude(experiment=experiment))
    largest = {_gpu(run): run for run in sorted(planned, key=machines_for)}
    supplies = {gpu: _supply(run, job, rentals, kept, so_far, len(planned)) for gpu, run in largest.items()}

    def quote_of(run: Settings, beside: Quote | None = None) -> Quote:
        supply = supplies[_gpu(run)]
        taken = {machine.id for machine in beside.all_machines} if beside else set()
        needed = machines_for(run)
        held = [machine for machine in supply.held if machine.id not in taken][:needed]
        waited = [machine for machine in supply.waiting if machine.id not in taken][: needed - len(held)]
        offers = [offer for offer in supply.offers if offer.id not in taken]
        model = job_needs.known_model(job, run)
        return best_of(offers, run, held=held, so_far=so_far, waiting=waited, model=model)

    one_of_each = {_shape(run): run for run in planned}
    hourly = {shape: quote_of(run).hourly for shape, run in one_of_each.items()}
    dearest, *others = sorted(planned, key=lambda run: -hourly[_shape(run)])[: runs[0].concurrency]
    quote = quote_of(dearest)
    for run in others:
        more = quote_of(run, beside=quote)
        quote = replace(
            quote,
            chosen=quote.chosen + more.chosen,
            held=[*quote.held, *more.held],
            waiting=[*quote.waiting, *more.waiting],
        )
    traffic = Traffic(dearest, quote.model)
    on_offer = [offer for supply in supplies.values() for offer in traffic.ranked(supply.offers)]
    return list({offer.id: offer for offer in quote.chosen + on_offer}.values()), quote


def _gpu(run: Settings) -> object:
    """A sweep may ask for several kinds."""
    return run.gpu_type, run.gpu_memory, run.precision


def _shape(run: Settings) -> object:
    return _gpu(run), machines_for(run)


def _supply(
    largest: Settings,
    job: Job | None,
    rentals: list[Rental],
    kept: Sequence[Rental],
    so_far: Spending,
    run_count: int,
) -> Supply:
    """The provider is not asked if the held and the waiting machines are enough."""
    torch = torch_needs(job.outline if job else None, largest)
    held = [_as_offer(rental) for rental in rentals if suits(get_provider(), rental, largest, torch)]
    held.sort(key=lambda machine: -machine.hourly)
    waited = _would_take(kept, largest, torch, so_far)
    at_hand = len(held) + len(waited)
    if at_hand >= machines_for(largest) * min(largest.concurrency, run_count):
        return Supply(held, waited, [])
    missing = max(0, machines_for(largest) - at_hand)
    return Supply(held, waited, find_offers(largest, at_least=missing, torch=torch))


def _would_take(kept: Sequence[Rental], wanted: Settings, torch: TorchNeeds, so_far: Spending) -> list[Offer]:
    left = (wanted.budget or math.inf) - so_far.spent - so_far.reserved
    taken = []
    for rental in kept:
        needed = least_to_take(rental, wanted)
        if needed <= left and not waiting.misfits(get_provider(), rental, wanted, torch):
            left -= needed
            taken.append(_as_offer(rental))
    return taken


def _as_offer(rental: Rental) -> Offer:
    """At what its host charges now."""
    offer = offer_of(rental) or Offer.unknown(-rental.pk, rental.description)
    return replace(offer, hourly=rental.hourly, all_in=offer.all_in - offer.hourly + rental.hourly)
