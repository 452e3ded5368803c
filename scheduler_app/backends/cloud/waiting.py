"""Machines that wait for their user's next run, as the setting `keep-machines` asks.

    LOADING or READY ──its watchdog has the end of the wait──▶ WAITING ──a run takes it──▶ as it was
                                                                  └──────the end comes───▶ RELEASING

A wait needs no coordinator, as the machine's watchdog ends it. Telling the watchdog and writing to the
database cannot be one transaction. So `Rental.deadline` is the latest time at which the watchdog may fire,
whichever side has heard the news, and the budget holds back what the machine bills until then:

1. `plan` stores the end of the wait. It is no later than the budget allows.
2. A login gives it to the watchdog, and only then does `begin` make the rental WAITING.
3. `take` gives the rental to a run, whose budget must cover the old deadline too.
4. That run's first check-in ends the wait on the machine, and clears `deadline`. If the watchdog was first,
   the check-in fails, and the run rents another before it has trained on this one.

An experiment pays for its machine until another takes it. The live record then moves on, and a closed copy
with the cost so far stays behind. Only experiments of one user ever share a machine, as it holds their code
and secrets. Everything here runs in the database thread.
"""

import logging
import secrets
import time
from dataclasses import replace

from django.db import transaction

from scheduler_app.backends.cloud import budget
from scheduler_app.backends.cloud.provider import Provider
from scheduler_app.backends.cloud.rentals import RunRentals, lock_with_runs, offer_of, takeable
from scheduler_app.backends.cloud.torch_builds import TorchNeeds
from scheduler_app.models import Experiment, JobRun, Rental, State
from scheduler_app.models.rentals import Phase, ReasonCode, RentalQuerySet
from scheduler_app.spec.settings import Settings

SHORTEST_SECONDS = 20.0  # A shorter wait would be over before any run could take the machine.
OVER = "its wait is over"
logger = logging.getLogger(__name__)


# The end of a run.


def plan(rentals: RunRentals) -> float | None:
    """Returns when the wait of the run's machines ends, or None if the budget leaves no time for one."""
    with rentals.writing(durable=True):
        machines = rentals.held()
        hourly = sum(rental.hourly for rental in machines)
        affordable = 3600 * budget.headroom(rentals.experiment_id) / (hourly or 1)
        if affordable < rentals.provider.clock.real(SHORTEST_SECONDS):
            return None
        now = time.time()
        ends = now + min(60 * rentals.wanted.keep_machines, affordable)
        for rental in machines:
            if (listed := rentals.provider.read_instance(rental.listed)) and listed.running:
                rental.deadline = max(ends, now + rental.orphan_timeout, rental.deadline or 0)
                rental.save(update_fields=["deadline"])
    return ends


def begin(rentals: RunRentals, rental: Rental, ends: float) -> None:
    """Call it once the watchdog has the end of the wait."""
    with rentals.writing():
        row = rentals.mine().wanted().filter(pk=rental.pk)
        row.update(phase=Phase.WAITING, deadline=ends, kept_at=ends, berth=None, traffic_hourly=0)


def why_end(provider: Provider, waiting: Rental) -> str | None:
    if waiting.experiment_id is None:
        return "its experiment was deleted"
    if time.time() >= (waiting.deadline or 0):
        return OVER
    if budget.headroom(waiting.experiment_id) <= 0:
        return "the budget is used up"
    listed = provider.read_instance(waiting.listed)
    return listed.hopeless if listed else None


# The next run.


def for_user(provider: Provider, submitter: int | None) -> RentalQuerySet:
    """What a new experiment may take. One with a run that is about to start keeps its machines for that."""
    about_to_start = JobRun.objects.filter(state__in=(State.PENDING, State.STARTING)).values("experiment")
    own = takeable(provider).filter(experiment__isnull=False, experiment__submitter=submitter)
    return own.exclude(experiment__in=about_to_start)


