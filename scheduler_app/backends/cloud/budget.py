"""Money, in USD: what renting would cost, what it has cost, and how much of a budget is left.

A budget must hold even if the coordinator vanishes. So it holds back what every open machine would bill
until its watchdog destroys it. Whatever is not known, such as when an instance stopped between two listings,
is counted against us.

A run that merges on a node has its last checkpoint there when the money runs out. So the time and the traffic
of that *homecoming* are held back too, for each machine, since any of them may be the one that merges.
"""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from django.db.models import Sum

from scheduler_app.backends.cloud.job_needs import known_model
from scheduler_app.backends.cloud.provider import IMAGE_GB, Instance, Offer
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.cloud.traffic import (
    ASSUMED_MODEL,
    ASSUMPTION,
    GB,
    SLOW_HOME_SPEED,
    Model,
    Traffic,
)
from scheduler_app.errors import BadInput, RunFailed
from scheduler_app.models import LIVE, Experiment, JobRun, Reason, Rental
from scheduler_app.models.rentals import Phase
from scheduler_app.spec.settings import Settings
from scheduler_app.units import counted

TEARDOWN_SECONDS = 120.0
USEFUL_SECONDS = 300.0  # A machine is rented only if the budget runs it for so long.
SILENT_SECONDS = 25.0  # By then two listings have been missed.
STOPPED_DISK = 2.0  # A stopped instance's disk usually costs more, by a factor that hosts do not publish.
PRICE_MARGIN = 1.2  # Offers come and go, and a replacement is the next dearer one.
PRICE_TOLERANCE = 0.001  # The provider rounds its hourly prices.
STAY_ON = (
    "The coordinator must stay on: without it, running machines destroy themselves after "
    "orphan-timeout, but one that is stopped, outbid or never boots bills for its disk until it is back."
)


# Before renting.


@dataclass(frozen=True)
class Spending:
    """How much of an experiment's budget is taken already."""

    spent: float = 0.0
    reserved: float = 0.0  # what its open machines may yet bill


NOTHING_SPENT = Spending()


@dataclass(frozen=True)
class Quote:
    wanted: Settings
    chosen: list[Offer]  # to be rented
    held: Sequence[Offer] = ()  # rented already, and kept
    so_far: Spending = NOTHING_SPENT
    waiting: Sequence[Offer] = ()  # to be taken over from the user's other experiments
    model: Model = ASSUMED_MODEL

    @property
    def traffic(self) -> Traffic:
        return Traffic(self.wanted, self.model)

    @property
    def all_machines(self) -> list[Offer]:
        return [*self.held, *self.waiting, *self.chosen]

    @property
    def hourly(self) -> float:
        return sum(machine.hourly for machine in self.all_machines)

    @property
    def all_in(self) -> float:
        """Each run of a set merges by itself."""
        machines, count = self.all_machines, machines_for(self.wanted)
        return sum(self.traffic.all_in(machines[at : at + count]) for at in range(0, len(machines), count))

    @property
    def held_back(self) -> float:
        return _held_back(self.wanted, self.hourly) + _homecoming(self.traffic, self.all_machines)

    @property
    def least_budget(self) -> float:
        """As a total for the whole experiment."""
        new = [*self.waiting, *self.chosen]
        hourly = sum(offer.hourly for offer in new)
        images = sum(offer.image_cost for offer in self.chosen)
        needed = _least_budget(self.wanted, hourly, images) + _homecoming(self.traffic, new)
        return self.so_far.spent + self.so_far.reserved + needed

    @property
    def machines(self) -> str:
        rented = described(self.chosen) if self.chosen else "no more machines"
        beside = f", beside the {described(self.held)} that it has" if self.held else ""
        beside += f", beside the {described(self.waiting)} that you kept" if self.waiting else ""
        text = f"{rented}{beside}: ${self.hourly:.2f} an hour in all, about ${self.all_in:.2f} with traffic."
        is_assumed = self.traffic.is_between_nodes and not self.model.is_known
        return f"{text} {ASSUMPTION}" if is_assumed else text

    def __str__(self) -> str:
        text, spent = self.machines, self.so_far.spent
        if (budget := self.wanted.budget) is None:
            return text
        has_spent = spent >= 0.005
        held_back = "held back for teardown and orphan-timeout"
        if budget < self.least_budget:
            used = f"${spent:.2f} is spent and " * has_spent
            return (
                f"{text} That needs a budget of at least {dollars(self.least_budget)}, "
                f"as {used}${self.held_back:.2f} is {held_back}."
            )
        hours = max(0.0, budget - spent - self.held_back) / self.all_in
        lasts = f"{hours:.1f} hours" if hours >= 1 else f"{math.ceil(hours * 60)} min"
        money = f"The ${budget - spent:.2f} left of ${budget:.2f}" if has_spent else f"${budget:.2f}"
        text = f"{text} {money} lasts about {lasts}, with ${self.held_back:.2f} {held_back}."
        if minutes := self.wanted.keep_machines:
            cost = dollars(self.hourly * minutes / 60)
            text += f" Waiting {minutes:g} min afterwards takes up to ${cost} of it."
        return text


