"""Rents one machine at a time for a run: the next best offer, recorded before it is asked for."""

import asyncio
from collections.abc import Callable

from scheduler_app.actions.renting import STAY_ON, Quote, avoided_machines, paced, vast_client
from scheduler_app.backends.cloud.rentals import Ledger, record_answer, record_refusal
from scheduler_app.backends.cloud.vast import aboard
from scheduler_app.backends.cloud.vast.client import Client
from scheduler_app.backends.cloud.vast.errors import (
    AccountError,
    LeftStopped,
    NoCredit,
    NoOffers,
    NotFound,
    QuotaExceeded,
    Unanswered,
    Unavailable,
    VastError,
)
from scheduler_app.backends.cloud.vast.offers import Priced, find_offers
from scheduler_app.database import db
from scheduler_app.engine.tasks import uninterrupted
from scheduler_app.errors import NodeError, RunFailed
from scheduler_app.models import Reason, Rental

RETRY_SECONDS = 15.0
SHORTAGE_SECONDS = 120.0  # between searches while the run goes on with fewer machines


class Renter:
    def __init__(self, ledger: Ledger, note: Callable[..., None]) -> None:
        self.ledger, self.wanted, self.note = ledger, ledger.wanted, note
        self._turn = asyncio.Lock()  # creates are rate limited, and two berths must not choose one offer
        self._quoted = False

    async def rent(self, berth: int, status: Callable[[str], None]) -> Rental:
        """Waits out an outage, and a shortage too while the run has enough other machines."""
        told = ""
        while True:
            status("Renting a machine")
            try:
                async with self._turn:
                    if rental := await self._ask(berth):
                        return rental
                continue
            except Unavailable as error:
                obstacle, pause = str(error), RETRY_SECONDS
            except (AccountError, NoCredit, NoOffers, QuotaExceeded, RunFailed) as error:
                if len(await db(self.ledger.held)) * self.wanted.workers_per_machine < self.wanted.min_nodes:
                    raise _as_failure(error) from None
                cause = "The budget does not pay for another." if isinstance(error, RunFailed) else error
                obstacle, pause = f"Going on with fewer machines. {cause}", SHORTAGE_SECONDS
            except VastError as error:
                raise NodeError(str(error)) from None
            status(obstacle)
            if obstacle != told:
                self.note(told := obstacle, warning=True)
            await asyncio.sleep(paced(pause))

    async def _ask(self, berth: int) -> Rental | None:
        """None if that offer could not be had."""
        client = vast_client()
        account = await client.account_id()
        held = len(await db(self.ledger.held))
        avoid, taken = await db(avoided_machines), await db(self.ledger.taken_offers)
        offers = await find_offers(client, self.wanted, avoid=avoid, taken=taken)
        # A start is paid for as a whole, so that no money goes on a part of what was asked for.
        quote = Quote(self.wanted, offers[: 1 if held or self._quoted else self.ledger.berths])
        rental = await db(self.ledger.intend, berth, quote, account)
        if not self._quoted and not held:
            self.note(f"Renting {quote}")
            self.note(STAY_ON)
        self._quoted = True
        # Cut short, a create would leave it unknown for minutes whether something is billing.
        await uninterrupted(self._create(client, rental, quote.chosen[0]))
        return await db(self.ledger.at, berth)

    async def _create(self, client: Client, rental: Rental, choice: Priced) -> None:
        try:
            instance_id = await client.create(
                choice.offer.id,
                image=self.wanted.image,
                disk=self.wanted.disk,
                label=rental.label,
                onstart=aboard.watchdog(client.url, self.wanted.orphan_timeout),
                bid=choice.bid,
            )
        except Unanswered as error:
            await db(record_answer, rental, None)
            self.note(f"{error} Looking for {rental} by its label instead of asking twice.", warning=True)
        except LeftStopped as error:
            await db(record_answer, rental, error.instance_id)
            await db(self.ledger.release, rental, "the bid was too low", blamed=True)
        except NotFound:
            await db(record_refusal, rental, "the offer was gone")
        except VastError as error:
            offer_at_fault = type(error) is VastError
            await db(record_refusal, rental, str(error) if offer_at_fault else None)
            raise
        else:
            await db(record_answer, rental, instance_id)
            self.note(
                f"Rented {rental}: {rental.description} at ${rental.hourly:.3f}/h (instance {instance_id})."
            )


def _as_failure(error: Exception) -> RunFailed:
    if isinstance(error, RunFailed):
        return error
    reason = Reason.NODES_LOST if isinstance(error, NoOffers | QuotaExceeded) else Reason.SYSTEM_ERROR
    return RunFailed(reason, f"{error} Then resume the run.")
