"""Gets a run one machine at a time: one that waits for it, or else the next best offer."""

import asyncio
import logging
from collections.abc import Callable

from scheduler_app.backends.cloud import login, waiting
from scheduler_app.backends.cloud.budget import STAY_ON, Quote
from scheduler_app.backends.cloud.choice import choose
from scheduler_app.backends.cloud.provider import (
    AccountError,
    LeftStopped,
    NoCredit,
    NoOffers,
    NotFound,
    Offer,
    ProviderError,
    QuotaExceeded,
    Unanswered,
    Unavailable,
)
from scheduler_app.backends.cloud.reconciler import POLL_SECONDS, poll_instances
from scheduler_app.backends.cloud.rentals import (
    NotNeeded,
    RunRentals,
    avoided_machines,
    offer_of,
    record_answer,
    record_refusal,
    taken_offers,
)
from scheduler_app.database import db
from scheduler_app.engine.tasks import uninterrupted
from scheduler_app.errors import MachineUnfit, NodeError, RunFailed
from scheduler_app.models import Reason, Rental
from scheduler_app.spec.settings import Settings

OUTAGE_SECONDS = 15.0  # between tries while the provider cannot be asked
SHORTAGE_SECONDS = 120.0  # between searches while no machine can be had
logger = logging.getLogger(__name__)


