"""Which of the offers to rent together.

A blocking round waits for its slowest worker, and an overlapped one gets few samples from it. So machines
count as the speed of their slowest, for the price of them all. For each speed there is, the cheapest offers
that reach it are one candidate, and the best candidate wins. That makes them of like speed, without ever
refusing a faster machine that costs less.

Where one of them merges, it pays for the others' traffic, and nearness to it makes rounds short. So there
are also candidates around each of the best buys, or around the first machine that is held: the cheapest
within each distance. The centre comes first, as worker 0's machine is the first choice for merging.
"""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product

from scheduler_app.backends.cloud.budget import NOTHING_SPENT, Quote, Spending, machines_for
from scheduler_app.backends.cloud.links import Distance, distance
from scheduler_app.backends.cloud.provider import NoOffers, Offer, ProviderError, Unavailable
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.cloud.rentals import avoided_machines, taken_offers
from scheduler_app.backends.cloud.torch_builds import ANY_TORCH, TorchNeeds
from scheduler_app.backends.cloud.traffic import ASSUMED_MODEL, Model, Traffic
from scheduler_app.errors import BadInput
from scheduler_app.spec.settings import Settings

LIKE_SPEEDS = (0.95, 0.7)  # shares of the merging machine's
MOST_CENTRES = 64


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
    model: Model = ASSUMED_MODEL,
) -> Quote:
    """What one run would add to the machines `held`, and to those `waiting` that it takes."""
    beside = [*held, *waiting]

    def quote(chosen: list[Offer]) -> Quote:
        return Quote(wanted, chosen, held, so_far, waiting, model)

    def can_pay(chosen: list[Offer]) -> bool:
        return quote(chosen).least_budget <= (wanted.budget or math.inf)

    count = machines_for(wanted) - len(beside)
    return quote(choose(offers, wanted, count, beside=beside, can_pay=can_pay, model=model))


def choose(
    offers: Sequence[Offer],
    wanted: Settings,
    count: int,
    *,
    beside: Sequence[Offer] = (),
    can_pay: Callable[[list[Offer]], bool] = lambda chosen: True,
    model: Model = ASSUMED_MODEL,
) -> list[Offer]:
    """Up to `count` offers, to train `beside` those already rented. The cheapest, if none can be paid for."""
    traffic = Traffic(wanted, model)
    ranked = traffic.ranked(list(offers))
    by_price = sorted(ranked, key=lambda offer: (offer.all_in, -offer.reliability))
    cheapest = by_price[:count]
    if wanted.gpus == 0 or not cheapest:
        return cheapest

    speeds = sorted({offer.speed for offer in offers})
    candidates = [[offer for offer in by_price if offer.speed >= speed][:count] for speed in speeds]
    if traffic.is_between_nodes and beside:
        candidates += _around(beside[0], by_price, count, wanted)
    elif traffic.is_between_nodes:
        for centre in ranked[:MOST_CENTRES]:
            candidates += [[centre, *others] for others in _around(centre, by_price, count - 1, wanted)]
    complete = {tuple(map(id, chosen)): chosen for chosen in candidates if len(chosen) == len(cheapest)}
    best_first = sorted(complete.values(), key=lambda chosen: -traffic.worth([*beside, *chosen]))
    return next(filter(can_pay, best_first), cheapest)


def _around(centre: Offer, by_price: list[Offer], count: int, wanted: Settings) -> Iterator[list[Offer]]:
    """The cheapest of like speed within each distance, with and without those that have a narrow link."""
    round_trips = [(offer, distance(centre, offer).round_trip) for offer in by_price if offer is not centre]
    share_of_link = _link(centre) / max(1, machines_for(wanted) - 1)
    for farthest, likeness, least_link in product(Distance, LIKE_SPEEDS, (0, share_of_link)):
        near = (offer for offer, round_trip in round_trips if round_trip <= farthest.round_trip)
        fit = (
            offer for offer in near if offer.speed >= likeness * centre.speed and _link(offer) >= least_link
        )
        yield list(islice(fit, count))


def _link(offer: Offer) -> float:
    return min(offer.up_speed, offer.down_speed)
