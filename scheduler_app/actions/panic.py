"""Releasing by hand, which must work when nothing else does.

The usual way records the intent first, so that nothing rents again and any reconciler can finish the job.
If the database cannot be used, as on a full disk, the label on each instance is enough to go by: those that
carry it are destroyed with nothing written, and the next listing that can be stored mends the records.
"""

import asyncio
import logging
from dataclasses import dataclass, field

from django.db import Error

from scheduler_app import actions, reserve
from scheduler_app.actions.renting import find_rental
from scheduler_app.backends.cloud.provider import (
    RENTING_BACKEND,
    Instance,
    Provider,
    ProviderError,
    get_provider,
)
from scheduler_app.backends.cloud.reconciler import (
    DESTROY_TRIES,
    destroy_released,
    is_ours,
    poll_instances,
    reconcile,
)
from scheduler_app.backends.tasks import finish_all
from scheduler_app.database import db
from scheduler_app.disk import as_disk_full
from scheduler_app.errors import BadInput
from scheduler_app.models import JobRun, Rental, Schedule
from scheduler_app.models.rentals import BY_HAND, Phase
from scheduler_app.units import counted

logger = logging.getLogger(__name__)


@dataclass
class Outcome:
    done: list[str] = field(default_factory=list)  # sentences for the user
    problem: str = ""  # empty only if a listing confirmed that all of them are gone
    recorded: bool = True

    def count(self, total: int, left: int, others: list[Instance]) -> None:
        self.done.append(f"Confirmed gone: {total - left} of {counted(total, 'machine')}.")
        if others:
            ids = ", ".join(str(instance.id) for instance in others)
            self.done.append(f"Left alone, as not this installation's: {ids}.")
        if left:
            self.problem = (
                f"{counted(left, 'machine')} may still be billing. "
                f"Try again, or use {get_provider().name}'s console."
            )


def release(names: list[str]) -> Outcome:
    """Destroys the named machines, which a run replaces. Without names, destroys all and stops what rents."""
    if reserve.disk_is_full():
        reserve.spend()
    outcome = Outcome()
    try:
        asyncio.run(_release_recorded(names, outcome))
    except Error as error:
        cause = "the disk is full" if as_disk_full(error) else " ".join(str(error).split())
        outcome = Outcome(recorded=False)
        asyncio.run(_release_by_label(names, outcome))
        outcome.done.append(
            f"This could not be recorded ({cause}), so a queued run or a schedule may rent again. "
            "Mend that, then release again before a scheduler starts."
        )
    return outcome


def release_unneeded() -> int:
    """Does the reconciler's work after a stop or a delete, as none may be running. Returns how many went."""
    unneeded = [rental.pk for rental in Rental.objects.unaccounted().exclude(phase=Phase.STRAY)]
    if unneeded:
        asyncio.run(reconcile())
    return Rental.objects.filter(pk__in=unneeded, phase=Phase.GONE).count()


async def _release_recorded(names: list[str], outcome: Outcome) -> None:
    await db(actions.release_abandoned)
    named = {(await db(find_rental, name)).pk for name in names}
    if not named:
        outcome.done += await db(_stop_renting)
    provider = get_provider()
    await poll_instances(provider)  # This finds those that have no record yet.
    chosen = named or await db(lambda: {rental.pk for rental in Rental.objects.open()})
    rentals = Rental.objects.open().filter(pk__in=chosen)
    await db(rentals.release, BY_HAND)
    await destroy_released(provider)
    listing = await poll_instances(provider)
    outcome.count(len(chosen), await db(rentals.count), listing.others)
    if listing.problem:
        outcome.problem = f"What the account holds is unknown. {listing.problem}"


def _stop_renting() -> list[str]:
    done = []
    schedules = Schedule.objects.filter(enabled=True, experiment__settings__backend=RENTING_BACKEND)
    if paused := schedules.update(enabled=False):
        done.append(f"Switched off {counted(paused, 'schedule')}, which would have rented again.")
    if stopped := actions.stop(JobRun.objects.filter(settings__backend=RENTING_BACKEND)):
        done.append(f"Stopped {counted(stopped, 'run')}, which would have rented again.")
    return done


async def _release_by_label(names: list[str], outcome: Outcome) -> None:
    provider = get_provider()
    try:
        listed = await provider.instances()
        others = [each for each in listed if not is_ours(each)]
        ours = [each for each in listed if each not in others]
        chosen = left = {_find_instance(ours, name).id for name in names} or {each.id for each in ours}
        for attempt in range(DESTROY_TRIES):
            if left:
                await provider.clock.sleep(3 * attempt)
                await finish_all(_try_to_destroy(provider, each) for each in left)
                left = left & {each.id for each in await provider.instances()}
        outcome.count(len(chosen), len(left), others)
    except ProviderError as error:
        outcome.problem = f"What the account holds is unknown. {error}"


async def _try_to_destroy(provider: Provider, instance_id: int) -> None:
    """The next listing says whether it worked, so one refusal does not keep the rest from being tried."""
    try:
        await provider.destroy(instance_id)
    except ProviderError as error:
        logger.debug("Instance %s was not destroyed. %s", instance_id, error)


def _find_instance(instances: list[Instance], name: str) -> Instance:
    for instance in instances:
        if name in (str(instance.id), str(Rental(label=instance.label))):
            return instance
    raise BadInput(f"{get_provider().name} lists no machine of this installation called {name}.")
