"""The one quote: what an experiment would rent, given the machines that it holds and the money that it spent.

Submitting, changing, resuming and a dry run all ask `search`. It chooses as the renter will (choice.py), so
what is shown is what is rented. A quote is for the most that the experiment has at once: its dearest runs, as
many as run side by side. Each keeps the held machines that suit it, and takes the best offers for the rest.
"""

from dataclasses import dataclass, replace

from scheduler_app.backends.cloud import job_needs
from scheduler_app.backends.cloud.budget import NOTHING_SPENT, Quote, machines_for, spending
from scheduler_app.backends.cloud.choice import best_of, find_offers
from scheduler_app.backends.cloud.provider import Offer
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.cloud.rentals import offer_of, suits
from scheduler_app.backends.cloud.torch_builds import torch_needs
from scheduler_app.models import Experiment, Job, Rental
from scheduler_app.spec.settings import Settings


@dataclass(frozen=True)
class Supply:
    """The machines that runs which ask for the same GPU can have."""

    held: list[Offer]
    offers: list[Offer]


def search(
    *runs: Settings, job: Job | None = None, experiment: Experiment | None = None
) -> tuple[list[Offer], Quote]:
    """The offers, with those that would be rented first, and the quote. Raises BadInput.

    For an `experiment` that exists, `runs` are all that it has still to train, as they are to be.
    """
    planned = job_needs.with_known_memory(job, runs) if job else runs
    rentals = list(Rental.objects.wanted().filter(experiment=experiment)) if experiment else []
    so_far = spending(experiment.pk) if experiment else NOTHING_SPENT
    largest = {_gpu(run): run for run in sorted(planned, key=machines_for)}
    supplies = {gpu: _supply(run, job, rentals, len(planned)) for gpu, run in largest.items()}

    def quote_of(run: Settings, beside: Quote | None = None) -> Quote:
        supply = supplies[_gpu(run)]
        taken = {machine.id for machine in beside.all_machines} if beside else set()
        held = [machine for machine in supply.held if machine.id not in taken]
        offers = [offer for offer in supply.offers if offer.id not in taken]
        return best_of(offers, run, held=held[: machines_for(run)], so_far=so_far)

    one_of_each = {_shape(run): run for run in planned}
    hourly = {shape: quote_of(run).hourly for shape, run in one_of_each.items()}
    dearest, *others = sorted(planned, key=lambda run: -hourly[_shape(run)])[: runs[0].concurrency]
    quote = quote_of(dearest)
    for run in others:
        more = quote_of(run, beside=quote)
        quote = replace(quote, chosen=quote.chosen + more.chosen, held=[*quote.held, *more.held])
    on_offer = [offer for supply in supplies.values() for offer in supply.offers]
    return list({offer.id: offer for offer in quote.chosen + on_offer}.values()), quote


def _gpu(run: Settings) -> object:
    """A sweep may ask for several kinds."""
    return run.gpu_type, run.gpu_memory, run.precision


def _shape(run: Settings) -> object:
    return _gpu(run), machines_for(run)


def _supply(largest: Settings, job: Job | None, rentals: list[Rental], run_count: int) -> Supply:
    """The provider is not asked if the held machines are enough."""
    torch = torch_needs(job.outline.dependencies if job else [], largest)
    held = [_as_offer(rental) for rental in rentals if suits(get_provider(), rental, largest, torch)]
    held.sort(key=lambda machine: -machine.hourly)
    if len(held) >= machines_for(largest) * min(largest.concurrency, run_count):
        return Supply(held, [])
    missing = max(0, machines_for(largest) - len(held))
    return Supply(held, find_offers(largest, at_least=missing, torch=torch))


def _as_offer(rental: Rental) -> Offer:
    """At what its host charges now."""
    offer = offer_of(rental) or Offer.unknown(-rental.pk, rental.description)
    return replace(offer, hourly=rental.hourly, all_in=offer.all_in - offer.hourly + rental.hourly)
