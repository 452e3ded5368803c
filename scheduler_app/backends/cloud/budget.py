"""Money, in USD: what renting would cost, what it has cost, and how much of a budget is left.

A budget must hold even if the coordinator vanishes. So it holds back what every open machine would bill
until its watchdog destroys it. Whatever is not known, such as when an instance stopped between two listings,
is counted against us.
"""

import math
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass

from django.db.models import Sum

from scheduler_app.backends.cloud.provider import IMAGE_GB, Instance, Offer, get_provider
from scheduler_app.errors import BadInput, RunFailed
from scheduler_app.models import Experiment, JobRun, Reason, Rental
from scheduler_app.models.rentals import Phase
from scheduler_app.spec.settings import Settings
from scheduler_app.units import counted

TEARDOWN_SECONDS = 120.0
USEFUL_SECONDS = 300.0  # A machine is rented only if the budget runs it for so long.
SILENT_SECONDS = 25.0  # By then two listings have been missed.
PRICE_MARGIN = 1.2  # Offers come and go, and a replacement is the next dearer one.
PRICE_TOLERANCE = 0.001  # The provider rounds its hourly prices.
ADVISED = re.compile(r"a total budget of \$(\d+\.\d\d) or more")
STAY_ON = (
    "The coordinator must stay on: without it, running machines destroy themselves after "
    "orphan-timeout, but one that is stopped, outbid or never boots bills for its disk until it is back."
)


# Before renting.


@dataclass(frozen=True)
class Quote:
    wanted: Settings
    chosen: list[Offer]

    @property
    def hourly(self) -> float:
        return sum(each.hourly for each in self.chosen)

    @property
    def all_in(self) -> float:
        return sum(each.all_in for each in self.chosen)

    @property
    def held_back(self) -> float:
        return _held_back(self.wanted, self.hourly)

    @property
    def least_budget(self) -> float:
        return _least_budget(self.wanted, self.hourly, sum(each.image_cost for each in self.chosen))

    @property
    def machines(self) -> str:
        count, models = len(self.chosen), " and ".join(dict.fromkeys(each.gpus for each in self.chosen))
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


def machines_for(wanted: Settings) -> int:
    return math.ceil(wanted.nodes / wanted.workers_per_machine)


def clearly_above(hourly: float, shown: float) -> bool:
    return hourly > shown * PRICE_MARGIN + 0.005  # A price is shown in whole cents.


def dollars(amount: float) -> str:
    """Rounds up, so that following the advice is enough."""
    return f"{math.ceil(amount * 100) / 100:.2f}"


def _teardown_seconds(machines: int) -> float:
    provider = get_provider()
    return provider.clock.real(TEARDOWN_SECONDS + provider.destroy_seconds * machines)


def _held_back(wanted: Settings, hourly: float) -> float:
    """What machines that cost `hourly` in all would still bill if their coordinator vanished."""
    seconds = get_provider().watchdog_delay(wanted.orphan_timeout) + _teardown_seconds(machines_for(wanted))
    return hourly * seconds / 3600


def _least_budget(wanted: Settings, hourly: float, images: float) -> float:
    return _held_back(wanted, hourly) + images + hourly * get_provider().clock.real(USEFUL_SECONDS) / 3600


# The meter. The caller of `meter` and `meter_traffic` holds the locks of `lock_with_runs`.


def meter(rental: Rental, listed: Instance | None, now: float) -> None:
    """Charges for the time since the last listing. `listed` is None if the instance is gone."""
    before = get_provider().read_instance(rental.listed)
    end = now if listed else rental.destroyed_at or now
    elapsed = max(0.0, end - rental.metered_at)
    # An instance that no longer runs has run until its watchdog fired at the latest.
    bounded = min(elapsed, _seconds_until_watchdog(rental))
    was_halted = before and not before.bills_gpu and not before.loading
    if listed and listed.bills_gpu:
        running = elapsed
    else:
        running = 0.0 if was_halted or (listed and listed.loading) else bounded
    stored = elapsed if listed or was_halted else bounded
    pulls_image = listed and not before and not listed.hopeless
    image = IMAGE_GB * rental.down_price if pulls_image else 0.0
    rental.charge(
        (running * (rental.hourly - rental.disk_hourly) + stored * rental.disk_hourly) / 3600 + image
    )
    rental.metered_at = now


