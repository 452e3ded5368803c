"""The rented machines of one attempt at a run. A berth is a place for one, with its ranks."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from django.conf import settings

from scheduler_app.actions.inventory import machine_for
from scheduler_app.actions.renting import paced
from scheduler_app.backends.cloud import money
from scheduler_app.backends.cloud.bring_up import Unfit, bring_up, check_gpu
from scheduler_app.backends.cloud.login import feed, feeding_interval
from scheduler_app.backends.cloud.rentals import Ledger
from scheduler_app.backends.cloud.renter import Renter
from scheduler_app.backends.cloud.survey import POLL_SECONDS, survey
from scheduler_app.backends.cloud.vast.rows import Instance
from scheduler_app.backends.launch import start_worker
from scheduler_app.backends.machine import Machine
from scheduler_app.database import Lease, db
from scheduler_app.engine.events import Kind
from scheduler_app.engine.ports import Placement, Recorder
from scheduler_app.engine.tasks import alongside
from scheduler_app.errors import MachineUnfit, NodeError, RunFailed
from scheduler_app.models import JobRun, Node, Reason, Rental
from scheduler_app.models.rentals import Phase

UNUSED_SECONDS = 120.0  # longer than a worker waits to be restarted
LAST_READING_SECONDS = 3.0


class RentedFleet:
    """Only records what is to be destroyed. The reconciler does that, and keeps the rest for a next run."""

    def __init__(self, run: JobRun, lease: Lease, recorder: Recorder) -> None:
        self.ledger, self.wanted, self.recorder = Ledger(run, lease), run.spec, recorder
        self.renter = Renter(self.ledger, self._note)
        self._adopted = self.ledger.adopt()
        self._turns: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._machines: dict[int, dict[int, Machine]] = defaultdict(dict)  # by rental, then rank
        self._placed: set[int] = set()
        self._mourned: set[int] = set()
        self._unwatched: set[int] = set()
        self._used_at: dict[int | None, float] = {}

    async def place(self, rank: int, status: Callable[[str], None]) -> Placement:
        try:
            return await self._place(rank, status)
        except NodeError as error:  # the machine bills while it is tried again
            raise MachineUnfit(str(error)) from None

    async def _place(self, rank: int, status: Callable[[str], None]) -> Placement:
        berth, slot = divmod(rank, self.wanted.workers_per_machine)
        while True:
            try:
                async with self._turns[berth]:
                    rental = await db(self.ledger.at, berth) or await self.renter.rent(berth, status)
                    node = await bring_up(self.ledger, rental, status)
                if self._gpus_of(slot) and (rental.phase != Phase.READY or rank in self._placed):
                    status(f"{rental}: checking its GPU")
                    for index in self._gpus_of(slot):
                        await check_gpu(node, index)
                return await self._start(rank, slot, rental, node)
            except Unfit as unfit:
                await db(self.ledger.release, rental, str(unfit), blamed=True)
                # Losing one that had worked has been counted against max-restarts already.
                if rental.phase != Phase.READY and (await db(self.ledger.get, rental)).instance_id:
                    raise NodeError(f"{rental} is given up: {unfit}.") from None

    async def watch(self) -> None:
        if self._adopted:
            self._note(f"Using the experiment's machines: {', '.join(map(str, self._adopted))}.")
        # Apart, so that neither a slow service nor a silent machine delays the rest.
        await alongside(
            self._mind_budget(), self._mind_service(), *map(self._feed, range(self.ledger.berths))
        )

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for ranks in self._machines.values() for each in ranks.values()))
        used = await db(lambda: list(self.ledger.mine().open().select_related("node").exclude(fed_at=None)))
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_READING_SECONDS):
                await asyncio.gather(*map(feed, used), return_exceptions=True)
        await self._mourn()

    async def _start(self, rank: int, slot: int, rental: Rental, node: Node) -> Placement:
        await db(self.ledger.mark_ready, rental)
        machine = self._machines[rental.pk][rank] = machine_for(node)
        stream = await start_worker(machine)
        self._placed.add(rank)
        gpus = [gpu["uuid"] for index, gpu in enumerate(node.facts["gpus"]) if index in self._gpus_of(slot)]
        workers = self.wanted.workers_per_machine
        share = self.wanted.cpus or (node.facts["cpus"] / workers if workers > 1 else None)
        seat = f"{settings.ROUNDHOUSE_INSTALLATION}-{slot}"
        return Placement(stream, node.name, seat, gpus, max(1, round(share)) if share else None)

    def _gpus_of(self, slot: int) -> range:
        each = 1 if self.wanted.gpus is None else self.wanted.gpus
        return range(slot * each, (slot + 1) * each)

    async def _mind_budget(self) -> None:
        while True:
            await db(self.ledger.keep)
            await asyncio.sleep(min(paced(5), feeding_interval(self.wanted.orphan_timeout)))

    async def _mind_service(self) -> None:
        while True:
            await survey(max_age=paced(POLL_SECONDS))
            self._used_at |= dict.fromkeys(await db(self.ledger.berths_with_workers), time.monotonic())
            for rental in await db(self.ledger.held):
                await self._judge(rental)
            await self._mourn()
            await asyncio.sleep(paced(2))

    async def _judge(self, rental: Rental) -> None:
        listed = Instance.model_validate(rental.listed) if rental.listed else None
        limit = self.wanted.max_price
        if listed and listed.image_is_missing and not await db(self.ledger.image_has_run):
            message = f"The image {self.wanted.image} cannot be pulled ({listed.status_msg}). Check its name."
            raise RunFailed(Reason.JOB_ERROR, message)
        if listed and (reason := listed.hopeless()):
            await db(self.ledger.release, rental, reason, blamed=True)
        elif limit and rental.hourly > limit + money.PRICE_TOLERANCE:
            await db(
                self.ledger.release, rental, f"it costs ${rental.hourly:.3f}/h, above max-price", blamed=True
            )
        elif await db(self.ledger.is_above_shown_price, rental):
            reason = f"it costs ${rental.hourly:.3f}/h, above the price that was shown"
            await db(self.ledger.release, rental, reason, blamed=True)
        elif time.monotonic() - self._used_at.setdefault(rental.berth, time.monotonic()) > UNUSED_SECONDS:
            await db(self.ledger.release, rental, "its worker was given up", blamed=False)

    async def _mourn(self) -> None:
        """Says why each machine was lost, and ends its streams, which may only have gone silent."""
        lost = self.ledger.mine().filter(phase__in=(Phase.RELEASING, Phase.GONE)).exclude(instance_id=None)
        for rental in await db(list, lost.exclude(pk__in=self._mourned)):
            self._mourned.add(rental.pk)
            self._note(f"Releasing {rental}: {rental.reason}.", warning=True)
            await asyncio.gather(*(machine.close() for machine in self._machines[rental.pk].values()))

    async def _feed(self, berth: int) -> None:
        told = ""
        while True:
            await asyncio.sleep(feeding_interval(self.wanted.orphan_timeout))
            try:
                if rental := await db(self.ledger.at, berth):
                    await feed(rental)
                    await self._check_watchdog(berth)
                told = ""
            except NodeError as error:
                if rental and rental.phase == Phase.READY and not told:
                    self._note(
                        told := f"A fresh login to {rental} failed. {error} Trying again.", warning=True
                    )

    async def _check_watchdog(self, berth: int) -> None:
        rental = await db(self.ledger.at, berth)  # a refusal may have erased the one that was there
        if rental and rental.phase == Phase.READY and not rental.watched and rental.pk not in self._unwatched:
            self._unwatched.add(rental.pk)
            self._note(
                f"{rental} shows no working watchdog. If this coordinator vanishes, it will go on billing.",
                warning=True,
            )

    def _note(self, text: str, *, warning: bool = False) -> None:
        self.recorder.event(Kind.NOTE, text=text, warning=warning)
