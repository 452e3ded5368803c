"""The rented machines of one attempt at a run: from a rental to a started worker, and the watch over them.

The provider's listings go into the records (reconciler.py), and this module acts on the records.

An outage of the provider or of our own link proves nothing about a machine, so it is waited out while the
budget lasts. A machine that stays useless while the provider can be reached is released.
If it never ran a worker, that uses up a restart, or a bad image would rent for ever.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from django.conf import settings

from scheduler_app.backends import allotment, inventory
from scheduler_app.backends.cloud import fitness, job_needs, login, waiting
from scheduler_app.backends.cloud.budget import PRICE_TOLERANCE
from scheduler_app.backends.cloud.dear_traffic import LOOKS_IN_A_ROW, traffic_warning
from scheduler_app.backends.cloud.provider import Provider, ProviderError
from scheduler_app.backends.cloud.reconciler import POLL_SECONDS, poll_instances
from scheduler_app.backends.cloud.rentals import RunRentals, offer_of
from scheduler_app.backends.cloud.renter import Renter
from scheduler_app.backends.cloud.stragglers import Straggler, find_straggler
from scheduler_app.backends.launch import start_worker
from scheduler_app.backends.machine import Machine
from scheduler_app.backends.tasks import finish_all
from scheduler_app.database import Lease, LeaseLost, db
from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.events import Kind
from scheduler_app.engine.ports import Placement, Recorder
from scheduler_app.engine.tasks import Tasks, alongside
from scheduler_app.errors import MachineUnfit, NodeError, RunFailed
from scheduler_app.models import JobRun, Node, Reason, Rental
from scheduler_app.models.rentals import WANTED, Phase, ReasonCode
from scheduler_app.protocol.contract import GPU_FAULT

BOOT_SHARE = 2 / 3  # of setup-timeout, so 40 minutes by default
LOGIN_SECONDS = 300.0
DIRECT_SECONDS = 30.0  # The direct port may be listed late, and it is much faster than the proxy.
RETRY_SECONDS = 5.0
UNUSED_SECONDS = 120.0  # This is longer than a worker waits to be restarted.
LAST_READING_SECONDS = 3.0
BEGIN_WAIT_SECONDS = 15.0
STRAGGLER_SECONDS = 60.0  # between two looks for a slow machine
TRAFFIC_SECONDS = 60.0  # between two looks at what the traffic costs
WORTH_REPLACING = 1.25  # times the work for a dollar

Status = Callable[[str], None]
Result = TypeVar("Result")
logger = logging.getLogger(__name__)


class Unusable(Exception):
    """Its text completes the sentence "The machine is given up: …"."""

    def __init__(self, reason: str, code: str = "") -> None:
        super().__init__(reason)
        self.code = code


class RentedFleet:
    def __init__(self, run: JobRun, lease: Lease, recorder: Recorder, provider: Provider) -> None:
        self.wanted = run.spec
        self.recorder = recorder
        self.provider = provider
        self.clock = provider.clock
        self.rentals = RunRentals(run, lease, provider)
        self.renter = Renter(self.rentals, self._note)
        self._check_in_seconds = login.check_in_interval(provider, self.wanted.orphan_timeout)
        self._adopted = self.rentals.adopt()
        self._proven = {rental.pk for rental in self._adopted if rental.phase == Phase.READY}
        self._locks: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)  # by position
        self._used_at: dict[int | None, float] = {}  # by position
        self._machines: dict[int, dict[int, Machine]] = defaultdict(dict)  # by rental, then slot
        self._placed_ranks: set[int] = set()
        self._reported_lost: set[int] = set()
        self._reported_unwatched: set[int] = set()
        self._by_proxy: set[int] = set()
        self._started_by_proxy: set[int] = set()
        self._reconnected: set[int] = set()
        self._may_compile = self.wanted.compile or job_needs.may_compile(run.job)
        self._is_dry_run = bool(run.experiment.dry_run_of)
        self._needs_changed = asyncio.Event()
        self._compiler_tried: set[int] = set()
        self._last_check_ins: asyncio.Task[None] | None = None

    async def place(self, rank: int, status: Status) -> Placement:
        self.rentals.places.released.discard(rank)
        self._needs_changed.set()
        place = self.rentals.places[rank]
        position = place.position
        self._used_at[position] = time.monotonic()
        while True:
            try:
                # Ranks that share a machine must not each rent one.
                async with self._locks[position]:
                    rental = await db(self.rentals.at, position) or await self._acquire(position, status)
                    logger.debug("%s: bringing it up for worker %s.", rental, rank)
                    await self._keep_trying(rental, status, self._log_in)
                return await self._keep_trying(rental, status, partial(self._start, rank, place.slot, status))
            except Unusable as why:
                await db(self.rentals.release, rental, str(why), blamed=True, code=why.code)
                # The loss of a machine that had worked has used up a restart already.
                if rental.phase != Phase.READY and (await db(self.rentals.reload, rental)).instance_id:
                    raise MachineUnfit(f"{rental} is given up: {why}.") from None

    async def resize(self, nodes: int) -> None:
        self.wanted = self.wanted.model_copy(update={"nodes": nodes})
        await db(self.rentals.resize, nodes)
        self._needs_changed.set()
        await self._release_unneeded("the run has fewer workers now")

    async def release(self, rank: int) -> None:
        self.rentals.places.released.add(rank)
        # A next run is spared renting anew, if this one ends before the machine counts as unused.
        if not (self.wanted.keep_machines or await db(self.rentals.is_awaited)):
            await self._release_unneeded("its work is done")

    async def trade(self, rank: int, other: int) -> None:
        await db(self.rentals.trade, rank, other)

    async def watch(self) -> None:
        if self._adopted:
            self._note(f"Using the experiment's machines: {', '.join(map(str, self._adopted))}.")
        # These are separate tasks, so that neither a slow provider nor a silent machine delays the rest.
        await alongside(
            self._watch_budget(),
            self._watch_listings(),
            self._watch_speeds(),
            self._watch_traffic(),
            self._watch_check_ins(),
        )

    async def close(self) -> None:
        """The machines stay rented. The reconciler sees to those that do not wait for a next run."""
        if self._last_check_ins:
            self._last_check_ins.cancel()
            await asyncio.wait([self._last_check_ins])
        await db(self.rentals.close)
        await finish_all(machine.close() for ranks in self._machines.values() for machine in ranks.values())
        used = await db(lambda: list(self.rentals.mine().open().select_related("node").ever_reached()))
        await finish_all(map(self._read_last_traffic, used))
        await self._report_lost()
        if self.wanted.keep_machines and not self.recorder.stop_requested.is_set():
            with suppress(LeaseLost):
                await self._leave_waiting()

    async def _acquire(self, position: int, status: Status) -> Rental:
        rental = await self.renter.rent(position, status)
        if rental.phase == Phase.READY:  # It has waited since it ran the workers of another run.
            self._proven.add(rental.pk)
        if rental.deadline and self._is_dry_run:
            self._note("The projection will leave out the boot and setup of a new machine.", warning=True)
        return rental

    async def _release_unneeded(self, reason: str) -> None:
        for rental in await db(self.rentals.held):
            if rental.position not in self.rentals.places.needed():
                await self._release_if_still_unneeded(rental, reason)

    async def _release_if_still_unneeded(self, rental: Rental, reason: str) -> None:
        await self._read_last_traffic(rental)
        if rental.position in self.rentals.places.needed() or rental.pk in self._reported_lost:
            return
        self._reported_lost.add(rental.pk)
        await db(self.rentals.release, rental, reason, blamed=False)
        self._note(f"Releasing {rental}: {reason}.")
        await finish_all(machine.close() for machine in self._machines[rental.pk].values())

    # Waiting for the user's next run.

    async def _leave_waiting(self) -> None:
        if any(not rental.checked_in_at for rental in await db(self.rentals.held)):
            with suppress(TimeoutError):  # A typo ends a run on its first machine, as the others come up.
                async with asyncio.timeout(BEGIN_WAIT_SECONDS):
                    await poll_instances(self.provider)
        for rental in await db(self.rentals.held):
            with suppress(RunFailed):  # The run has its outcome already.
                await db(self._release_if_useless, rental)
        await self._report_lost()
        if not (held := await db(self.rentals.held)):
            return
        if ends := await db(waiting.plan, self.rentals):
            await finish_all(self._begin_wait(rental, ends) for rental in held)
        else:
            self._note("The machines do not wait, as too little of the budget is left.", warning=True)

    async def _begin_wait(self, rental: Rental, ends: float) -> None:
        """A machine waits only if it is known to destroy itself at the end."""
        listed = self.provider.read_instance(rental.listed)
        if not (listed and listed.running):
            self._note(f"{rental} does not wait: until it has booted, it has no watchdog to end a wait.")
            return
        is_told = False
        with suppress(NodeError, TimeoutError):
            async with asyncio.timeout(BEGIN_WAIT_SECONDS):
                is_told = await login.begin_wait(self.provider, rental, ends)
        if is_told:
            await db(waiting.begin, self.rentals, rental, ends)
        else:
            self._note(f"{rental} does not wait, as its watchdog could not be set for that.", warning=True)

    # Bringing a machine up.

    async def _keep_trying(
        self, rental: Rental, status: Status, step: Callable[[Rental, float], Awaitable[Result]]
    ) -> Result:
        """Once the instance runs, repeats `step` until it raises no NodeError. Raises Unusable.

        The step gets the current record, and the seconds for which it has been tried.
        """
        boot_seconds = self.wanted.setup_timeout * BOOT_SHARE
        boot_ends = (time.time() if rental.checked_in_at else rental.asked_at) + boot_seconds
        needs_key = not rental.checked_in_at
        first_try: float | None = None
        while True:
            rental = await db(self.rentals.reload, rental)
            if rental.phase not in WANTED or not rental.node:
                raise Unusable(rental.reason)
            if needs_key and rental.instance_id and not rental.checked_in_at:
                needs_key = False
                await login.attach_key(self.provider, rental)
            listed = self.provider.read_instance(rental.listed)
            if listed and listed.running:
                # While the provider cannot be reached either, the fault is probably at this end.
                first_try = self.clock.now() if first_try is None or rental.problem else first_try
                waited = self.clock.now() - first_try
                status(f"{rental}: {rental.problem or 'logging in'}")
                try:
                    return await step(rental, waited)
                except NodeError as error:
                    logger.debug("%s: not usable after %.0f s. %s", rental, waited, error)
                    if waited > LOGIN_SECONDS:
                        cause = login.for_viewers(error).rstrip(".")
                        seconds = self.clock.real(LOGIN_SECONDS)
                        raise Unusable(f"it could not be used for {seconds:g} s. {cause}") from None
            elif listed and rental.metered_at > boot_ends:
                raise Unusable(f"it did not boot within {boot_seconds:g} s ({listed.status_text})")
            else:
                progress = (listed and listed.status_text) or f"waiting for {self.provider.name} to list it"
                status(f"{rental}: {rental.problem or progress}")
            await self.clock.sleep(RETRY_SECONDS)

    async def _log_in(self, rental: Rental, waited: float) -> None:
        assert rental.node
        by_proxy = waited > DIRECT_SECONDS or bool(rental.checked_in_at or rental.problem)
        await self._check_in(rental, by_proxy=by_proxy)
        if not rental.node.facts and (failure := await inventory.check(rental.node)):
            raise failure
        if self._may_compile and rental.pk not in self._compiler_tried:
            await self._provide_compiler(rental, rental.node)
            self._compiler_tried.add(rental.pk)

    async def _provide_compiler(self, rental: Rental, node: Node) -> None:
        if not (problem := await fitness.install_compiler(node)):
            return
        if not self.wanted.compile:  # The job's source only mentions it.
            self._note(f"{rental} has no C compiler, which torch.compile needs ({problem}).", warning=True)
        elif problem.kind == fitness.FaultKind.NO_APT:
            raise RunFailed(
                Reason.JOB_ERROR,
                f"compile needs gcc and g++, and {self.wanted.image} has neither them nor apt-get. "
                "Choose an image that has them, or leave out compile.",
            )
        else:
            raise Unusable(f"no compiler could be installed on it ({problem})")

    async def _check_in(self, rental: Rental, *, by_proxy: bool = True) -> None:
        """The proxy is slow, so it is the route only for as long as the direct port fails."""
        await login.check_in(self.provider, rental, by_proxy=by_proxy)
        if rental.pk in self._by_proxy and login.is_by_proxy(self.provider, rental):
            with suppress(NodeError, TimeoutError):
                async with asyncio.timeout(self._check_in_seconds):
                    await login.check_in(self.provider, rental, by_proxy=False)
        if not login.is_by_proxy(self.provider, rental):
            if rental.pk in self._by_proxy:
                self._by_proxy.remove(rental.pk)
                self._note(f"The direct port of {rental} works again.")
        elif rental.pk not in self._by_proxy:
            self._by_proxy.add(rental.pk)
            self._note(
                f"The direct port of {rental} does not answer. Until it does, logins go through "
                f"{self.provider.name}'s proxy, which is slow.",
                warning=True,
            )

    async def _start(self, rank: int, slot: int, status: Status, rental: Rental, waited: float) -> Placement:
        node, workers = rental.node, self.wanted.workers_per_machine
        assert node
        if self.wanted.gpus != 0 and len(node.facts["gpus"]) < self.wanted.gpus_per_machine:
            raise Unusable(f"it shows {len(node.facts['gpus'])} of its {self.wanted.gpus_per_machine} GPUs")
        if fault := await db(self._reported_fault, rental):
            raise fault
        gpus = allotment.gpus(self.wanted, [gpu["uuid"] for gpu in node.facts["gpus"]], slot)
        # A GPU is checked on a new machine, and again after a worker was lost, in case it was the cause.
        if gpus and (rank in self._placed_ranks or rental.pk not in self._proven):
            status(f"{rental}: checking its GPU")
            await self._check_gpus(
                rental, node, gpus, has_trained=slot in self._machines[rental.pk] or rental.pk in self._proven
            )
        machine = self._machines[rental.pk][slot] = inventory.machine_for(node)
        stream = await start_worker(machine)
        await db(self.rentals.mark_ready, rental, rank, slot)
        self._placed_ranks.add(rank)
        if rental.pk in self._by_proxy:
            self._started_by_proxy.add(rental.pk)
        threads = allotment.threads(self.wanted, cores=node.facts["cpus"], workers=workers)
        return Placement(
            stream,
            node.name,
            f"{settings.ROUNDHOUSE_INSTALLATION}-{slot}",
            gpus,
            threads,
            partial(start_worker, machine),
            partial(inventory.address_of, node),
        )

    async def _check_gpus(self, rental: Rental, node: Node, gpus: list[str], *, has_trained: bool) -> None:
        check = partial(fitness.gpu_fault, node, gpus, self.clock, may_be_in_use=has_trained)
        fault = await check()
        if fault and fault.kind == fitness.FaultKind.COLLECTIVES:
            self._note(f"On {rental} {fault}. Trying it with NCCL_P2P_DISABLE=1.", warning=True)
            await fitness.turn_off_p2p(node)
            fault = await check()
        if fault:
            raise Unusable(f"its GPU does not work ({fault})")

    def _reported_fault(self, rental: Rental) -> Unusable | None:
        """What its workers found wrong with its GPUs. Raises RunFailed if the job is the likelier cause."""
        workers = self.rentals.workers()
        listed = self.provider.read_instance(rental.listed)
        own = workers.filter(node_name=str(rental))
        if failed := own.filter(reason=GPU_FAULT).first():
            return Unusable(f"its GPU failed ({WorkerFailure(GPU_FAULT, failed.message).headline})")
        # A script chooses its own device.
        wants_gpu = self.wanted.gpus != 0 and not self.wanted.is_script and listed and listed.has_gpu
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

    # Watching.

    async def _watch_budget(self) -> None:
        try:
            while True:
                await db(self.rentals.keep)
                await asyncio.sleep(min(self.clock.real(5), self._check_in_seconds))
        except RunFailed:
            if seconds := await db(self.rentals.homecoming_seconds):
                self._last_check_ins = asyncio.create_task(self._check_in_for(seconds), name="last-check-ins")
            raise

    async def _check_in_for(self, seconds: float) -> None:
        """The watch is over, but no watchdog may destroy a machine while the last checkpoint comes home."""

        async def check_in(rental: Rental) -> None:
            with suppress(NodeError, TimeoutError):
                async with asyncio.timeout(self.wanted.orphan_timeout / 2):
                    await login.check_in(self.provider, rental)

        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    await asyncio.gather(*map(check_in, await db(self.rentals.keep_for_homecoming)))
                    await asyncio.sleep(self._check_in_seconds)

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
            self._used_at |= dict.fromkeys(await db(self.rentals.positions_with_workers), time.monotonic())
            for rental in await db(self.rentals.held):
                await db(self._release_if_useless, rental)
            await self._report_lost()
            await self.clock.sleep(2)

    def _release_if_useless(self, rental: Rental) -> None:
        listed = self.provider.read_instance(rental.listed)
        release = partial(self.rentals.release, rental)
        costs = f"it costs ${rental.hourly:.3f}/h"
        is_done = rental.position not in self.rentals.places.needed()
        patience = max(UNUSED_SECONDS, 60 * self.wanted.keep_machines if is_done else 0)
        if listed and listed.image_is_missing and not self.rentals.image_has_run():
            message = f"The image {self.wanted.image} cannot be pulled ({listed.status_message})."
            raise RunFailed(Reason.JOB_ERROR, f"{message} Check its name.")
        if listed and listed.hopeless:
            release(listed.hopeless, blamed=True)
        elif fault := self._reported_fault(rental):
            release(str(fault), blamed=True, code=fault.code)
        elif self.wanted.max_price and rental.hourly > self.wanted.max_price + PRICE_TOLERANCE:
            release(f"{costs}, above max-price", blamed=True)
        elif self.rentals.is_above_shown_price(rental):
            release(f"{costs}, above the price that was shown", blamed=True)
        elif time.monotonic() - self._used_at.setdefault(rental.position, time.monotonic()) > patience:
            release("no worker uses it", blamed=False)

    async def _watch_speeds(self) -> None:
        while True:
            await self.clock.sleep(STRAGGLER_SECONDS)
            if straggler := await db(find_straggler, self.rentals):
                await self._relieve(straggler)

    async def _relieve(self, straggler: Straggler) -> None:
        rental = straggler.rental
        could_go_direct = rental.pk in self._started_by_proxy - self._by_proxy - self._reconnected
        if straggler.is_by_link and could_go_direct:
            self._reconnected.add(rental.pk)
            self._note(f"{rental} is slow through the proxy, so its workers restart on its direct port.")
            await finish_all(machine.close() for machine in self._machines[rental.pk].values())
            return
        try:
            better = await self.renter.best_offers(instead_of=rental)
        except ProviderError as error:
            logger.debug("%s is slow, and nothing can replace it. %s", rental, error)
            return
        can_pay, own = await db(self.rentals.price_check, instead_of=rental), offer_of(rental)
        # What its speed really buys, against what the next offer promises.
        if own and self.wanted.gpus != 0:
            gain = better[0].speed_per_dollar * straggler.lag.overall / (own.speed_per_dollar or 1)
        else:
            gain = rental.hourly * straggler.lag.overall / (better[0].hourly or 1)
        if gain >= WORTH_REPLACING and can_pay(better[:1]):
            await db(self.rentals.release, rental, str(straggler), blamed=True, code=ReasonCode.SLOW)

    async def _report_lost(self) -> None:
        """Says why each machine was lost, and ends its streams, which may only have gone silent."""
        lost = self.rentals.mine().filter(phase__in=(Phase.RELEASING, Phase.GONE)).exclude(instance_id=None)
        for rental in await db(list, lost.exclude(pk__in=self._reported_lost)):
            self._reported_lost.add(rental.pk)
            self._note(f"Releasing {rental}: {rental.reason}.", warning=True)
            await finish_all(machine.close() for machine in self._machines[rental.pk].values())

    async def _watch_check_ins(self) -> None:
        """One task for each position that the run has had."""
        tasks = Tasks[None]()

        async def follow() -> None:
            followed: set[int] = set()
            while True:
                for position in self.rentals.places.needed().keys() - followed:
                    followed.add(position)
                    tasks.start(self._keep_checking_in(position))
                self._needs_changed.clear()
                await self._needs_changed.wait()

        tasks.start(follow())
        await tasks.outcome()

    async def _keep_checking_in(self, position: int) -> None:
        has_warned = False
        while True:
            await asyncio.sleep(self._check_in_seconds)
            try:
                if rental := await db(self.rentals.at, position):
                    await self._check_in(rental)
                    await self._report_missing_watchdog(position)
                has_warned = False
            except NodeError as error:
                if rental and rental.phase == Phase.READY and not has_warned:
                    has_warned = True
                    cause = login.for_viewers(error)
                    self._note(f"A fresh login to {rental} failed. {cause} Trying again.", warning=True)

    async def _report_missing_watchdog(self, position: int) -> None:
        rental = await db(self.rentals.at, position)  # A refusal may have erased the one that was there.
        if not rental or rental.phase != Phase.READY or rental.watched:
            return
        if rental.pk not in self._reported_unwatched:
            self._reported_unwatched.add(rental.pk)
            self._note(
                f"{rental} shows no working watchdog. If this coordinator vanishes, it will go on billing.",
                warning=True,
            )

    async def _read_last_traffic(self, rental: Rental) -> None:
        """The run's end must be stored whatever happens here."""
        try:
            async with asyncio.timeout(LAST_READING_SECONDS):
                await login.check_in(self.provider, rental)
        except (NodeError, TimeoutError) as error:
            logger.debug("%s: its last traffic could not be read: %r", rental, error)
        except Exception:
            logger.exception("The last traffic of %s could not be charged.", rental)

    def _note(self, text: str, *, warning: bool = False) -> None:
        logger.debug("%s", text)
        self.recorder.event(Kind.NOTE, text=text, warning=warning)