def meter_traffic(rental: Rental, down: int, up: int, now: float) -> None:
    """Charges by the instance's own counters, which see the job's downloads too and restart at a reboot."""
    rebooted = down < rental.bytes_down or up < rental.bytes_up
    since = (0, 0) if rebooted else (rental.bytes_down, rental.bytes_up)
    usd = ((down - since[0]) * rental.down_price + (up - since[1]) * rental.up_price) / 1e9
    rental.charge(usd)
    rental.traffic_hourly = usd * 3600 / max(1.0, now - (rental.checked_in_at or rental.asked_at))
    rental.bytes_down, rental.bytes_up = down, up


def silent_seconds(rental: Rental) -> float:
    """For how long the provider has said nothing of a rental, or 0 while listings come as they should."""
    seconds = time.time() - rental.metered_at
    is_overdue = rental.phase != Phase.GONE and seconds > get_provider().clock.real(SILENT_SECONDS)
    return seconds if is_overdue else 0.0


def unconfirmed_usd(rental: Rental) -> float:
    """Its cost during that silence, at its full price. Only a listing adds to `cost_usd`."""
    billed = min(silent_seconds(rental), (rental.destroyed_at or math.inf) - rental.metered_at)
    return rental.hourly * max(0.0, billed) / 3600


def _seconds_until_watchdog(rental: Rental) -> float:
    delay = get_provider().watchdog_delay(rental.orphan_timeout)
    return max(0.0, (rental.checked_in_at or 0) - rental.metered_at) + delay


# What is left, and what it takes to go on.


def total(experiment_id: int) -> float:
    """The budget is read afresh, because resuming one run of a set may raise it for all."""
    return float(Experiment.objects.get(pk=experiment_id).settings["budget"])


def spent(experiment_id: int) -> float:
    return Rental.objects.filter(experiment_id=experiment_id).aggregate(usd=Sum("cost_usd"))["usd"] or 0.0


def headroom(experiment_id: int) -> float:
    """What would be left of the budget if this coordinator vanished now."""
    rentals = list(Rental.objects.open().filter(experiment_id=experiment_id))
    teardown = _teardown_seconds(len(rentals))
    to_come = sum(
        each.hourly * (_seconds_until_watchdog(each) + teardown) / 3600
        + each.traffic_hourly * teardown / 3600
        + (0.0 if each.listed else IMAGE_GB * each.down_price)
        for each in rentals
    )
    return total(experiment_id) - spent(experiment_id) - to_come


def total_to_go_on(experiment_id: int, wanted: Settings) -> float:
    """Pays for the past, for destroying the open machines, and for new ones as dear as the latest."""
    rentals = Rental.objects.filter(experiment_id=experiment_id)
    still_hourly = [each.hourly for each in rentals.open()]
    teardown = sum(still_hourly) * _teardown_seconds(len(still_hourly)) / 3600
    count = machines_for(wanted)
    latest = rentals.exclude(instance_id=None).reverse()[:count]
    hourly = max((each.hourly for each in latest), default=0.0)
    image = max((IMAGE_GB * each.down_price for each in latest), default=0.0)
    return spent(experiment_id) + teardown + _least_budget(wanted, count * hourly, count * image)


def used_up(experiment_id: int, enough: float) -> RunFailed:
    return RunFailed(
        Reason.BUDGET,
        f"${spent(experiment_id):.2f} of the ${total(experiment_id):.2f} budget is spent, and the rest is "
        "too little to go on with, given what is held back for teardown and orphan-timeout. "
        + advice(enough),
    )


def advice(enough: float) -> str:
    return f"Resume it with a total budget of ${dollars(enough)} or more."


def advised_total(runs: Iterable[JobRun]) -> str | None:
    """The highest total that the failure of any of them named."""
    messages = (run.message for run in runs if run.reason == Reason.BUDGET)
    return max(ADVISED.findall(" ".join(messages)), key=float, default=None)


def check_not_spent(experiment: Experiment, wanted: Settings) -> None:
    """Whether what is left pays for a machine depends on the offers, which the run itself looks at."""
    if wanted.budget is not None and wanted.budget <= (used := spent(experiment.pk)):
        raise BadInput(
            f"Experiment {experiment} has spent ${used:.2f}, so a budget of ${wanted.budget:.2f} leaves "
            f"nothing. {advice(total_to_go_on(experiment.pk, wanted))}",
            "budget",
        )
