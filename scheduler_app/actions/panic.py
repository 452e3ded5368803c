"""Releasing by hand, which must work when nothing else does.

The usual way records the intent first, so that nothing rents again and any reconciler can finish the job.
If the database cannot be used, as on a full disk, the label on each instance is enough to go by: those that
carry it are destroyed with nothing written, and the next listing that can be stored mends the records.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from django.db import Error

from scheduler_app import actions, reserve
from scheduler_app.actions.renting import find_rental, has_key
from scheduler_app.backends.cloud import waiting
from scheduler_app.backends.cloud.provider import RENTING_BACKEND, Instance, Provider, ProviderError
from scheduler_app.backends.cloud.reconciler import (
    DESTROY_TRIES,
    Poll,
    destroy_released,
    is_ours,
    poll_instances,
    reconcile,
)
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.tasks import finish_all
from scheduler_app.database import db
from scheduler_app.disk import as_disk_full
from scheduler_app.engine.tasks import alongside
from scheduler_app.errors import BadInput
from scheduler_app.models import JobRun, Rental, Schedule
from scheduler_app.models.rentals import BY_HAND, Phase, RentalQuerySet
from scheduler_app.units import counted

PATIENCE_SECONDS = 60.0  # beyond the provider's rate limit. Any reconciler goes on from there.
LOOK_SECONDS = 2.0
OVERDUE_SECONDS = 10.0  # for which a command that only looks waits for the provider
RELEASED = "Stopped because staff released every rented machine. A resume rents again."
SWITCHED_OFF = "It was switched off because staff released every rented machine."
logger = logging.getLogger(__name__)


class Release:
    """Destroys the named machines, which a run replaces. Without names, destroys all and stops what rents.

    `record` needs nothing of the provider, so a page can answer after it, and watch `finish` from afar.
    """

    def __init__(self, names: list[str], tell: Callable[[str], None] = lambda sentence: None) -> None:
        self._names = names
        self._tell = tell
        self._chosen: set[int] = set()  # rentals
        self.done: list[str] = []  # sentences for the user
        self.progress = ""
        self.problem = ""  # Once it is over, this is empty only if a listing confirmed that all are gone.
        self.recorded = True
        self.is_over = False

    def record(self) -> None:
        if reserve.disk_is_full():
            reserve.spend()
        try:
            asyncio.run(db(self._record_intent))
        except Error as error:
            self._go_without_records(error)

    def finish(self) -> None:
        try:
            if self.recorded:
                asyncio.run(self._destroy_recorded(get_provider()))
        except Error as error:
            self._go_without_records(error)
        except Exception:
            self.problem = "The release broke off, so machines may still be billing. Try again."
            raise
        finally:
            self.is_over = True

    def _record_intent(self) -> None:
        actions.release_abandoned()
        self._chosen = {find_rental(name).pk for name in self._names}
        if not self._names:
            for sentence in _stop_renting():
                self._say(sentence)
        self._release_chosen()
        self._show(f"Asking {get_provider().name} to destroy {counted(len(self._chosen), 'machine')}.")

    def _release_chosen(self) -> None:
        if not self._names:
            self._chosen |= set(Rental.objects.open().values_list("pk", flat=True))
        self._left().release(BY_HAND)

    def _left(self) -> RentalQuerySet:
        return Rental.objects.open().filter(pk__in=self._chosen)

    async def _destroy_recorded(self, provider: Provider) -> None:
        seconds = PATIENCE_SECONDS + provider.clock.real(provider.destroy_seconds) * len(self._chosen)
        try:
            async with asyncio.timeout(seconds):
                listing = await alongside(self._destroy_and_list(provider), self._follow(provider))
        except TimeoutError:
            listing = Poll(problem=f"{provider.name} has not confirmed it in {seconds:.0f} s.")
        self._count(len(self._chosen), await db(self._left().count), listing.others)
        if listing.problem:
            self.problem = f"What the account holds is unknown. {listing.problem} {self.problem}".strip()

    async def _destroy_and_list(self, provider: Provider) -> Poll:
        async def destroy_unrecorded() -> None:
            known = set(self._chosen)
            await poll_instances(provider)
            await db(self._release_chosen)
            if self._chosen != known:
                await destroy_released(provider, among=self._chosen - known)

        await finish_all([destroy_released(provider, among=set(self._chosen)), destroy_unrecorded()])
        return await poll_instances(provider)

    async def _follow(self, provider: Provider) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            left = await db(list, self._left())
            accepted = len(self._chosen) - sum(not rental.destroyed_at for rental in left)
            problem = next((rental.problem for rental in left if rental.problem), "")
            self._show(
                f"{provider.name} has accepted {accepted} of {len(self._chosen)} so far. {problem}".strip()
            )

    def _go_without_records(self, error: Error) -> None:
        cause = "the disk is full" if as_disk_full(error) else " ".join(str(error).split())
        self.recorded = False
        asyncio.run(self._destroy_by_label(get_provider()))
        self._say(
            f"This could not be recorded ({cause}), so a queued run or a schedule may rent again. "
            "Mend that, then release again before a scheduler starts."
        )
        self.is_over = True

    async def _destroy_by_label(self, provider: Provider) -> None:
        try:
            listed = await provider.instances()
            ours = list(filter(is_ours, listed))
            named = {_find_instance(ours, name).id for name in self._names}
            chosen = left = named or {instance.id for instance in ours}
            for attempt in range(DESTROY_TRIES):
                if left:
                    await provider.clock.sleep(3 * attempt)
                    await finish_all(_try_to_destroy(provider, instance_id) for instance_id in left)
                    left = left & {instance.id for instance in await provider.instances()}
            self._count(len(chosen), len(left), [instance for instance in listed if instance not in ours])
        except ProviderError as error:
            self.problem = f"What the account holds is unknown. {error}"

    def _count(self, total: int, left: int, others: list[Instance]) -> None:
        self._say(f"Confirmed gone: {total - left} of {counted(total, 'machine')}.")
        if others:
            ids = ", ".join(str(instance.id) for instance in others)
            self._say(f"Left alone, as not this installation's: {ids}.")
        if left:
            self.problem = (
                f"{counted(left, 'machine')} may still be billing. "
                f"Try again, or use {get_provider().name}'s console."
            )

    def _say(self, sentence: str) -> None:
        self.done.append(sentence)
        self._tell(sentence)

    def _show(self, progress: str) -> None:
        if progress != self.progress:
            self.progress = progress
            self._tell(progress)


def release_unneeded() -> int:
    """Does the reconciler's work after a stop or a delete, as none may be running. Returns how many went."""
    unneeded = [rental.pk for rental in Rental.objects.unaccounted().exclude(phase=Phase.STRAY)]
    if unneeded:
        asyncio.run(reconcile())
    return Rental.objects.filter(pk__in=unneeded, phase=Phase.GONE).count()


def release_overdue() -> None:
    """Sees off the machines whose wait is over, and leaves alone those that a resume could adopt."""

    async def see_off(provider: Provider) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(OVERDUE_SECONDS):
                await poll_instances(provider)
                left = await db(lambda: set(Rental.objects.overdue().values_list("pk", flat=True)))
                await db(Rental.objects.filter(pk__in=left).overdue().release, waiting.OVER)
                await destroy_released(provider, among=left)

    if has_key():
        asyncio.run(see_off(get_provider()))


def _stop_renting() -> list[str]:
    done = []
    schedules = Schedule.objects.filter(enabled=True, experiment__settings__backend=RENTING_BACKEND)
    if paused := schedules.update(enabled=False, problem=SWITCHED_OFF):
        done.append(f"Switched off {counted(paused, 'schedule')}, which would have rented again.")
    if stopped := actions.stop(JobRun.objects.filter(settings__backend=RENTING_BACKEND), RELEASED):
        done.append(f"Stopped {counted(stopped, 'run')}, which would have rented again.")
    return done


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
