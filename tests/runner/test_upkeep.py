"""What a scheduler does beside its runs."""

import asyncio
import os
import threading
from contextlib import asynccontextmanager

from scheduler_app import actions
from scheduler_app.database import db
from scheduler_app.models import Coordinator, Job
from scheduler_app.models.jobs import stored_file
from scheduler_app.runner.scheduler import Scheduler
from tests.reports.stored import store
from tests.support import until


@asynccontextmanager
async def scheduling():
    scheduler = Scheduler(await db(Coordinator.for_this_process, takes_queue=True))
    task = asyncio.create_task(scheduler.run())
    await asyncio.sleep(0)  # lets it begin
    try:
        yield
    finally:
        scheduler.shut_down()
        await task


def test_the_lease_is_renewed_while_the_database_thread_is_busy(transactional_db, settings):
    settings.ROUNDHOUSE_LEASE_SECONDS = 1

    def hold_the_thread():
        assert threading.current_thread().name.startswith("runner-database")
        before = Coordinator.objects.get().lease_until
        until(Coordinator.objects.filter(lease_until__gt=before).exists)

    async def main():
        async with scheduling():
            await db(hold_the_thread)

    asyncio.run(main())
    assert not Coordinator.objects.exists()


def test_a_scheduler_removes_old_jobs_and_files_that_nothing_uses(transactional_db, write_job):
    unused, used = actions.snapshot(write_job()), store(state="KILLED").job
    Job.objects.update(created_at="2020-01-01T00:00Z")
    orphan, fresh = stored_file("a" * 64), stored_file("b" * 64)
    for path in (orphan, used.bundle):
        path.touch()
        os.utime(path, (0, 0))
    fresh.touch()

    async def main():
        async with scheduling():
            await asyncio.to_thread(until, lambda: not orphan.exists())

    asyncio.run(main())
    assert list(Job.objects.all()) == [used]
    assert [path.exists() for path in (unused.bundle, used.bundle, fresh)] == [False, True, True]
    for path in (used.bundle, fresh):
        path.unlink()
