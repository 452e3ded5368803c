import asyncio
from contextlib import asynccontextmanager

import pytest

from scheduler_app import actions
from scheduler_app.actions.control import hand_back
from scheduler_app.backends.cloud.fleet import RentedFleet
from scheduler_app.backends.cloud.reconciler import reconcile
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.ssh import loopback
from scheduler_app.database import db
from scheduler_app.models import Coordinator, JobRun, Rental, State
from scheduler_app.runner.claims import claim_next
from scheduler_app.runner.recording import DatabaseRecorder
from tests.support import PATIENCE, eventually, need
from tests.vast import RENTING


class Attempt:
    """A claimed run's real fleet, with a test in the place of the engine."""

    def __init__(self, coordinator):
        self.lease = claim_next(coordinator)
        self.run = JobRun.objects.get(pk=self.lease.run_id)
        self.recorder = DatabaseRecorder(self.lease)
        self.fleet = RentedFleet(self.run, self.lease, self.recorder, get_provider())
        self.statuses = []

    async def place(self, rank=0):
        placing = asyncio.create_task(self.fleet.place(rank, self.statuses.append))
        done, _ = await asyncio.wait([placing, self.watch], return_when=asyncio.FIRST_COMPLETED)
        placing.cancel()
        return done.pop().result()

    def abandon(self):
        """As is done for a coordinator that was killed."""
        with self.lease.writing() as run:
            hand_back(run, "Killed.")

    async def noted(self, text):
        await eventually(self.run.events.filter(kind="note", data__text__icontains=text).exists)

    async def __aenter__(self):
        self.watch = asyncio.create_task(self.fleet.watch())
        self.flushing = asyncio.create_task(self.recorder.keep_flushing())
        return self

    async def __aexit__(self, *_):
        await cancel(self.watch, self.flushing)
        await self.fleet.close()
        if await db(self.lease.rows().exists):
            await self.recorder.finish(lambda run: run.let_go(State.FINISHED))


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def reconciling():
    async def repeat():
        while True:
            await reconcile()
            await asyncio.sleep(0.2)  # a scheduler pauses for a second

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        if task.done():
            task.result()
        await cancel(task)


async def reconcile_until(condition):
    async with reconciling(), asyncio.timeout(PATIENCE):
        await eventually(condition)


def nothing_open():
    return not Rental.objects.open().exists()


async def rentals():
    return await db(lambda: list(Rental.objects.all()))


@pytest.fixture
def submit(transactional_db, write_job):
    """Submits a renting experiment, and returns its coordinator."""

    def run(user=None, **settings):
        coordinator = Coordinator.for_this_process(takes_queue=False)
        actions.submit(
            actions.snapshot(write_job()),
            RENTING | {"nodes": 1} | settings,
            coordinator=coordinator,
            user=user,
        )
        return coordinator

    return run


@pytest.fixture
def attempt(vast, submit):
    """An Attempt beside a reconciler. When it ends, nothing of ours may be left at the stand-in."""

    @asynccontextmanager
    async def start(*faults, **settings):
        stranger = vast.rent_by_hand("someone-elses")
        coordinator = await db(submit, **settings)
        for fault in faults:
            vast.faults.arm(fault)
        async with reconciling(), await db(Attempt, coordinator) as attempt:
            yield attempt
        await reconcile_until(nothing_open)
        assert vast.instances == [stranger]
        assert all(vast.faults.fired[fault] for fault in faults)

    return start


@pytest.fixture
def pass_time(tmp_path, monkeypatch):
    """Moves the clock of the stand-in's instances, whose `sleep` is short."""
    tools, now = tmp_path / "tools", [0]
    tools.mkdir()
    for name, script in {"date": f"cat {tools}/now", "sleep": f"exec {need('sleep')} 0.1"}.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    monkeypatch.setattr(loopback, "SYSTEM_PATH", f"{tools}:{loopback.SYSTEM_PATH}")

    def advance(seconds):
        now[0] += seconds
        (tools / "next").write_text(str(now[0]))
        (tools / "next").replace(tools / "now")

    advance(0)
    return advance
