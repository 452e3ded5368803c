"""Performs the commands of a RunState, and tells it what happens.

This module does not import torch, so workers start up while the coordinator is still doing that.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from scheduler_app.engine.clock import AwakeClock
from scheduler_app.engine.core import vocabulary as v
from scheduler_app.engine.core.roster import Phase
from scheduler_app.engine.core.state import RunState
from scheduler_app.engine.files.job_files import RunFiles
from scheduler_app.engine.files.masking import SHORTEST_SECRET, is_maskable
from scheduler_app.engine.ports import Assignment, Placer, Recorder
from scheduler_app.engine.records.account import Account
from scheduler_app.engine.records.timeline import Timeline
from scheduler_app.engine.sessions.data_feed import RunData
from scheduler_app.engine.sessions.session import WorkerSession
from scheduler_app.engine.tasks import Tasks, uninterrupted
from scheduler_app.engine.terms import policy_of, setup_for
from scheduler_app.protocol.messages import Train
from scheduler_app.worker.imports import import_quickly

if TYPE_CHECKING:
    from scheduler_app.engine.aggregator import Aggregator

logger = logging.getLogger(__name__)


async def load_engine() -> None:
    await asyncio.to_thread(import_quickly, "scheduler_app.engine.aggregator")


class Driver:
    aggregator: "Aggregator"
    session_class: Callable[[int, Any], WorkerSession] = WorkerSession

    def __init__(self, assignment: Assignment, placer: Placer, recorder: Recorder) -> None:
        self.assignment, self.placer, self.recorder = assignment, placer, recorder
        self.state = RunState(policy_of(assignment))
        self.clock, self.timeline, self.tasks = AwakeClock(), Timeline(recorder), Tasks[str]()
        self.account = Account(assignment.account)
        self.files = RunFiles(assignment, self.timeline)
        self.data = RunData(self)
        self.sessions: dict[int, WorkerSession] = {}  # each rank's latest
        self.has_aggregator = asyncio.Event()
        self.replied = asyncio.Event()  # a worker has answered a request, or has been lost
        self._timer: asyncio.TimerHandle | None = None
        self._building: dict[int, str] = {}
        self._first_lr = assignment.settings.lr

    @property
    def live_sessions(self) -> list[WorkerSession]:
        return [session for _, session in sorted(self.sessions.items()) if session.is_live]

    async def run(self) -> str:
        self.assignment.folder.mkdir(parents=True, exist_ok=True)
        self._warn_of_short_secrets()
        self.handle(v.TimePassed())
        self.tasks.start(self.clock.keep_running())
        self.tasks.start(self._load())
        self.tasks.start(self._follow_settings())
        self.tasks.start(self.data.keep_checking())
        ending = "KILLED"
        try:
            try:
                message = await self.tasks.decided(before_cancelling=self._before_stopping)
            finally:
                await uninterrupted(self._end_tasks())
            self.files.check_none_are_left()
            await self.data.check_at_the_end()
            ending = "FINISHED"
            return message
        finally:
            if ending != "FINISHED" and self.state.schedule:
                self.record_account()
            for session in self.sessions.values():
                session.record.ended(ending, exit_code=0 if ending == "FINISHED" else None)
            if self.has_aggregator.is_set():
                await uninterrupted(self.aggregator.close())

    def may_take_over(self, rank: int) -> bool:
        """Whether the rank's next worker may be one that is still training."""
        return self.may_be_there(rank)

    def may_be_there(self, rank: int) -> bool:
        if earlier := self.sessions.get(rank):
            return earlier.may_be_left
        # After going back, what the node has kept is from the rounds that were dropped.
        return not any(pointer.get("went_back") for pointer in self.assignment.checkpoints[:1])

    async def save_what_workers_hold(self) -> None:
        """On every way out, while the sessions are still alive. The state takes no more events by then."""
        await self.files.collect_last(self.sessions.values())

    async def _end_tasks(self) -> None:
        try:
            if not self.assignment.goes_on():  # or else the next attempt takes the workers over
                await self.save_what_workers_hold()
        finally:
            await self.tasks.end_all()

    def handle(self, event: v.Event) -> None:
        if self.tasks.are_over:
            return
        name, now = self.assignment.folder.name, self.clock.now()
        try:
            logger.debug("%s: %.400s", name, event)
            for command in self.state.handle(event, now):
                logger.debug("%s: -> %.400s", name, command)
                self._perform(command)
        except Exception as error:  # it ends the run, not the session that brought the event
            self.tasks.fail(error)
        if self._timer:
            self._timer.cancel()
        if (delay := self.state.wake_at - now) < math.inf:
            self._timer = asyncio.get_running_loop().call_later(delay, self.handle, v.TimePassed())

    async def until(self, condition: Callable[[], bool]) -> None:
        """For a condition that only a worker's reply or loss can bring about."""
        while not condition():
            self.replied.clear()
            await self.replied.wait()

    def record_account(self) -> None:
        for session in self.sessions.values():
            session.count_bytes()
        self.recorder.account(self.account.totals(), self.state.progress.steps)

    def report_loss(self, rank: int, failure: v.WorkerFailure) -> None:
        woke_at = self.clock.woke_at
        after_sleep = woke_at is not None and self.clock.now() - woke_at < self.assignment.link_timeout
        self.handle(v.WorkerLost(rank, failure, after_sleep))

    def show_start(self, rank: int, state: str, text: str) -> None:
        if state == "BUILDING":
            self._building[rank] = text
        else:
            self._building.pop(rank, None)
        if not self.state.started:
            first = self._building[min(self._building)] if self._building else ""
            self.recorder.state("BUILDING" if self._building else "STARTING", first)

    def _perform(self, command: v.Command) -> None:
        match command:
            case v.Send():
                self.sessions[command.rank].send(command.message)
                if isinstance(command.message, Train):
                    self.timeline.asked(command.message, self.assignment.settings)
            case v.Merge():
                self.tasks.start(self.aggregator.merge(command), uninterruptible=True)
            case v.Reshape():
                self.tasks.start(self.aggregator.reshape(command))
            case v.OpenRound():
                self.timeline.open_round(command.number, command.workers)
            case v.StartWorker():
                self.tasks.start(self._run_worker(command.rank))
            case v.RetireWorkers():
                for rank in command.ranks & self.sessions.keys():
                    self.sessions[rank].retire()
                self.tasks.start(self._retire(command.ranks))
            case v.DropWorker():
                self.sessions[command.rank].drop(command.failure)
            case v.FetchModel():
                self.aggregator.fetch_model(self.sessions[command.rank])
            case v.StartEvaluation():
                self.aggregator.start_evaluation(command)
            case v.KeepEvaluation():
                self.aggregator.keep_evaluation(command)
            case v.ShowRunning():
                self.timeline.show_running(command.shortage)
                self.account.set_cause("recover", bool(command.shortage))
            case v.Note():
                self.timeline.note(command.text, warning=command.warning)
            case v.Finish():
                self.record_account()
                self.tasks.finish(command.message)
            case _:
                raise AssertionError(f"{command} is only for a script.")

    async def _load(self) -> None:
        await load_engine()
        from scheduler_app.engine.aggregator import Aggregator

        await self._choose_checkpoints()
        self.aggregator = Aggregator(self)
        await self.aggregator.restore()
        self.has_aggregator.set()

    async def _choose_checkpoints(self) -> None:
        """A job goes on from any."""

    async def _before_stopping(self) -> None:
        """A job needs nothing beyond its last checkpoint."""

    async def _follow_settings(self) -> None:
        while True:
            settings = await self.recorder.next_settings()
            before, self.assignment = self.assignment.settings, replace(self.assignment, settings=settings)
            if settings.nodes != before.nodes:
                await self._resize()
            policy = policy_of(self.assignment)
            self.handle(v.Steered(policy.length, policy.nodes, policy.lr))

    async def _retire(self, ranks: set[int]) -> None:
        sessions = [self.sessions[rank] for rank in ranks if rank in self.sessions]
        for session in sessions:
            await session.has_ended.wait()
        await self._resize()

    async def _resize(self) -> None:
        """A change waits for the round's end, so ranks that the settings have lost may still be at work."""
        await self.placer.resize(max(self.assignment.settings.nodes, self.state.policy.nodes))

    async def _run_worker(self, rank: int) -> None:
        if earlier := self.sessions.get(rank):
            await earlier.has_ended.wait()
        worker = self.state.workers.get(rank)
        if worker is None or worker.phase is Phase.GIVEN_UP or self.tasks.are_over:  # it is no longer wanted
            return
        may_be_there, takes_over = self.may_be_there(rank), self.may_take_over(rank)
        session = self.sessions[rank] = self.session_class(rank, self)
        session.takes_over = may_be_there
        measures = rank == 0 and not earlier and not self.assignment.checkpoints
        # Every worker builds its optimizer with one lr and scales it, or rates that ignore lr would differ.
        settings = self.assignment.settings.model_copy(update={"lr": self._first_lr})
        setup = partial(setup_for, replace(self.assignment, settings=settings), rank, self.state)
        await session.run(partial(setup, measures=measures, takes_over=takes_over, attaches=may_be_there))
        self._building.pop(rank, None)

    def _warn_of_short_secrets(self) -> None:
        for name, value in self.assignment.secrets.items():
            if not is_maskable(value):
                self.timeline.warn(
                    f"{name} has under {SHORTEST_SECRET} characters, too few to be hidden in what the job "
                    f"prints or writes. If it is no secret, pass it as {name}=VALUE."
                )
