"""Claims runs and sees each to its end. `serve`, `scheduler` and `train` all host this."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from django.conf import settings
from django.db import Error, transaction

from scheduler_app import actions, notify
from scheduler_app.actions import inventory
from scheduler_app.actions.control import hand_back
from scheduler_app.actions.jobs import discard_unused
from scheduler_app.backends import local
from scheduler_app.backends.cloud.reconciler import reconcile
from scheduler_app.database import Lease, db, in_lease_thread
from scheduler_app.engine.driver import load_engine
from scheduler_app.errors import RoundhouseError
from scheduler_app.history.chores import fire_schedules, record_results
from scheduler_app.models import LIVE, Coordinator, JobRun, Node, State
from scheduler_app.models.locks import lock
from scheduler_app.runner import claims
from scheduler_app.runner.execution import Ending, Execution

POLL_SECONDS = 0.5
IDLE_SECONDS = 5.0  # added to each chore's pause while every run has ended
TIDY_SECONDS = 3600.0
SHUT_DOWN = "Its coordinator was shut down."
logger = logging.getLogger(__name__)

# Each runs after recovery, then again after so many seconds, and once more on the way out.
CHORES: list[tuple[Callable[[], Awaitable[None]], float]] = [
    (notify.chore, 2.0),
    (reconcile, 1.0),
    (record_results, 2.0),
    (fire_schedules, 2.0),
]


def handed_back(run: JobRun) -> None:
    hand_back(run, SHUT_DOWN)


class Scheduler:
    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator = coordinator
        self.executions: dict[Execution, asyncio.Task[None]] = {}
        self._woken = asyncio.Event()
        self._busy = asyncio.Event()  # some run is waiting or live, here or elsewhere
        self._ending: Ending | None = None

    def wake(self) -> None:
        self._woken.set()

    def shut_down(self, ending: Ending = handed_back) -> None:
        """Makes `run` return, once every run has checkpointed and been left as `ending` says."""
        self._ending = self._ending or ending
        for execution in self.executions:
            execution.interrupt(self._ending)
        self.wake()

    async def run(self) -> None:
        """Until shut down or, for a `train`, until its own runs have ended."""
        await _logged(db(actions.release_abandoned))
        chores = [(self._check_new_nodes, POLL_SECONDS), (self._prepare_to_inherit, 2.0), *CHORES]
        chores.append((lambda: db(discard_unused), TIDY_SECONDS))
        tasks = [asyncio.create_task(self._repeat(*chore), name="chore") for chore in chores]
        tasks.append(asyncio.create_task(self._keep_lease(), name="lease"))
        try:
            while self.executions or not self._ending:
                self._woken.clear()
                await _logged(self._look_for_work())
                await _wait(self._woken, POLL_SECONDS)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await in_lease_thread(lambda: None)  # a renewal that is under way would bring the row back
        await _logged(db(self._leave))
        await asyncio.gather(*(_logged(chore()) for chore, _ in CHORES))

    async def _keep_lease(self) -> None:
        while True:
            await _logged(in_lease_thread(self.coordinator.renew))
            await asyncio.sleep(min(2.0, settings.ROUNDHOUSE_LEASE_SECONDS / 10))

    async def _repeat(self, chore: Callable[[], Awaitable[None]], seconds: float) -> None:
        while True:
            was_busy = self._busy.is_set()  # so that the pass after the last run's end comes on time
            await _logged(chore())
            await asyncio.sleep(seconds)
            if not was_busy:
                await _wait(self._busy, IDLE_SECONDS)

    async def _look_for_work(self) -> None:
        if self._ending:
            return
        unfinished = JobRun.objects.filter(state__in=(State.PENDING, *LIVE))
        if self.coordinator.takes_queue and not await db(unfinished.exists):
            self._busy.clear()
            return
        self._busy.set()
        await db(actions.release_abandoned)
        await db(self._release_forgotten, [execution.lease.run_id for execution in self.executions])
        # In one call to the database thread: each would wait behind a write of a live run.
        claimed: list[Lease] = []
        try:
            await db(claimed.extend, claims.claim_share(self.coordinator))
        finally:
            for lease in claimed:
                self._start(lease)
        if not (self.coordinator.takes_queue or self.executions or await db(self.coordinator.runs.exists)):
            self.shut_down()

    async def _check_new_nodes(self) -> None:
        await inventory.check_all(await db(claims.unchecked_nodes, self.coordinator))

    async def _prepare_to_inherit(self) -> None:
        """A scheduler that has been idle imports torch while another's lease runs out, not afterwards."""
        if backends := await db(claims.backends_to_inherit, self.coordinator):
            if Node.Backend.LOCAL in backends:
                await asyncio.to_thread(local.warm_up)
            await load_engine()

    def _start(self, lease: Lease) -> None:
        execution = Execution(lease)
        self.executions[execution] = asyncio.create_task(
            self._see_through(execution), name=f"run-{lease.run_id}"
        )
        if self._ending:
            execution.interrupt(self._ending)

    async def _see_through(self, execution: Execution) -> None:
        await _logged(execution.run())
        del self.executions[execution]
        self.wake()

    def _release_forgotten(self, executing: list[int]) -> None:
        """A run whose end could not be stored is still marked as ours."""
        forgotten = self.coordinator.runs.filter(state__in=LIVE).exclude(pk__in=executing)
        if forgotten.exists():
            with transaction.atomic():
                for run in lock(forgotten):
                    hand_back(run, "The database failed while it ran.")

    @transaction.atomic
    def _leave(self) -> None:
        assert self._ending
        for run in lock(self.coordinator.runs.all()):
            self._ending(run)
        Coordinator.objects.filter(pk=self.coordinator.pk).delete()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def _logged(work: Awaitable[object]) -> None:
    """One failure must not end the other runs, and the next try may well succeed."""
    try:
        await work
    except (Error, RoundhouseError) as error:
        logger.warning("%s", error)
    except Exception:
        logger.exception("The scheduler met a fault, and goes on.")
