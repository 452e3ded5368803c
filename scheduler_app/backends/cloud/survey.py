"""Brings the records up to date with one listing of the account."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from django.conf import settings
from django.db import transaction

from scheduler_app.actions.renting import paced, vast_client
from scheduler_app.backends.cloud.money import meter
from scheduler_app.backends.cloud.vast.errors import VastError
from scheduler_app.backends.cloud.vast.rows import Instance
from scheduler_app.database import db
from scheduler_app.models import Node, Rental
from scheduler_app.models.rentals import Phase, label_prefix

POLL_SECONDS = 10.0
GRACE_SECONDS = 120.0  # for a new instance to show in the listing
logger = logging.getLogger(__name__)


@dataclass
class Survey:
    began: float = 0.0
    problem: str = ""
    others: list[Instance] = field(default_factory=list)  # not this installation's, and never touched


_latest: WeakKeyDictionary[asyncio.AbstractEventLoop, tuple[asyncio.Lock, Survey]] = WeakKeyDictionary()


async def survey(max_age: float = 0.0) -> Survey:
    """All the runs of a process share one listing. If it fails, nothing is concluded."""
    wanted_since = time.time() - max_age
    turn, latest = _latest.setdefault(asyncio.get_running_loop(), (asyncio.Lock(), Survey()))
    async with turn:
        if wanted_since <= latest.began <= time.time():
            return latest
        latest.began = time.time()
        try:
            client = vast_client()
            account = await client.account_id()
            latest.others = await db(_record, account, await client.instances(), latest.began)
            latest.problem = ""
        except VastError as error:
            unknown = await db(Rental.objects.open().update, problem=str(error))
            if unknown and latest.problem != str(error):
                logger.warning("The state of the rented machines is unknown. %s", error)
            latest.problem = str(error)
    return latest


@transaction.atomic
def _record(account: str, instances: list[Instance], began: float) -> list[Instance]:
    now = time.time()
    here = Rental.objects.filter(service=settings.VAST_URL, account=account)
    ours = {each.id: each for each in instances if (each.label or "").startswith(label_prefix())}
    by_id, by_label = {each.id: each for each in instances}, {each.label: each for each in ours.values()}
    recorded = here.open() | here.filter(label__in=by_label) | here.filter(instance_id__in=ours)
    held = set(here.held().values_list("pk", flat=True))

    for rental in recorded.select_for_update():
        listed = by_id.pop(rental.instance_id, None) if rental.instance_id else by_label.get(rental.label)
        if listed:
            by_id.pop(listed.id, None)
        if rental.metered_at > began:  # another process has a newer listing
            continue
        if listed:
            _note_present(rental, listed, now)
        elif rental.phase != Phase.GONE:
            _note_absent(rental, began, now, held=rental.pk in held)
        rental.save()

    for stray in filter(None, map(ours.get, by_id)):
        _note_stray(stray, account)
    for rental in Rental.objects.open().exclude(pk__in=here):
        rental.problem = (
            f"It was rented at {rental.service} by account {rental.account}, and this is {settings.VAST_URL} "
            f"as account {account}. Set VAST_URL and the key as they were."
        )
        rental.save(update_fields=["problem"])
    Node.objects.filter(rental__phase=Phase.GONE).delete()
    return [each for each in by_id.values() if each.id not in ours]


def _note_present(rental: Rental, listed: Instance, now: float) -> None:
    if rental.phase == Phase.ASKING:
        rental.phase = Phase.LOADING
    elif rental.phase == Phase.GONE and rental.offer_id is None:  # not rented from here
        rental.phase = Phase.STRAY
    elif rental.phase == Phase.GONE:
        rental.phase, rental.reason = Phase.RELEASING, "it appeared after it was given up"
    if rental.phase != Phase.RELEASING:  # that one's problem is why it is not destroyed yet
        rental.problem = ""
    rental.hourly = max(listed.dph_total or rental.hourly, rental.hourly if not listed.bills_gpu else 0)
    meter(rental, listed, now)
    rental.instance_id, rental.listed = listed.id, listed.model_dump()


def _note_absent(rental: Rental, began: float, now: float, *, held: bool) -> None:
    if not rental.listed:
        if rental.answered_at is None and not held:  # whoever asked for it is gone
            rental.answered_at = now
        too_new = rental.answered_at is None or began < rental.answered_at + paced(GRACE_SECONDS)
        if too_new and not (rental.destroyed_at and rental.destroyed_at < began):
            return
    if rental.instance_id:
        meter(rental, None, now)
    rental.reason = rental.reason or ("it is gone" if rental.instance_id else "it was never created")
    rental.phase, rental.problem, rental.berth, rental.metered_at = Phase.GONE, "", None, now


def _note_stray(stray: Instance, account: str) -> None:
    label = stray.label or ""
    Rental.objects.create(
        label=f"{label[:230]}-{stray.id}" if Rental.objects.filter(label=label).exists() else label[:256],
        service=settings.VAST_URL,
        account=account,
        phase=Phase.STRAY,
        description=stray.gpu_name or "",
        instance_id=stray.id,
        listed=stray.model_dump(),
        hourly=stray.dph_total or 0.0,
    )
    logger.warning(
        "vast.ai instance %s has this installation's label but no record here, so it is left alone. "
        "`nodes release --all` destroys it.",
        stray.id,
    )
