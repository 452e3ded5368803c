"""One claimed run, from its first worker to its stored end."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from django.conf import settings

from scheduler_app import reserve
from scheduler_app.actions.control import end_as_stopped
from scheduler_app.actions.datasets import starting_weights
from scheduler_app.actions.secrets import secrets_for, sent_with
from scheduler_app.backends.fleet import Fleet, fleet_for
from scheduler_app.backends.orphans import end_orphans, nodes_with_orphans
from scheduler_app.database import Lease, LeaseLost, db
from scheduler_app.engine.ports import Assignment
from scheduler_app.engine.tasks import alongside, uninterrupted
from scheduler_app.engine.training import train
from scheduler_app.errors import RoundhouseError, RunFailed
from scheduler_app.models import JobRun, Reason, State
from scheduler_app.models.connections import was_cut_off
from scheduler_app.models.jobs import data_store
from scheduler_app.reports.run.breakdown import account_so_far
from scheduler_app.runner.recording import DatabaseRecorder

DATABASE_FAILED = "The database failed while it ran. It goes on from its checkpoint."
Ending = Callable[[JobRun], None]
logger = logging.getLogger(__name__)


class Interrupted(RoundhouseError):
    def __init__(self, ending: Ending) -> None:
        self.ending = ending


def start_again(run: JobRun, why: str = DATABASE_FAILED) -> None:
    """A `train` keeps its run."""
    if run.stop_requested:
        return end_as_stopped(run)
    owner = None if run.queued else run.owner
    run.let_go(State.PENDING, why)
    run.owner = owner
    return run.save(update_fields=["owner"])


class Execution:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.recorder = DatabaseRecorder(lease)
        self._interruption: Ending = end_as_stopped
        self._run: JobRun | None = None
        self._goes_on = False  # in another attempt, which will take its workers over

    def interrupt(self, ending: Ending) -> None:
        """The run checkpoints, ends its workers, and is then left as `ending` says."""
        if not self.recorder.stop_requested.is_set():
            self._interruption = ending
            self.recorder.stop_requested.set()

    async def run(self) -> None:
        try:
            await self.recorder.finish(await self._outcome())
            if not self._goes_on and (run := self._run) and run.spec.backend == "inventory":
                nodes = await db(lambda: nodes_with_orphans(run, while_live=True))
                await end_orphans(run.label, nodes, keeps_state=False)
        except LeaseLost:  # its new owner carries on
            await db(self._discard_late_checkpoints)

    async def _outcome(self) -> Ending:
        try:
            message = await alongside(self._train(), self._keep_flushing())
        except Interrupted as interrupted:
            return interrupted.ending
        except LeaseLost:
            raise
        except RunFailed as failure:
            reason, message = failure.reason, str(failure)
        except RoundhouseError as error:
            reason, message = Reason.SYSTEM_ERROR, str(error)
        except Exception as error:
            if was_cut_off(error):
                logger.warning("The database failed (%s). The run starts again from its checkpoint.", error)
                return start_again
            logger.exception("Run %s failed inside Roundhouse.", self.lease.run_id)
            reason, message = (
                Reason.SYSTEM_ERROR,
                f"A fault in Roundhouse: {error!r}. The run can be resumed.",
            )
        else:
            return partial(self._finished, message)
        return lambda run: run.let_go(State.FAILED, message, reason)

    def _finished(self, message: str, run: JobRun) -> None:
        was_steered = self._run and self._run.settings != run.settings
        if was_steered and not (message or run.is_script) and run.extent.done < run.extent.total:
            start_again(run, "It was made longer during its last round, and goes on from there.")
        else:
            run.let_go(State.FINISHED, message)

    async def _train(self) -> str:
        assignment, fleet = await db(self._prepare)
        try:
            # The fleet is watched until the last files are in, or a rented machine would destroy itself.
            return await alongside(self._train_until_stopped(assignment, fleet), fleet.watch())
        finally:
            await uninterrupted(fleet.close())

    async def _train_until_stopped(self, assignment: Assignment, fleet: Fleet) -> str:
        if digest := self._run and self._run.experiment.init_digest:
            # In the database's thread, hashing them would hold up every run.
            weights = await asyncio.to_thread(starting_weights, digest)
            assignment = replace(assignment, starting_weights=weights)
        return await alongside(train(assignment, fleet, self.recorder), self._await_stop())

    async def _keep_flushing(self) -> None:
        try:
            await self.recorder.keep_flushing()
        except Exception as error:
            self._goes_on = isinstance(error, LeaseLost) or was_cut_off(error)
            raise

    async def _await_stop(self) -> None:
        await self.recorder.stop_requested.wait()
        self._goes_on = self._interruption is not end_as_stopped and bool(self._run and self._run.queued)
        raise Interrupted(self._interruption)

    def _discard_late_checkpoints(self) -> None:
        """Those that this attempt wrote, but could no longer point to."""
        if run := JobRun.objects.filter(pk=self.lease.run_id).first():
            kept = {run.folder / str(value) for pointer in run.checkpoints for value in pointer.values()}
            for path in set(run.folder.glob(f"attempt-{self.lease.attempt}/*")) - kept:
                path.unlink(missing_ok=True)

    def _prepare(self) -> tuple[Assignment, Fleet]:
        reserve.hold()
        run = JobRun.objects.select_related("experiment__job", "experiment__project").get(
            pk=self.lease.run_id
        )
        experiment = run.experiment
        job = run.job
        self._run = run
        self.recorder.settings = run.settings
        owner = hashlib.sha256(f"{experiment.project.name}/{job.name}".encode()).hexdigest()[:8]
        assignment = Assignment(
            settings=run.spec,
            attempt=self.lease.attempt,
            folder=run.folder,
            checkpoints=run.checkpoints,
            bundle=job.bundle,
            entry=job.entry,
            outline=job.outline,
            cache_name=f"{re.sub(r'[^A-Za-z0-9_]', '-', job.name)[:40]}-{owner}",
            data=experiment.data_sources(),
            data_store=data_store(),
            secrets=secrets_for(run.spec, queued=run.queued, sent=sent_with(experiment)),
            link_timeout=settings.ROUNDHOUSE_LINK_TIMEOUT,
            goes_on=lambda: self._goes_on,
            node_wait=settings.ROUNDHOUSE_NODE_WAIT,
            account=account_so_far(run),
        )
        return assignment, fleet_for(run, self.lease, self.recorder)