class Renter:
    def __init__(self, rentals: RunRentals, note: Callable[..., None]) -> None:
        self.rentals = rentals
        self.note = note
        self.provider = rentals.provider
        self._choosing = asyncio.Lock()  # Two positions must not choose the same offer.
        self._has_quoted = False
        self._passed_over: set[int] = set()  # waiting rentals that the user was told of

    @property
    def wanted(self) -> Settings:
        return self.rentals.wanted

    async def rent(self, position: int, status: Callable[[str], None]) -> Rental:
        """Waiting costs nothing and happens in here, so that it uses up none of a worker's restarts."""
        told = ""
        while True:
            status("Renting a machine")
            try:
                async with self._choosing:
                    if rental := await self._ask(position):
                        return rental
                continue
            except NotNeeded:
                status("Nothing is rented for it, as it is being removed")
                await self.provider.clock.sleep(OUTAGE_SECONDS)
                continue
            except Unavailable as error:
                obstacle = str(error)
                pause = OUTAGE_SECONDS
            except (AccountError, NoCredit, NoOffers, QuotaExceeded, RunFailed) as error:
                obstacle, pause = await db(self._why_wait, error), SHORTAGE_SECONDS
            except ProviderError as error:
                raise NodeError(str(error)) from None
            logger.debug("No machine for position %s; trying again in %g s. %s", position, pause, obstacle)
            status(obstacle)
            if obstacle != told:
                self.note(told := obstacle, warning=True)
            await self.provider.clock.sleep(pause)

    async def best_offers(self, *, instead_of: Rental | None = None) -> list[Offer]:
        """For the run's empty positions. Raises ProviderError."""
        avoid, taken = await db(avoided_machines, self.provider), await db(taken_offers, self.provider)
        offers = await self.provider.find_offers(
            self.wanted, self.rentals.torch, at_least=1, avoid=avoid, taken=taken
        )
        held = [rental for rental in await db(self.rentals.held) if rental != instead_of]
        held.sort(key=lambda rental: rental.position or 0)  # The first is likeliest to merge.
        beside = list(filter(None, map(offer_of, held)))
        can_pay = await db(self.rentals.price_check, instead_of=instead_of)
        count = max(1, self.rentals.count - len(held))
        model = await db(self.rentals.model)
        return choose(offers, self.wanted, count, beside=beside, can_pay=can_pay, model=model)

    def _why_wait(self, error: ProviderError | RunFailed) -> str:
        """What to tell the user while no machine can be had. Raises RunFailed if waiting is of no use."""
        if len(self.rentals.held()) * self.wanted.workers_per_machine >= self.wanted.min_nodes:
            cause = "The budget does not pay for another." if isinstance(error, RunFailed) else error
            return f"Going on with fewer machines. {cause}"
        if isinstance(error, RunFailed):
            raise error
        # A shortage passes by itself. But before the first round, the filters are more likely at fault.
        is_shortage = isinstance(error, NoOffers | QuotaExceeded)
        if is_shortage and self.rentals.has_trained():
            return f"Waiting for a machine to rent. {error}"
        reason = Reason.NODES_LOST if is_shortage else Reason.SYSTEM_ERROR
        raise RunFailed(reason, f"{error} Then resume the run.")

    async def _ask(self, position: int) -> Rental | None:
        """Returns None if the offer could not be had."""
        account = await self.provider.account_id()
        if taken := await self._take_waiting(position, account):
            return taken
        await self.provider.wait_until_it_can_create()
        is_start = not self._has_quoted and not await db(self.rentals.held)
        offers, key = await self.best_offers(), await login.public_key()
        # The budget must pay for a start as a whole, so that no money goes on a part of what was asked for.
        model = await db(self.rentals.model)
        quote = Quote(self.wanted, offers[: self.rentals.count if is_start else 1], model=model)
        description = await db(self.rentals.describe, quote.chosen)
        rental = await db(self.rentals.intend, position, quote, account)
        if is_start:
            self.note(f"Renting {description}")
            self.note(STAY_ON)
        self._has_quoted = True
        # A create that was cut short would leave it unknown for minutes whether something is billing.
        await uninterrupted(self._create(rental, quote.chosen[0], key))
        return await db(self.rentals.at, position)

    async def _take_waiting(self, position: int, account: str) -> Rental | None:
        if not await db(lambda: waiting.on_offer(self.rentals).exists()):
            return None
        # A listing settles what the wait has cost, and shows the machines that did not survive it.
        await poll_instances(self.provider, max_age=POLL_SECONDS)
        if taken := await db(waiting.take, self.rentals, position, account):
            self.note(f"Taking {taken}, which waited: {taken.description} at ${taken.hourly:.3f}/h.")
        else:
            await self._report_misfits()
        return taken

    async def _report_misfits(self) -> None:
        for rental in await db(
            lambda: list(waiting.on_offer(self.rentals).exclude(pk__in=self._passed_over))
        ):
            self._passed_over.add(rental.pk)
            if names := await db(waiting.obstacles, self.rentals, rental):
                self.note(
                    f"{rental} waits and bills, but does not fit this run's {' and '.join(names)}.",
                    warning=True,
                )

    async def _create(self, rental: Rental, offer: Offer, key: str) -> None:
        try:
            instance_id = await self.provider.create(offer, self.wanted, rental.label, key)
        except ProviderError as error:
            logger.debug("%s: the create failed. %s", rental, error)
            await self._record_failure(rental, error)
        else:
            logger.debug("%s: created as instance %s.", rental, instance_id)
            await db(record_answer, rental, instance_id)
            self.note(
                f"Rented {rental}: {rental.description} at ${rental.hourly:.3f}/h (instance {instance_id})."
            )

    async def _record_failure(self, rental: Rental, error: ProviderError) -> None:
        """Raises, unless renting can simply go on."""
        match error:
            case Unanswered():
                await db(record_answer, rental, None)
                self.note(f"{error} Looking for {rental} by its label instead of asking twice.", warning=True)
            case LeftStopped():
                await db(record_answer, rental, error.instance_id)
                await db(self.rentals.release, rental, "the bid was too low", blamed=True)
            case NotFound():
                await db(record_refusal, rental, "the offer was gone")
            case AccountError() | NoCredit() | QuotaExceeded() | Unavailable():
                await db(record_refusal, rental, None)
                raise error
            case _:
                # An unexplained refusal uses up a restart, or a run would ask for every offer there is.
                await db(record_refusal, rental, str(error))
                raise MachineUnfit(str(error)) from None
