"""The watch over a run's machines: it releases those that are useless, unneeded, slow or past the budget.

The provider's listings go into the records (reconciler.py), and this module acts on the records.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from scheduler_app.backends.cloud.budget import PRICE_TOLERANCE
from scheduler_app.backends.cloud.check_ins import CheckIns
from scheduler_app.backends.cloud.dear_traffic import LOOKS_IN_A_ROW, traffic_warning
from scheduler_app.backends.cloud.provider import ProviderError
from scheduler_app.backends.cloud.reconciler import POLL_SECONDS, poll_instances
from scheduler_app.backends.cloud.rentals import offer_of
from scheduler_app.backends.cloud.renter import Renter
from scheduler_app.backends.cloud.stragglers import Straggler, find_straggler
from scheduler_app.backends.machine import Machine
from scheduler_app.backends.tasks import finish_all
from scheduler_app.database import db
from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.tasks import alongside
from scheduler_app.errors import RunFailed
from scheduler_app.models import Reason, Rental
from scheduler_app.models.rentals import Phase, ReasonCode
from scheduler_app.protocol.contract import GPU_FAULT

UNUSED_SECONDS = 120.0  # This is longer than a worker waits to be restarted.
STRAGGLER_SECONDS = 60.0  # between two looks for a slow machine
TRAFFIC_SECONDS = 60.0  # between two looks at what the traffic costs
WORTH_REPLACING = 1.25  # times the work for a dollar
logger = logging.getLogger(__name__)


class Unusable(Exception):
    """Its text completes the sentence "The machine is given up: …"."""

    def __init__(self, reason: str, code: str = "") -> None:
        super().__init__(reason)
        self.code = code


class Watch:
    def __init__(self, renter: Renter, check_ins: CheckIns, note: Callable[..., None]) -> None:
        self.renter = renter
        self.check_ins = check_ins
        self.rentals = check_ins.rentals
        self.provider = check_ins.provider
        self.clock = self.provider.clock
        self.machines: dict[int, dict[int, Machine]] = defaultdict(dict)  # by rental, then slot
        self.used_at: dict[int | None, float] = {}  # by position
        self.started_by_proxy: set[int] = set()
        self._note = note
        self._reported_lost: set[int] = set()
        self._reconnected: set[int] = set()

    async def keep(self) -> None:
        # These are separate tasks, so that neither a slow provider nor a silent machine delays the rest.
        await alongside(
            self._watch_budget(),
            self._watch_listings(),
            self._watch_speeds(),
            self._watch_traffic(),
            self.check_ins.keep_up(),
        )

    async def _watch_budget(self) -> None:
        try:
            while True:
                await db(self.rentals.keep)
                await asyncio.sleep(min(self.clock.real(5), self.check_ins.seconds))
        except RunFailed:
            if seconds := await db(self.rentals.homecoming_seconds):
                self.check_ins.go_on_for(seconds)
            raise

    async def _watch_traffic(self) -> None:
        """It warns once."""
        dear_looks = 0
        has_warned = False
        while True:
            await self.clock.sleep(TRAFFIC_SECONDS)
            warning = await db(traffic_warning, self.rentals)
            dear_looks = dear_looks + 1 if warning else 0
            if warning and dear_looks == LOOKS_IN_A_ROW and not has_warned:
                has_warned = True
                self._note(warning, warning=True)

    async def _watch_listings(self) -> None:
        while True:
            await poll_instances(self.provider, max_age=POLL_SECONDS)
            self.used_at |= dict.fromkeys(await db(self.rentals.positions_with_workers), time.monotonic())
            for rental in await db(self.rentals.held):
                await db(self.release_if_useless, rental)
            await self.report_lost()
            await self.clock.sleep(2)

    def release_if_useless(self, rental: Rental) -> None:
        listed = self.provider.read_instance(rental.listed)
        release = partial(self.rentals.release, rental)
        costs = f"it costs ${rental.hourly:.3f}/h"
        is_done = rental.position not in self.rentals.places.needed()
        patience = max(UNUSED_SECONDS, 60 * self.rentals.wanted.keep_machines if is_done else 0)
        if listed and listed.image_is_missing and not self.rentals.image_has_run():
            message = f"The image {self.rentals.wanted.image} cannot be pulled ({listed.status_message})."
            raise RunFailed(Reason.JOB_ERROR, f"{message} Check its name.")
        if listed and listed.hopeless:
            release(listed.hopeless, blamed=True)
        elif fault := self.reported_fault(rental):
            release(str(fault), blamed=True, code=fault.code)
        elif (
            self.rentals.wanted.max_price and rental.hourly > self.rentals.wanted.max_price + PRICE_TOLERANCE
        ):
            release(f"{costs}, above max-price", blamed=True)
        elif self.rentals.is_above_shown_price(rental):
            release(f"{costs}, above the price that was shown", blamed=True)
        elif time.monotonic() - self.used_at.setdefault(rental.position, time.monotonic()) > patience:
            release("no worker uses it", blamed=False)

    def reported_fault(self, rental: Rental) -> Unusable | None:
        """What its workers found wrong with its GPUs. Raises RunFailed if the job is the likelier cause."""
        workers = self.rentals.workers()
        listed = self.provider.read_instance(rental.listed)
        own = workers.filter(node_name=str(rental))
        if failed := own.filter(reason=GPU_FAULT).first():
            return Unusable(f"its GPU failed ({WorkerFailure(GPU_FAULT, failed.message).headline})")
        # A script chooses its own device.
        wants_gpu = (
            self.rentals.wanted.gpus != 0 and not self.rentals.wanted.is_script and listed and listed.has_gpu
        )
        if not (wants_gpu and own.filter(environment__device="cpu").exists()):
            return None
        has_happened_before = self.rentals.mine().filter(reason_code=ReasonCode.ON_CPU).exists()
        if has_happened_before and not workers.filter(environment__device="cuda").exists():
            raise RunFailed(
                Reason.JOB_ERROR,
                "The job's torch cannot use the GPU on a second machine, and trains on the CPU. Check that "
                "the image and the job's dependencies give a CUDA build, and set min-cuda to match it.",
            )
        return Unusable("its worker trains on the CPU", ReasonCode.ON_CPU)

    async def _watch_speeds(self) -> None:
        while True:
            await self.clock.sleep(STRAGGLER_SECONDS)
            if straggler := await db(find_straggler, self.rentals):
                await self._relieve(straggler)

    async def _relieve(self, straggler: Straggler) -> None:
        rental = straggler.rental
        could_go_direct = rental.pk in self.started_by_proxy - self.check_ins.by_proxy - self._reconnected
        if straggler.is_by_link and could_go_direct:
            self._reconnected.add(rental.pk)
            self._note(f"{rental} is slow through the proxy, so its workers restart on its direct port.")
            await self._hang_up(rental)
            return
        try:
            better = await self.renter.best_offers(instead_of=rental)
        except ProviderError as error:
            logger.debug("%s is slow, and nothing can replace it. %s", rental, error)
            return
        can_pay, own = await db(self.rentals.price_check, instead_of=rental), offer_of(rental)
        # What its speed really buys, against what the next offer promises.
        if own and self.rentals.wanted.gpus != 0:
            gain = better[0].speed_per_dollar * straggler.lag.overall / (own.speed_per_dollar or 1)
        else:
            gain = rental.hourly * straggler.lag.overall / (better[0].hourly or 1)
        if gain >= WORTH_REPLACING and can_pay(better[:1]):
            await db(self.rentals.release, rental, str(straggler), blamed=True, code=ReasonCode.SLOW)

    async def report_lost(self) -> None:
        """Says why each machine was lost, and ends its streams, which may only have gone silent."""
        lost = self.rentals.mine().filter(phase__in=(Phase.RELEASING, Phase.GONE)).exclude(instance_id=None)
        for rental in await db(list, lost.exclude(pk__in=self._reported_lost)):
            self._reported_lost.add(rental.pk)
            self._note(f"Releasing {rental}: {rental.reason}.", warning=True)
            await self._hang_up(rental)

    async def release_unneeded(self, reason: str) -> None:
        for rental in await db(self.rentals.held):
            if rental.position not in self.rentals.places.needed():
                await self._release_if_still_unneeded(rental, reason)

    async def _release_if_still_unneeded(self, rental: Rental, reason: str) -> None:
        await self.check_ins.read_last_traffic(rental)
        if rental.position in self.rentals.places.needed() or rental.pk in self._reported_lost:
            return
        self._reported_lost.add(rental.pk)
        await db(self.rentals.release, rental, reason, blamed=False)
        self._note(f"Releasing {rental}: {reason}.")
        await self._hang_up(rental)

    async def _hang_up(self, rental: Rental) -> None:
        await finish_all(machine.close() for machine in self.machines[rental.pk].values())
