"""Makes the records agree with the provider's listing, and destroys the rentals that nothing wants any more.

Any process may do this at any time, with or without a run. A listing proves an instance gone only if it is
complete, began after the instance was asked for, and comes from the account that rented it. Instances without
this installation's label are never touched.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from django.db import transaction
from django.db.models import F

from scheduler_app.backends.cloud import budget, waiting
from scheduler_app.backends.cloud.provider import Instance, Provider, ProviderError
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.cloud.rentals import lock_with_runs
from scheduler_app.backends.tasks import finish_all
from scheduler_app.database import db
from scheduler_app.errors import NodeError
from scheduler_app.models import LIVE, JobRun, Node, Rental, State, clock
from scheduler_app.models.locks import lock, update_all
from scheduler_app.models.rentals import WANTED, Phase, ReasonCode, label_prefix

POLL_SECONDS = 10.0
QUIET_SECONDS = 300.0  # between listings while nothing is rented
GRACE_SECONDS = 120.0  # for a new instance to show in the listing
DESTROY_TRIES = 4  # in one pass; the next pass goes on, for ever
logger = logging.getLogger(__name__)


async def reconcile() -> None:
    """Makes one pass. An installation that has never rented asks nothing of the provider."""
    if not await db(Rental.objects.exists):
        return
    provider = get_provider()
    if not await db(Rental.objects.open().exclude(phase=Phase.STRAY).exists):
        await poll_instances(provider, max_age=QUIET_SECONDS)
        return
    # What needs no answer from the provider comes first, because the provider may hang.
    due = await db(_release_unwanted, provider)
    await finish_all([*(_keep_alive(provider, rental) for rental in due), _poll_and_destroy(provider)])


async def _poll_and_destroy(provider: Provider) -> None:
    """A listing that hangs must not hold up a destroy."""
    await finish_all([poll_instances(provider, max_age=POLL_SECONDS), destroy_released(provider)])


# Listing.


@dataclass
class Poll:
    began: float = 0.0
    problem: str = ""
    others: list[Instance] = field(default_factory=list)  # those that are not this installation's


_latest: WeakKeyDictionary[asyncio.AbstractEventLoop, tuple[asyncio.Lock, Poll]] = WeakKeyDictionary()


async def poll_instances(provider: Provider, max_age: float = 0.0) -> Poll:
    """Records a listing. All the runs of a process share one. If it fails, nothing is concluded."""
    wanted_since = time.time() - provider.clock.real(max_age)
    polling, latest = _latest.setdefault(asyncio.get_running_loop(), (asyncio.Lock(), Poll()))
    async with polling:
        if wanted_since <= latest.began <= time.time():
            return latest
        latest.began = time.time()
        try:
            account, instances = await provider.account_id(), await provider.instances()
            latest.others = await db(_record_listing, provider, account, instances, latest.began)
            latest.problem = ""
        except ProviderError as error:
            unknown = await db(update_all, Rental.objects.open(), problem=str(error))
            if unknown and latest.problem != str(error):
                logger.warning("The state of the rented machines is unknown. %s", error)
            latest.problem = str(error)
    return latest


def is_ours(instance: Instance) -> bool:
    return instance.label.startswith(label_prefix())


@transaction.atomic
def _record_listing(
    provider: Provider, account: str, instances: list[Instance], began: float
) -> list[Instance]:
    """Returns the instances that are not this installation's."""
    ours = list(filter(is_ours, instances))
    unmatched = {instance.id: instance for instance in instances}
    by_label = {instance.label: instance for instance in ours}
    here = Rental.objects.filter(service=provider.url, account=account)
    here = here.exclude(reason_code=ReasonCode.PASSED_ON)
    listed_here = here.filter(label__in=by_label) | here.filter(
        instance_id__in=[instance.id for instance in ours]
    )
    rentals = lock_with_runs(Rental.objects.open() | listed_here)
    held = set(here.held().values_list("pk", flat=True))
    now = time.time()

    for rental in rentals:
        if (rental.service, rental.account) != (provider.url, account):
            rental.problem = (
                f"It was rented at {rental.service} by account {rental.account}, and this is {provider.url} "
                f"as account {account}. Set VAST_URL and the key as they were."
            )
            rental.save(update_fields=["problem"])
            continue
        listed = unmatched.get(rental.instance_id) if rental.instance_id else by_label.get(rental.label)
        if listed:
            unmatched.pop(listed.id, None)
        if rental.metered_at > began:  # Another process has recorded a newer listing.
            continue
        if listed:
            _note_present(rental, listed, now)
        elif rental.phase != Phase.GONE:
            _note_absent(provider, rental, began, now, held=rental.pk in held)
        rental.save()
        detail = rental.reason or (listed and listed.status_text)
        logger.debug("%s: %s (%s), $%.4f so far.", rental, rental.phase, detail, rental.cost_usd)

    for stray in filter(is_ours, unmatched.values()):
        _note_stray(provider, stray, account)
    Node.objects.filter(rental__in=[rental for rental in rentals if rental.phase == Phase.GONE]).delete()
    return [instance for instance in unmatched.values() if not is_ours(instance)]


def _note_present(rental: Rental, listed: Instance, now: float) -> None:
    if rental.phase == Phase.ASKING:
        rental.phase = Phase.LOADING
    elif rental.phase == Phase.GONE and rental.offer_id is None:  # It is a stray that was forgotten.
        rental.phase = Phase.STRAY
    elif rental.phase == Phase.GONE:  # A scheduler that froze before it asked may still ask when it wakes.
        rental.phase = Phase.RELEASING
        rental.reason = "it appeared after it was given up"
    if rental.phase != Phase.RELEASING:  # There the problem says why it is not destroyed yet.
        rental.problem = ""
    rental.hourly = max(listed.hourly or rental.hourly, rental.hourly if not listed.bills_gpu else 0)
    budget.meter(rental, listed, now)
    rental.instance_id = listed.id
    rental.listed = listed.row