def for_experiment(provider: Provider, experiment: Experiment) -> RentalQuerySet:
    """A self-test takes none, as it is there to try the renting."""
    if "checks" in experiment.dry_run_of:
        return Rental.objects.none()
    others = for_user(provider, experiment.submitter).values("pk")
    own = takeable(provider).filter(experiment=experiment).values("pk")
    return Rental.objects.filter(pk__in=others) | Rental.objects.filter(pk__in=own)


def misfits(provider: Provider, waiting: Rental, wanted: Settings, torch: TorchNeeds) -> list[str]:
    """The settings of a run that the machine does not meet."""
    offer = offer_of(waiting)
    assert offer and waiting.run
    earlier = waiting.run.spec
    met = {
        "image": wanted.image == earlier.image,
        "disk": wanted.disk <= earlier.disk,
        "interruptible": wanted.interruptible == earlier.interruptible,
        "orphan_timeout": wanted.orphan_timeout == waiting.orphan_timeout,
        "gpus": (wanted.gpus == 0) == (earlier.gpus == 0),  # A machine for the CPU is chosen by price alone.
    }
    at_its_price = replace(offer, hourly=waiting.hourly - budget.PRICE_TOLERANCE)
    unmet = [name for name, holds in met.items() if not holds]
    return unmet + provider.shortfalls(at_its_price, wanted, torch)


def obstacles(rentals: RunRentals, waiting: Rental) -> list[str]:
    """What keeps a run from taking the machine, in the user's words."""
    names = misfits(rentals.provider, waiting, rentals.wanted, rentals.torch)
    is_own = waiting.experiment_id == rentals.experiment_id
    if not is_own and budget.least_to_take(waiting, rentals.wanted) > budget.headroom(rentals.experiment_id):
        names.append("budget")
    if rentals.would_pass_shown_price(waiting.hourly):
        names.append("shown price")
    return [name.replace("_", "-") for name in names]


def on_offer(rentals: RunRentals) -> RentalQuerySet:
    return for_experiment(rentals.provider, Experiment.objects.get(pk=rentals.experiment_id))


@transaction.atomic
def take(rentals: RunRentals, position: int, account: str) -> Rental | None:
    """Gives the run a waiting machine that fits. If none does, its experiment's own are released."""
    own = Rental.objects.filter(experiment_id=rentals.experiment_id)
    concerned = Rental.objects.filter(pk__in=on_offer(rentals).values("pk")) | own.open()
    locked = [rental.pk for rental in lock_with_runs(concerned, beside=rentals.lease.run_id)]
    with rentals.writing() as run:
        rentals.check_needed(run, position)
        for rental in on_offer(rentals).filter(pk__in=locked, account=account):
            if not why_end(rentals.provider, rental) and not obstacles(rentals, rental):
                _hand_over(rentals.provider, rental, run, position)
                return rentals.reload(rental)
        own.waiting().release("the next run needs another machine")
    return None


def _hand_over(provider: Provider, rental: Rental, run: JobRun, position: int) -> None:
    budget.meter(rental, provider.read_instance(rental.listed), time.time())
    if rental.experiment_id != run.experiment_id:
        _leave_copy(rental, f"it passed to run {run}")
        rental.experiment_id = run.experiment_id
        rental.cost_usd = 0.0
    rental.give_to(run, position)
    logger.debug("%s: taken by run %s, at position %s.", rental, run, position)


def _leave_copy(rental: Rental, reason: str) -> None:
    copy = Rental.objects.get(pk=rental.pk)
    copy.pk = None
    copy.label = (
        f"{secrets.token_hex(4)}-{rental.label}"  # A label is unique, and ends in the machine's name.
    )
    copy.node = None
    copy.deadline = None
    copy.phase = Phase.GONE
    copy.problem = ""
    copy.reason = reason
    copy.reason_code = ReasonCode.PASSED_ON
    copy.save(force_insert=True)
