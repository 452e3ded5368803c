"""What renting would cost, and whether it can begin.

A page sends back the hourly price that its button showed. If today's quote is clearly above that, nothing
starts and the page asks again. Otherwise the experiment keeps the shown price, and the runner holds all of
its machines together to it, however much later they are rented.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from django.conf import settings as django_settings

from scheduler_app.backends.cloud.vast.aboard import watchdog_delay
from scheduler_app.backends.cloud.vast.errors import NoCredit, NoOffers, VastError
from scheduler_app.backends.cloud.vast.offers import Priced, find_offers
from scheduler_app.errors import BadInput
from scheduler_app.models import ENDED, Experiment, Node, Rental
from scheduler_app.models.rentals import Phase
from scheduler_app.spec.settings import Settings
from scheduler_app.units import counted

if TYPE_CHECKING:
    from scheduler_app.backends.cloud.vast.client import Client

TEARDOWN_SECONDS = 120.0
DESTROY_SECONDS = 3.1  # for each machine, by the service's rate limit
USEFUL_SECONDS = 300.0  # a machine is rented only if the budget runs it so long
AVOID_SECONDS = 3 * 86400
PRICE_MARGIN = 1.2  # offers come and go, and a replacement is the next dearer one
# The settings that a search and its quote depend on.
FILTERS = ["nodes", "cpus", "mem", "gpus", "concurrency"]
FILTERS += [
    name for name in Settings.model_fields if Settings.group_of(name) == "Renting" and name != "image"
]
STAY_ON = (
    "The coordinator must stay on: without it, running machines destroy themselves after "
    "orphan-timeout, but one that is stopped, outbid or never boots bills for its disk until it is back."
)


def vast_client() -> "Client":
    from scheduler_app.backends.cloud.vast.client import Client  # httpx is slow to import

    return Client(django_settings.VAST_URL, django_settings.ROUNDHOUSE_VAST_PACE)


def paced(seconds: float) -> float:
    return seconds * django_settings.ROUNDHOUSE_VAST_PACE


def machines_for(wanted: Settings) -> int:
    return math.ceil(wanted.nodes / wanted.workers_per_machine)


def machines_at_once(runs: Sequence[Settings]) -> int:
    """The most that a set's runs can hold together."""
    return sum(sorted(map(machines_for, runs), reverse=True)[: runs[0].concurrency])


def clearly_above(hourly: float, shown: float) -> bool:
    return hourly > shown * PRICE_MARGIN + 0.005  # a price is shown in whole cents


def teardown_seconds(machines: int) -> float:
    return paced(TEARDOWN_SECONDS + DESTROY_SECONDS * machines)


def held_back(wanted: Settings, hourly: float) -> float:
    """What machines that cost `hourly` in all would still bill if their coordinator vanished."""
    return hourly * (watchdog_delay(wanted.orphan_timeout) + teardown_seconds(machines_for(wanted))) / 3600


def least_budget(wanted: Settings, hourly: float, images: float) -> float:
    return held_back(wanted, hourly) + images + hourly * paced(USEFUL_SECONDS) / 3600


def dollars(amount: float) -> str:
    """Rounded up, as advice."""
    return f"{math.ceil(amount * 100) / 100:.2f}"


@dataclass(frozen=True)
class Quote:
    """For renting `chosen`, in USD."""

    wanted: Settings
    chosen: list[Priced]

    @property
    def hourly(self) -> float:
        return sum(each.hourly for each in self.chosen)

    @property
    def all_in(self) -> float:
        return sum(each.all_in for each in self.chosen)

    @property
    def held_back(self) -> float:
        return held_back(self.wanted, self.hourly)

    @property
    def least_budget(self) -> float:
        return least_budget(self.wanted, self.hourly, sum(each.image_cost for each in self.chosen))

    @property
    def machines(self) -> str:
        count, models = len(self.chosen), " and ".join(dict.fromkeys(each.offer.gpus for each in self.chosen))
        return (
            f"{counted(count, 'machine')} with {models}: ${self.hourly:.2f} an hour in all, "
            f"about ${self.all_in:.2f} with traffic."
        )

    def __str__(self) -> str:
        text = self.machines
        if (budget := self.wanted.budget) is None:
            return text
        if budget < self.least_budget:
            return (
                f"{text} That needs a budget of at least {dollars(self.least_budget)}, "
                f"as ${self.held_back:.2f} is held back for teardown and orphan-timeout."
            )
        hours = (budget - self.held_back) / self.all_in
        lasts = f"{hours:.1f} hours" if hours >= 1 else f"{math.ceil(hours * 60)} min"
        return (
            f"{text} ${budget:.2f} lasts about {lasts}, "
            f"with ${self.held_back:.2f} held back for teardown and orphan-timeout."
        )


class PriceNotShown(BadInput):
    """Renting would cost clearly more than the user saw, so they have to be asked again."""

    def __init__(self, quote: Quote, shown: float) -> None:
        seen = f"not the ${shown:.2f} that was shown" if shown else "and no price had been shown"
        super().__init__(f"Renting costs ${quote.hourly:.2f} an hour, {seen}.", "shown_hourly")
        self.quote = quote


def search(*runs: Settings) -> tuple[list[Priced], Quote]:
    """The offers, best first, and the quote for the most that `runs` rent at once. Raises BadInput."""
    wanted = max(runs, key=machines_for)
    least, count = machines_for(wanted), machines_at_once(runs)
    try:
        offers = asyncio.run(find_offers(vast_client(), wanted, at_least=least, avoid=avoided_machines()))
    except VastError as error:
        raise BadInput(str(error), error.setting if isinstance(error, NoOffers) else "backend") from None
    return offers, Quote(wanted, offers[:count])


def avoided_machines() -> set[int | None]:
    """Those that lately let a run down."""
    lately = Rental.objects.filter(
        service=django_settings.VAST_URL, metered_at__gt=time.time() - AVOID_SECONDS
    )
    return set(lately.filter(blamed=True).values_list("machine_id", flat=True))


def check_possible(runs: Sequence[Settings], shown_hourly: float | None) -> None:
    """Refuses a new experiment that could not rent its machines, or not at the price that was shown."""
    wanted = runs[0]
    if wanted.backend != "vast":
        return
    try:
        credit = asyncio.run(vast_client().account()).credit
    except VastError as error:
        raise BadInput(str(error), "backend") from None
    if credit is not None and credit <= 0:
        raise BadInput(str(NoCredit()), "backend")
    _, quote = search(*runs)
    if (wanted.budget or 0) < quote.least_budget:
        raise BadInput(f"budget is too low for {quote}", "budget")
    check_price(runs, shown_hourly)


def check_price(runs: Sequence[Settings], shown_hourly: float | None) -> None:
    if shown_hourly is not None and runs and runs[0].backend == "vast":
        _, quote = search(*runs)
        if clearly_above(quote.hourly, shown_hourly):
            raise PriceNotShown(quote, shown_hourly)


def shown_after_resume(experiment: Experiment, resumed: int, shown_hourly: float | None) -> float | None:
    """A resume's price is for the `resumed` runs, so it adds to what the experiment is renting anyway."""
    if shown_hourly is None or experiment.settings["backend"] != "vast":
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
    Node.objects.filter(rental__in=rentals).delete()
    chosen = Rental.objects.filter(pk__in=[rental.pk for rental in rentals])
    chosen.update(phase=Phase.GONE, reason="it was forgotten by hand", problem="", berth=None)