def _note_absent(provider: Provider, rental: Rental, began: float, now: float, *, held: bool) -> None:
    if not rental.listed:
        if rental.answered_at is None and not held:  # Whoever asked for it is gone.
            rental.answered_at = now
        grace = provider.clock.real(GRACE_SECONDS)
        may_yet_appear = rental.answered_at is None or began < rental.answered_at + grace
        if may_yet_appear and not (rental.destroyed_at and rental.destroyed_at < began):
            return
    if rental.instance_id:
        budget.meter(rental, None, now)
    if rental.waits_until and rental.waits_until <= now:
        rental.reason = waiting.OVER
    rental.reason = rental.reason or ("it is gone" if rental.instance_id else "it was never created")
    rental.phase = Phase.GONE
    rental.problem = ""
    rental.position = None
    rental.metered_at = now


def _note_stray(provider: Provider, stray: Instance, account: str) -> None:
    same = Rental.objects.filter(service=provider.url, account=account, instance_id=stray.id)
    label_is_taken = Rental.objects.filter(label=stray.label).exclude(pk__in=same).exists()
    # Another process may be recording the same stray, and there is no row to lock yet.
    Rental.objects.get_or_create(
        label=f"{stray.label[:230]}-{stray.id}" if label_is_taken else stray.label[:256],
        defaults={
            "service": provider.url,
            "account": account,
            "phase": Phase.STRAY,
            "description": stray.gpu_name,
            "instance_id": stray.id,
            "listed": stray.row,
            "hourly": stray.hourly or 0.0,
        },
    )
    logger.warning(
        "%s instance %s has this installation's label but no record here, so it is left alone. "
        "`nodes release --all` destroys it.",
        provider.name,
        stray.id,
    )


# Destroying.


async def destroy_released(provider: Provider, among: set[int] | None = None) -> None:
    """Carries out the recorded intents side by side, and has a listing confirm them."""
    rows = Rental.objects.all() if among is None else Rental.objects.filter(pk__in=among)
    releasing = rows.filter(phase=Phase.RELEASING, service=provider.url)
    for attempt in range(DESTROY_TRIES):
        if not (rentals := await db(lambda: list(releasing.all()))):
            return
        await provider.clock.sleep(3 * attempt)
        await finish_all(_destroy(provider, rental) for rental in rentals)
        await poll_instances(provider)
    ignored = releasing.filter(problem="", destroyed_at__lt=F("metered_at"))
    await db(update_all, ignored, problem=f"{provider.name} accepted the destroy, but still lists it.")


async def _destroy(provider: Provider, rental: Rental) -> None:
    row = Rental.objects.filter(pk=rental.pk, phase=Phase.RELEASING)
    try:
        if rental.instance_id and rental.account == await provider.account_id():
            logger.debug("%s: destroying instance %s, as %s.", rental, rental.instance_id, rental.reason)
            await provider.destroy(rental.instance_id)
            await db(row.update, destroyed_at=time.time(), problem="")
    except ProviderError as error:
        logger.debug("%s: it was not destroyed. %s", rental, error)
        await db(row.update, problem=str(error))


# Between two runs.


@transaction.atomic
def _release_unwanted(provider: Provider) -> list[Rental]:
    """Returns the idle rentals that are kept, and whose watchdogs are due for a reset."""
    from scheduler_app.backends.cloud.login import check_in_interval  # asyncssh is slow to import

    rentals = lock(Rental.objects.filter(phase__in=(*WANTED, Phase.WAITING)).select_related("node"))
    idle = set(Rental.objects.idle().values_list("pk", flat=True))
    now = time.time()
    due = []
    for rental in rentals:
        row = Rental.objects.filter(pk=rental.pk)
        unkept_seconds = now - rental.kept_at
        if rental.phase == Phase.WAITING:
            if reason := waiting.why_end(provider, rental):
                row.release(reason)
        elif unkept_seconds > provider.watchdog_delay(rental.orphan_timeout):
            row.release("it had no coordinator for longer than orphan-timeout")
        elif rental.pk not in idle:
            continue
        elif reason := _why_not_keep(provider, rental):
            row.release(reason)
        elif _set_is_under_way(rental) and unkept_seconds > check_in_interval(
            provider, rental.orphan_timeout
        ):
            row.update(kept_at=now)
            due.append(rental)
    return due


def _why_not_keep(provider: Provider, idle: Rental) -> str | None:
    # A STARTING run may not have adopted its machines yet.
    next_runs = JobRun.objects.filter(experiment__rentals=idle, state__in=(State.PENDING, State.STARTING))
    if idle.experiment_id is None or not next_runs.exists():
        return "no run needs it any more"
    if budget.headroom(idle.experiment_id) <= 0:
        return "the budget is used up"
    listed = provider.read_instance(idle.listed)
    return listed.hopeless if listed else None


def _set_is_under_way(idle: Rental) -> bool:
    runs = JobRun.objects.filter(experiment__rentals=idle, state__in=(State.PENDING, *LIVE))
    return runs.filter(owner__lease_until__gt=clock.now()).exists()


async def _keep_alive(provider: Provider, idle: Rental) -> None:
    from scheduler_app.backends.cloud.login import check_in  # asyncssh is slow to import

    try:
        await check_in(provider, idle)
    except NodeError as error:
        logger.debug("%s: its watchdog was not reset. %s", idle, error)
