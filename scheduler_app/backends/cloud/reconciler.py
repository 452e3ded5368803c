"""Destroys the recorded rentals that nothing wants any more, and keeps those between two runs alive."""

import asyncio
import time
from contextlib import suppress

from django.conf import settings
from django.db import transaction

from scheduler_app.actions.renting import paced, vast_client
from scheduler_app.backends.cloud import money
from scheduler_app.backends.cloud.survey import POLL_SECONDS, survey
from scheduler_app.backends.cloud.vast.aboard import watchdog_delay
from scheduler_app.backends.cloud.vast.errors import VastError
from scheduler_app.backends.cloud.vast.rows import Instance
from scheduler_app.database import db
from scheduler_app.errors import NodeError
from scheduler_app.models import LIVE, JobRun, Rental, State, clock
from scheduler_app.models.rentals import Phase

QUIET_SECONDS = 300.0  # between listings while nothing is rented
DESTROY_TRIES = 4  # in one pass; the next pass goes on, for ever


async def reconcile() -> None:
    """One pass. It asks nothing of the service for an installation that has never rented."""
    if not await db(Rental.objects.exists):
        return
    busy = await db(Rental.objects.open().exclude(phase=Phase.STRAY).exists)
    if not busy:
        await survey(max_age=paced(QUIET_SECONDS))
        return
    # What needs no answer from the service comes first, as that may hang.
    await asyncio.gather(*map(_feed, await db(_sort_out)), _list_and_destroy())


async def _list_and_destroy() -> None:
    await survey(max_age=paced(POLL_SECONDS))
    await destroy_released()


async def destroy_released() -> None:
    """Carries out the recorded intents, and has a listing confirm them."""
    for attempt in range(DESTROY_TRIES):
        doomed = await db(_releasing)
        if not doomed:
            return
        await asyncio.sleep(paced(3 * attempt))
        for rental in doomed:
            await _destroy(rental)
        await survey()


def _releasing() -> list[Rental]:
    return list(Rental.objects.filter(phase=Phase.RELEASING, service=settings.VAST_URL))


async def _destroy(rental: Rental) -> None:
    row = Rental.objects.filter(pk=rental.pk, phase=Phase.RELEASING)
    try:
        client = vast_client()
        if rental.instance_id and rental.account == await client.account_id():
            await client.destroy(rental.instance_id)
            await db(row.update, destroyed_at=time.time(), problem="")
    except VastError as error:
        await db(row.update, problem=str(error))


@transaction.atomic
def _sort_out() -> list[Rental]:
    """Releases what is not wanted, and returns the idle rentals that are due to be fed."""
    from scheduler_app.backends.cloud.login import feeding_interval

    now, due = time.time(), []
    idle = set(Rental.objects.idle().values_list("pk", flat=True))
    for rental in Rental.objects.wanted().select_related("node").select_for_update(of=["self"]):
        row = Rental.objects.filter(pk=rental.pk)
        if now - rental.kept_at > watchdog_delay(rental.orphan_timeout):
            row.release("it had no coordinator for longer than orphan-timeout")
        elif rental.pk not in idle:
            continue
        elif reason := _why_not_keep(rental):
            row.release(reason)
        elif _set_is_under_way(rental) and now - rental.kept_at > feeding_interval(rental.orphan_timeout):
            row.update(kept_at=now)
            due.append(rental)
    return due


def _why_not_keep(idle: Rental) -> str | None:
    # A STARTING run may not have adopted its machines yet.
    next_runs = JobRun.objects.filter(experiment__rentals=idle, state__in=(State.PENDING, State.STARTING))
    if idle.experiment_id is None or not next_runs.exists():
        return "no run needs it any more"
    if money.headroom(idle.experiment_id) <= 0:
        return "the budget is used up"
    return Instance.model_validate(idle.listed).hopeless() if idle.listed else None


def _set_is_under_way(idle: Rental) -> bool:
    runs = JobRun.objects.filter(experiment__rentals=idle, state__in=(State.PENDING, *LIVE))
    return runs.filter(owner__lease_until__gt=clock.now()).exists()


async def _feed(rental: Rental) -> None:
    from scheduler_app.backends.cloud.login import feed  # imports asyncssh, which a local run does without

    with suppress(NodeError):
        await feed(rental)
