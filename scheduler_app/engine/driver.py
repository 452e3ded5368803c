"""Performs the commands of a RunState.

This module does not import torch, so workers start up while the coordinator is still doing that.
"""

import asyncio
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

from scheduler_app.engine.attempt import Attempt
from scheduler_app.engine.core import commands, events
from scheduler_app.engine.core.failures import MergerLost
from scheduler_app.engine.core.roster import Phase
from scheduler_app.engine.core.state import RunState
from scheduler_app.engine.depots.data_sources import DataSources
from scheduler_app.engine.depots.hosts import Hosts
from scheduler_app.engine.files.masking import SHORTEST_SECRET, is_maskable
from scheduler_app.engine.policy import policy_of, setup_for
from scheduler_app.engine.ports import Assignment, Placer, Recorder
from scheduler_app.engine.sessions.data_feed import RunData
from scheduler_app.engine.sessions.session import Sessions, WorkerSession
from scheduler_app.engine.tasks import uninterrupted
from scheduler_app.protocol.messages import Train
from scheduler_app.worker.imports import import_quickly

if TYPE_CHECKING:
    from scheduler_app.engine.aggregator import Aggregator
    from scheduler_app.engine.depots.model_on_node import ModelOnNode


async def load_engine() -> None:
    await asyncio.to_thread(import_quickly, "scheduler_app.engine.aggregator")


