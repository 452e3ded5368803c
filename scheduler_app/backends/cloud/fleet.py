"""The rented machines of one attempt at a run: from a rental to a started worker.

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
from scheduler_app.backends.cloud.check_ins import CheckIns
from scheduler_app.backends.cloud.provider import Provider
from scheduler_app.backends.cloud.reconciler import poll_instances
from scheduler_app.backends.cloud.rentals import RunRentals
from scheduler_app.backends.cloud.renter import Renter
from scheduler_app.backends.cloud.watch import Unusable, Watch
from scheduler_app.backends.launch import start_worker
from scheduler_app.backends.tasks import finish_all
from scheduler_app.database import Lease, LeaseLost, db
from scheduler_app.engine.events import Kind
from scheduler_app.engine.ports import Placement, Recorder
from scheduler_app.errors import MachineUnfit, NodeError, RunFailed
from scheduler_app.models import JobRun, Node, Reason, Rental
from scheduler_app.models.rentals import WANTED, Phase

BOOT_SHARE = 2 / 3  # of setup-timeout, so 40 minutes by default
LOGIN_SECONDS = 300.0
DIRECT_SECONDS = 30.0  # The direct port may be listed late, and it is much faster than the proxy.
RETRY_SECONDS = 5.0
BEGIN_WAIT_SECONDS = 15.0

Status = Callable[[str], None]
Result = TypeVar("Result")
logger = logging.getLogger(__name__)


class RentedFleet:
    def __init__(self, run: JobRun, lease: Lease, recorder: Recorder, provider: Provider) -> None:
        self.wanted = run.spec
        self.recorder = recorder
        self.provider = provider
        self.clock = provider.clock
        self.rentals = RunRentals(run, lease, provider)
        self.renter = Renter(self.rentals, self._note)
        self._check_ins = CheckIns(self.rentals, self._note)
        self._watch = Watch(self.renter, self._check_ins, self._note)
        self._adopted = self.rentals.adopt()
        self._proven = {rental.pk for rental in self._adopted if rental.phase == Phase.READY}
        self._locks: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)  # by position
        self._placed_ranks: set[int] = set()
        self._may_compile = self.wanted.compile or job_needs.may_compile(run.job)
        self._is_dry_run = bool(run.experiment.dry_run_of)
        self._compiler_tried: set[int] = set()

    async def place(self, rank: int, status: Status) -> Placement:
        self.rentals.places.released.discard(rank)
        self._check_ins.needs_changed.set()
        place = self.rentals.places[rank]
        position = place.position
        self._watch.used_at[position] = time.monotonic()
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
        self._check_ins.needs_changed.set()
        await self._watch.release_unneeded("the run has fewer workers now")

    async def release(self, rank: int) -> None:
        self.rentals.places.released.add(rank)
        # A next run is spared renting anew, if this one ends before the machine counts as unused.
        if not (self.wanted.keep_machines or await db(self.rentals.is_awaited)):
            await self._watch.release_unneeded("its work is done")

    async def trade(self, rank: int, other: int) -> None:
        await db(self.rentals.trade, rank, other)

    async def watch(self) -> None:
        if self._adopted:
            self._note(f"Using the experiment's machines: {', '.join(map(str, self._adopted))}.")
        await self._watch.keep()

    async def close(self) -> None:
        """The machines stay rented. The reconciler sees to those that do not wait for a next run."""
        await self._check_ins.close()
        await db(self.rentals.close)
        await finish_all(
            machine.close() for ranks in self._watch.machines.values() for machine in ranks.values()
        )
        used = await db(lambda: list(self.rentals.mine().open().select_related("node").ever_reached()))
        await finish_all(map(self._check_ins.read_last_traffic, used))
        await self._watch.report_lost()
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

    # Waiting for the user's next run.

    async def _leave_waiting(self) -> None:
        if any(not rental.checked_in_at for rental in await db(self.rentals.held)):
            with suppress(TimeoutError):  # A typo ends a run on its first machine, as the others come up.
                async with asyncio.timeout(BEGIN_WAIT_SECONDS):
                    await poll_instances(self.provider)
        for rental in await db(self.rentals.held):
            with suppress(RunFailed):  # The run has its outcome already.
                await db(self._watch.release_if_useless, rental)
        await self._watch.report_lost()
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
        await self._check_ins.check_in(rental, by_proxy=by_proxy)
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

    async def _start(self, rank: int, slot: int, status: Status, rental: Rental, waited: float) -> Placement:
        node, workers = rental.node, self.wanted.workers_per_machine
        assert node
        if self.wanted.gpus != 0 and len(node.facts["gpus"]) < self.wanted.gpus_per_machine:
            raise Unusable(f"it shows {len(node.facts['gpus'])} of its {self.wanted.gpus_per_machine} GPUs")
        if fault := await db(self._watch.reported_fault, rental):
            raise fault
        gpus = allotment.gpus(self.wanted, [gpu["uuid"] for gpu in node.facts["gpus"]], slot)
        # A GPU is checked on a new machine, and again after a worker was lost, in case it was the cause.
        if gpus and (rank in self._placed_ranks or rental.pk not in self._proven):
            status(f"{rental}: checking its GPU")
            await self._check_gpus(
                rental,
                node,
                gpus,
                has_trained=slot in self._watch.machines[rental.pk] or rental.pk in self._proven,
            )
        machine = self._watch.machines[rental.pk][slot] = inventory.machine_for(node)
        stream = await start_worker(machine)
        await db(self.rentals.mark_ready, rental, rank, slot)
        self._placed_ranks.add(rank)
        if rental.pk in self._check_ins.by_proxy:
            self._watch.started_by_proxy.add(rental.pk)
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

    def _note(self, text: str, *, warning: bool = False) -> None:
        logger.debug("%s", text)
        self.recorder.event(Kind.NOTE, text=text, warning=warning)
