"""Stores what the engine reports, in batches, for as long as this process owns the run."""

import asyncio
import logging
import time as clock
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from django.conf import settings
from django.db import InterfaceError, InternalError, OperationalError

from scheduler_app import reserve
from scheduler_app.database import Lease, db_in_turn
from scheduler_app.engine.events import Kind, RoundRecord, strict_json
from scheduler_app.errors import RunFailed
from scheduler_app.models import JobRun, State
from scheduler_app.reports.figures.step_store import Report
from scheduler_app.reports.money.costs import running_cost
from scheduler_app.runner.batch import Batch
from scheduler_app.runner.logbook import Logbook
from scheduler_app.runner.worker_records import StoredWorker
from scheduler_app.spec.settings import Settings

BATCH_SECONDS = 0.1
CURVE_SECONDS = 2.0  # each write adds a row to every curve
Result = TypeVar("Result")
logger = logging.getLogger(__name__)


class DatabaseRecorder:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.stop_requested = asyncio.Event()
        self._stored_settings: dict[str, Any] = {}  # as of the last write
        self._settings_seen = asyncio.Event()
        self.settings: dict[str, Any] = {}  # that the engine has
        self._batch = Batch()
        self._logbook = Logbook(of_script=False)  # training begins with a rewind, which replaces it
        self._may_hold_records = lease.attempt > 1
        self._curves: list[Report] = []
        self._curves_due_at = 0.0
        self._disk_was_full = False
        self._workers: list[StoredWorker] = []
        self._state: tuple[str, str] = (State.STARTING, "")
        self._unwritten: deque[Batch] = deque()  # only the database thread takes from it

    @property
    def _is_script(self) -> bool:
        return self.settings["args"] is not None

    def state(self, state: str, message: str = "") -> None:
        if (state, message) != self._state:
            self._state = (state, message)
            self._batch.run |= {"state": state, "message": message}
            self.event(Kind.STATE, state=state, reason=None, message=message)

    def worker(self, rank: int) -> StoredWorker:
        self._workers.append(StoredWorker(rank))
        return self._workers[-1]

    def round(self, record: RoundRecord) -> None:
        # A script's loss comes with its metrics.
        self._batch.rounds.append(vars(record) | ({"loss": None} if self._is_script else {}))
        self._batch.run["rounds_done"] = record.number + 1

    def metrics(self, round: int, samples: int, values: dict[str, float]) -> None:
        if any(name.startswith("eval/") for name in values):
            self._logbook.evaluate(round, samples, values)
        elif values:
            self._logbook.close_round(round, samples, values)

    def curves(self, rank: int, points: dict[str, list[tuple[int, float]]]) -> None:
        self._curves.append((rank, points))
        self._logbook.log(rank, points)

    def result(self, values: dict[str, float]) -> None:
        self._batch.run["result"] = strict_json(values)

    def account(self, totals: dict[str, Any], steps: int) -> None:
        self._batch.run |= {"account": totals, "steps_done": steps}
        self._logbook.reach(steps)
        if self._batch.rounds:  # An account follows each round at once.
            self._batch.rounds[-1].setdefault("last_step", steps)

    def planned(self, steps: int) -> None:
        self._batch.run["steps_planned"] = steps

    def sending(self, figures: dict[str, Any]) -> None:
        self._batch.run["sending"] = figures

    def rewind(self, rounds: int, evaluated: int, steps: int) -> None:
        if self._may_hold_records:
            self._curves_due_at = 0.0
            self._close_batch()
            self._batch.rewind = (rounds, evaluated, steps)
            self._batch.run |= {"rounds_done": rounds, "result": {}}
            self.event(Kind.REWIND, round=rounds, steps=steps)
        self._may_hold_records = True
        self._logbook = Logbook(rounds, of_script=self._is_script)

    def event(
        self,
        kind: Kind,
        *,
        time: float | None = None,
        round: int | None = None,
        rank: int | None = None,
        duration: float | None = None,
        bytes: int | None = None,
        error: str = "",
        **data: Any,
    ) -> None:
        row = {"kind": kind, "time": time or clock.time(), "round": round, "rank": rank, "duration": duration}
        self._batch.events.append(row | {"bytes": bytes, "error": error, "data": strict_json(data)})

    async def commit_checkpoints(self, pointers: list[dict[str, Any]]) -> None:
        self._batch.run["checkpoints"] = pointers
        self._curves_due_at = 0.0
        await self.flush()

    async def keep_flushing(self) -> None:
        while True:
            await self.flush()
            if self._disk_was_full:
                raise RunFailed.full_disk(settings.ROUNDHOUSE_HOME, "the disk is full")
            await asyncio.sleep(BATCH_SECONDS)

    async def flush(self) -> None:
        """Raises LeaseLost. A database that is restarting is waited for, and nothing is dropped meanwhile."""
        self._close_batch()
        if await self._patiently(self._write):
            self.stop_requested.set()
        self._settings_seen.set()

    def _close_batch(self) -> None:
        batch = self._batch
        self._batch = Batch()
        batch.metrics = self._logbook.take_rows()
        if self._curves and clock.monotonic() >= self._curves_due_at:
            batch.curves = self._curves
            self._curves = []
            self._curves_due_at = clock.monotonic() + CURVE_SECONDS
        batch.workers = [(worker, changes) for worker in self._workers if (changes := worker.take())]
        self._workers = [worker for worker in self._workers if not worker.has_ended]
        if batch != Batch():
            self._unwritten.append(batch)

    async def next_settings(self) -> Settings:
        while not self._stored_settings or self._stored_settings == self.settings:
            self._settings_seen.clear()
            await self._settings_seen.wait()
        self.settings = self._stored_settings
        return Settings.model_validate(self.settings)

    async def finish(self, end: Callable[[JobRun], None]) -> None:
        def write() -> None:
            with self.lease.writing(durable=True) as run:
                end(run)

        self._logbook.end()
        self._curves_due_at = 0.0
        await self.flush()
        await self._patiently(write)

    def _write(self) -> bool:
        while self._unwritten:
            batch = self._unwritten[0]
            with self.lease.writing(durable="checkpoints" in batch.run) as run:
                # A commit may have gone through although the connection broke before it said so.
                if run.last_batch != batch.key:
                    _note_costs(run, batch)
                    batch.write(run)
                self._stored_settings = run.settings
            self._unwritten.popleft().committed()
        return self.lease.stop_requested()

    async def _patiently(self, work: Callable[[], Result]) -> Result:
        deadline = clock.monotonic() + settings.DATABASE_PATIENCE
        while True:
            try:
                return await db_in_turn(work)
            except (OperationalError, InterfaceError, InternalError) as error:
                if reserve.disk_is_full():
                    self._disk_was_full = True
                    if reserve.spend():
                        continue
                if clock.monotonic() > deadline:
                    raise RunFailed(
                        "system_error", f"The database failed: {error}. Mend that, then resume."
                    ) from None
                logger.warning("The database failed (%s). Trying again.", error)
                await asyncio.sleep(1)


def _note_costs(run: JobRun, batch: Batch) -> None:
    if batch.rounds and (cost := running_cost(run)):
        for row in batch.rounds:
            row.update(cost_usd=cost.at(row["started_at"] + row["seconds"]), hourly_usd=cost.hourly)
