"""Which of the offers to rent together.

A blocking round waits for its slowest worker, and an overlapped one gets few samples from it. So machines
count as the speed of their slowest, for the price of them all. For each speed there is, the cheapest offers
that reach it are one candidate, and the best candidate wins. That makes them of like speed, without ever
refusing a faster machine that costs less.
"""

import asyncio
import math
from collections.abc import Callable, Sequence

from scheduler_app.backends.cloud.budget import NOTHING_SPENT, Quote, Spending, machines_for
from scheduler_app.backends.cloud.provider import NoOffers, Offer, ProviderError, Unavailable
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.cloud.rentals import avoided_machines, taken_offers
from scheduler_app.backends.cloud.torch_builds import ANY_TORCH, TorchNeeds
from scheduler_app.errors import BadInput
from scheduler_app.spec.settings import Settings


class CannotAsk(BadInput):
    """The provider is out of reach for now."""


def as_refusal(error: ProviderError) -> BadInput:
    kind = CannotAsk if isinstance(error, Unavailable) else BadInput
    return kind(str(error), error.setting if isinstance(error, NoOffers) else "backend")


def find_offers(wanted: Settings, *, at_least: int, torch: TorchNeeds = ANY_TORCH) -> list[Offer]:
    """The best buy first. Raises BadInput."""
    provider = get_provider()
    avoid = avoided_machines(provider)
    taken = taken_offers(provider)
    try:
        return asyncio.run(provider.find_offers(wanted, torch, at_least=at_least, avoid=avoid, taken=taken))
    except ProviderError as error:
        raise as_refusal(error) from None


def best_of(
    offers: list[Offer],
    wanted: Settings,
    *,
    held: Sequence[Offer] = (),
    so_far: Spending = NOTHING_SPENT,
    waiting: Sequence[Offer] = (),
) -> Quote:
    """What one run would add to the machines `held`, and to those `waiting` that it takes."""
    beside = [*held, *waiting]

    def quote(chosen: list[Offer]) -> Quote:
        return Quote(wanted, chosen, held, so_far, waiting)

    def can_pay(chosen: list[Offer]) -> bool:
        return quote(chosen).least_budget <= (wanted.budget or math.inf)

    return quote(choose(offers, wanted, machines_for(wanted) - len(beside), beside=beside, can_pay=can_pay))


def choose(
    offers: Sequence[Offer],
    wanted: Settings,
    count: int,
    *,
    beside: Sequence[Offer] = (),
    can_pay: Callable[[list[Offer]], bool] = lambda chosen: True,
) -> list[Offer]:
    """Up to `count` offers, to train `beside` those already rented. The cheapest, if none can be paid for."""
    by_price = sorted(offers, key=lambda offer: (offer.all_in, -offer.reliability))
    cheapest = by_price[:count]
    if wanted.gpus == 0 or not cheapest:
        return cheapest

    def worth(chosen: list[Offer]) -> float:
        together = [*chosen, *beside]
        return min(offer.speed for offer in together) / (sum(offer.all_in for offer in together) or 1)

    speeds = sorted({offer.speed for offer in offers})
    candidates = ([offer for offer in by_price if offer.speed >= speed][:count] for speed in speeds)
    complete = [chosen for chosen in candidates if len(chosen) == len(cheapest)]
    return next(filter(can_pay, sorted(complete, key=worth, reverse=True)), cheapest)