class Driver:
    aggregator: "Aggregator"

    def __init__(self, assignment: Assignment, placer: Placer, recorder: Recorder, state: RunState) -> None:
        self.attempt = Attempt(assignment, placer, recorder, state, self.perform)
        self.tasks = self.attempt.tasks
        self.sessions = Sessions()
        self.hosts = Hosts(self.attempt, self.sessions)
        self.data = RunData(self.attempt, DataSources(self.hosts))
        self._first_lr = assignment.settings.lr

    async def run(self) -> str:
        attempt = self.attempt
        attempt.assignment.folder.mkdir(parents=True, exist_ok=True)
        self._warn_of_short_secrets()
        attempt.tell(events.TimePassed())
        for work in (
            attempt.clock.keep_running(),
            self._load(),
            self._follow_settings(),
            self.data.keep_checking(),
        ):
            self.tasks.start(work)
        ending = "KILLED"
        try:
            try:
                message = await self.tasks.decided(before_cancelling=self.before_stopping)
            except MergerLost:
                attempt.is_handing_over = True
                raise
            finally:
                await uninterrupted(self._end_tasks())
            if attempt.has_engine.is_set():
                attempt.model.check_is_home()
            attempt.files.check_none_are_left()
            await self.data.check_at_the_end()
            ending = "FINISHED"
            return message
        finally:
            if attempt.run.has_model:
                self._record_account()
            for session in self.sessions.values():
                session.record.worker.ended(ending, exit_code=0 if ending == "FINISHED" else None)
            if attempt.has_engine.is_set():
                await uninterrupted(attempt.model.close())

    def assignment_after(self, loss: MergerLost) -> Assignment:
        """After this one has ended. Nodes get another try only if they have brought the run further."""
        attempt, before = self.attempt, self.attempt.assignment
        pointers = attempt.model.checkpoints.pointers if attempt.has_model else before.checkpoints
        rounds, rounds_before = (some[0]["rounds"] if some else 0 for some in (pointers, before.checkpoints))
        has_failed = not (loss.may_use_node and rounds > rounds_before)
        step = pointers[0].get("steps", 0) if pointers else 0
        where = "The coordinator merges from here on" if has_failed else "The run goes on"
        attempt.timeline.note(f"{loss} {where}, with its checkpoint of step {step:,}.", warning=True)
        totals = attempt.account.totals()
        return replace(before, checkpoints=pointers, account=totals, has_failed_on_nodes=has_failed)

    def perform(self, command: commands.Command) -> None:
        attempt = self.attempt
        match command:
            case commands.Send():
                self.sessions[command.rank].send(command.message)
                if isinstance(command.message, Train):
                    attempt.timeline.asked(command.message, attempt.assignment.settings)
            case commands.Merge():
                self.tasks.start(self.aggregator.merge(command), uninterruptible=True)
            case commands.Reshape():
                self.tasks.start(self.aggregator.reshape(command))
            case commands.OpenRound():
                attempt.timeline.open_round(command.number, command.workers)
            case commands.StartWorker():
                self.tasks.start(self._run_worker(command.rank))
            case commands.RetireWorkers():
                for rank in command.ranks & self.sessions.keys():
                    self.sessions[rank].retire()
                self.tasks.start(self._retire(command.ranks))
            case commands.DropWorker():
                self.sessions[command.rank].drop(command.failure)
            case commands.PlaceMerger():
                self.tasks.start(self.aggregator.place_merger())
            case commands.FetchModel():
                self.aggregator.fetch_model(self.sessions[command.rank])
            case commands.StartEvaluation():
                self.aggregator.start_evaluation(command)
            case commands.KeepEvaluation():
                self.aggregator.keep_evaluation(command)
            case commands.ShowRunning():
                attempt.timeline.show_running(command.shortage)
                attempt.account.set_cause("recover", bool(command.shortage))
            case commands.Note():
                attempt.timeline.note(command.text, warning=command.warning)
            case commands.Finish():
                self._record_account()
                attempt.account.stop_clock()
                self.tasks.finish(command.message)
            case _:
                raise AssertionError(f"{command} is only for a script.")

    # A script's driver does these its own way.

    def make_session(self, rank: int) -> WorkerSession:
        return WorkerSession(rank, self.attempt, self.sessions, self.data)

    def may_take_over(self, rank: int) -> bool:
        """Whether the rank's next worker may be one that is still training."""
        return self._may_be_there(rank)

    async def choose_checkpoints(self) -> None:
        """A job goes on from any."""

    async def before_stopping(self) -> None:
        """A job needs nothing beyond its last checkpoint."""

    # Starting.

    async def _load(self) -> None:
        await load_engine()
        from scheduler_app.engine.aggregator import Aggregator

        await self.choose_checkpoints()
        self.aggregator = Aggregator(self.attempt, self.sessions, self._record_account)
        await self.aggregator.restore()
        self.attempt.has_engine.set()

    async def _run_worker(self, rank: int) -> None:
        attempt = self.attempt
        if earlier := self.sessions.get(rank):
            await earlier.has_ended.wait()
        worker = attempt.run.workers.get(rank)
        if worker is None or worker.phase is Phase.GIVEN_UP or self.tasks.are_over:  # it is no longer wanted
            return
        may_be_there = self._may_be_there(rank)
        # Every worker builds its optimizer with one lr and scales it, or rates that ignore lr would differ.
        settings = attempt.assignment.settings.model_copy(update={"lr": self._first_lr})
        setup = partial(
            setup_for,
            replace(attempt.assignment, settings=settings),
            rank,
            attempt.run,
            measures=rank == 0 and not earlier and not attempt.assignment.checkpoints,
            takes_over=self.may_take_over(rank),
            attaches=may_be_there,
        )
        session = self.sessions[rank] = self.make_session(rank)
        session.takes_over = may_be_there
        await session.run(setup)
        attempt.forget_start(rank)

    def _may_be_there(self, rank: int) -> bool:
        if earlier := self.sessions.get(rank):
            return earlier.may_be_left
        # After going back, what the node has kept is from the rounds that were dropped.
        return not any(pointer.get("went_back") for pointer in self.attempt.assignment.checkpoints[:1])

    def _warn_of_short_secrets(self) -> None:
        for name, value in self.attempt.assignment.secrets.items():
            if not is_maskable(value):
                self.attempt.timeline.warn(
                    f"{name} has under {SHORTEST_SECRET} characters, too few to be hidden in what the job "
                    f"prints or writes. If it is no secret, pass it as {name}=VALUE."
                )

    # Steering.

    async def _follow_settings(self) -> None:
        attempt = self.attempt
        while True:
            settings = await attempt.recorder.next_settings()
            nodes_before = attempt.assignment.settings.nodes
            attempt.assignment = replace(attempt.assignment, settings=settings)
            if settings.nodes != nodes_before:
                await self._resize()
            policy = policy_of(attempt.assignment)
            attempt.tell(events.Steered(policy.length, policy.nodes, policy.lr))

    async def _retire(self, ranks: set[int]) -> None:
        sessions = [self.sessions[rank] for rank in ranks if rank in self.sessions]
        for session in sessions:
            await session.has_ended.wait()
        await self._resize()

    async def _resize(self) -> None:
        """A change waits for the round's end, so ranks that the settings have lost may still be at work."""
        attempt = self.attempt
        await attempt.placer.resize(max(attempt.assignment.settings.nodes, attempt.run.policy.nodes))

    # Ending.

    async def _end_tasks(self) -> None:
        """The sessions are still alive, but the state takes no more events."""
        attempt = self.attempt
        try:
            if attempt.has_engine.is_set():
                await attempt.model.come_home()
            if not (attempt.assignment.goes_on() or attempt.is_handing_over):  # the workers are taken over
                # They take turns by rank, but those that are silent are all given up at the same time.
                await asyncio.gather(
                    *(self.sessions[rank].files.fetch_last() for rank in sorted(self.sessions))
                )
        finally:
            await self.tasks.end_all()

    def _record_account(self) -> None:
        for session in self.sessions.values():
            session.count_bytes()
        totals, progress = self.attempt.account.totals(), self.attempt.run.progress
        on_node = cast("ModelOnNode | None", self.sessions.merging_elsewhere)
        totals["merged_on"] = on_node.node.depot.node if on_node else ""
        if self.attempt.assignment.settings.is_script:
            totals["missed"] = {"steps": progress.missed_steps, "samples": progress.missed_samples}
        self.attempt.recorder.account(totals, progress.steps)