def described(machines: Sequence[Offer]) -> str:
    models = " and ".join(dict.fromkeys(machine.gpus for machine in machines))
    return f"{counted(len(machines), 'machine')} with {models}"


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


def homecoming_seconds(traffic: Traffic) -> float:
    return get_provider().clock.real(traffic.last_checkpoint_bytes / SLOW_HOME_SPEED)


def _homecoming(traffic: Traffic, machines: Sequence[Offer | Rental]) -> float:
    hours, gigabytes = homecoming_seconds(traffic) / 3600, traffic.last_checkpoint_bytes / GB
    return sum(machine.hourly * hours + machine.up_price * gigabytes for machine in machines)


def traffic_of(run: JobRun) -> Traffic:
    wanted = run.spec
    return Traffic(wanted, (wanted.may_merge_on_node and Model.of(run)) or ASSUMED_MODEL)


def _homecomings(rentals: list[Rental]) -> float:
    """Of the runs that are using any of them."""
    in_use = [rental for rental in rentals if rental.position is not None]
    runs = JobRun.objects.filter(pk__in={rental.run_id for rental in in_use}, state__in=LIVE)
    return sum(
        _homecoming(traffic_of(run), [rental for rental in in_use if rental.run_id == run.pk]) for run in runs
    )


def _least_budget(wanted: Settings, hourly: float, images: float) -> float:
    return _held_back(wanted, hourly) + images + hourly * get_provider().clock.real(USEFUL_SECONDS) / 3600


def least_to_take(waiting: Rental, wanted: Settings) -> float:
    """A run that takes a waiting machine answers for the rest of the wait, until its first check-in."""
    longer = max(0.0, (waiting.deadline or 0) - time.time() - waiting.orphan_timeout)
    return _least_budget(wanted, waiting.hourly, 0.0) + waiting.hourly * longer / 3600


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
    latest = listed or before
    listed_disk = (latest and latest.disk_hourly) or 0.0
    is_loading = listed and listed.loading
    idle_hourly = max(listed_disk, rental.disk_hourly * (1 if is_loading else STOPPED_DISK))
    rental.charge((running * rental.hourly + (stored - running) * idle_hourly) / 3600 + image)
    rental.metered_at = now


def meter_traffic(rental: Rental, down: int, up: int, now: float) -> None:
    """Charges by the instance's own counters, which see the job's downloads too and restart at a reboot."""
    rebooted = down < rental.bytes_down or up < rental.bytes_up
    new_down = down if rebooted else down - rental.bytes_down
    new_up = up if rebooted else up - rental.bytes_up
    usd = (new_down * rental.down_price + new_up * rental.up_price) / 1e9
    rental.charge(usd)
    rental.traffic_hourly = usd * 3600 / max(1.0, now - (rental.checked_in_at or rental.asked_at))
    rental.bytes_down = down
    rental.bytes_up = up


def silent_seconds(rental: Rental) -> float:
    """For how long the provider has said nothing of a rental, or 0 while listings come as they should."""
    seconds = time.time() - rental.metered_at
    is_overdue = rental.phase != Phase.GONE and seconds > get_provider().clock.real(SILENT_SECONDS)
    return seconds if is_overdue else 0.0


def unconfirmed_usd(rental: Rental) -> float:
    """Its cost during that silence, at its full price. Only a listing adds to `cost_usd`."""
    ended = min(rental.destroyed_at or math.inf, rental.deadline or math.inf)
    billed = min(silent_seconds(rental), ended - rental.metered_at)
    return rental.hourly * max(0.0, billed) / 3600


def _seconds_until_watchdog(rental: Rental) -> float:
    """From the last listing."""
    if not rental.deadline:
        return _seconds_until_orphaned(rental)
    lateness = get_provider().watchdog_delay(rental.orphan_timeout) - rental.orphan_timeout
    return max(0.0, rental.deadline + lateness - rental.metered_at)


def _seconds_until_orphaned(rental: Rental) -> float:
    delay = get_provider().watchdog_delay(rental.orphan_timeout)
    return max(0.0, (rental.checked_in_at or 0) - rental.metered_at) + delay


# What is left, and what it takes to go on.


def total(experiment_id: int) -> float:
    """The budget is read afresh, because resuming one run of a set may raise it for all."""
    return float(Experiment.objects.get(pk=experiment_id).settings["budget"])


def spent(experiment_id: int) -> float:
    return Rental.objects.filter(experiment_id=experiment_id).aggregate(usd=Sum("cost_usd"))["usd"] or 0.0


def spending(experiment_id: int) -> Spending:
    """Machines that are being destroyed count only until then. A rental that needs their room waits.

    A waiting machine counts as one in use, since the experiment's next run ends its wait.
    """
    rentals = list(Rental.objects.open().filter(experiment_id=experiment_id))
    teardown = _teardown_seconds(len(rentals))
    reserved = sum(
        rental.hourly * teardown / 3600
        if rental.phase == Phase.RELEASING
        else _to_come(rental, _seconds_until_orphaned(rental), teardown)
        for rental in rentals
    )
    return Spending(spent(experiment_id), reserved + _homecomings(rentals))


def headroom(experiment_id: int) -> float:
    """What would be left of the budget if this coordinator vanished now."""
    rentals = list(Rental.objects.open().filter(experiment_id=experiment_id))
    teardown = _teardown_seconds(len(rentals))
    to_come = sum(_to_come(rental, _seconds_held_back(rental), teardown) for rental in rentals)
    return total(experiment_id) - spent(experiment_id) - to_come - _homecomings(rentals)


def _seconds_held_back(rental: Rental) -> float:
    """A wait that is called off frees its money at once, so that it never ends a run of its set."""
    is_called_off = rental.deadline and rental.phase == Phase.RELEASING
    return 0.0 if is_called_off else _seconds_until_watchdog(rental)


def _to_come(rental: Rental, running_seconds: float, teardown_seconds: float) -> float:
    running = rental.hourly * (running_seconds + teardown_seconds) / 3600
    traffic = rental.traffic_hourly * teardown_seconds / 3600
    return running + traffic + (0.0 if rental.listed else IMAGE_GB * rental.down_price)


def total_to_go_on(experiment_id: int, wanted: Settings) -> float:
    """Pays for the past, for destroying the open machines, and for new ones as dear as the latest."""
    rentals = Rental.objects.filter(experiment_id=experiment_id)
    still_hourly = [rental.hourly for rental in rentals.open()]
    teardown = sum(still_hourly) * _teardown_seconds(len(still_hourly)) / 3600
    count = machines_for(wanted)
    latest = rentals.exclude(instance_id=None).reverse()[:count]
    hourly = max((rental.hourly for rental in latest), default=0.0)
    image = max((IMAGE_GB * rental.down_price for rental in latest), default=0.0)
    needed = _least_budget(wanted, count * hourly, count * image)
    traffic = Traffic(wanted, known_model(Experiment.objects.get(pk=experiment_id).job, wanted))
    machines = [Offer(**rental.offer) for rental in latest if rental.offer]
    return spent(experiment_id) + teardown + needed + _least_for_traffic(traffic, machines)


def _least_for_traffic(traffic: Traffic, machines: list[Offer]) -> float:
    """Or a run whose traffic is dear would be out of budget again at its first reading."""
    if not traffic.model.is_known:
        return 0.0
    hourly = traffic.all_in(machines) - sum(machine.hourly for machine in machines)
    seconds = get_provider().clock.real(USEFUL_SECONDS) + _teardown_seconds(len(machines))
    return hourly * seconds / 3600 + _homecoming(traffic, machines)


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
    totals = [run.advised_budget for run in runs if run.reason == Reason.BUDGET and run.advised_budget]
    return f"{max(totals):.2f}" if totals else None


def check_not_spent(experiment: Experiment, wanted: Settings) -> None:
    """Needs no offers. Whether what is left pays for more machines is for a Quote to say."""
    if wanted.budget is None:
        return
    so_far = spending(experiment.pk)
    if wanted.budget > so_far.spent + so_far.reserved:
        return
    reserved = f", and ${so_far.reserved:.2f} is held back for its machines" if so_far.reserved else ""
    raise BadInput(
        f"Experiment {experiment} has spent ${so_far.spent:.2f}{reserved}, so a budget of "
        f"${wanted.budget:.2f} leaves nothing. {advice(total_to_go_on(experiment.pk, wanted))}",
        "budget",
    )
