"""Performs the commands that only a script's state gives. script_state.py has the theory."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import replace

from scheduler_app.engine.core import vocabulary as v
from scheduler_app.engine.core.script_state import ScriptState
from scheduler_app.engine.driver import Driver
from scheduler_app.engine.ports import Assignment, Placer, Recorder
from scheduler_app.engine.sessions.script_session import ScriptSession
from scheduler_app.engine.storage.restore_points import from_last_restore_point
from scheduler_app.engine.tasks import uninterrupted
from scheduler_app.engine.terms import policy_of
from scheduler_app.errors import RoundhouseError

SAFE_POINT_SECONDS = 5.0  # that a stop waits for the script's loop to come round


class StartingOver(RoundhouseError):
    def __init__(self, lender: int | None) -> None:
        self.lender = lender


class ScriptDriver(Driver):
    state: ScriptState
    sessions: dict[int, ScriptSession]  # type: ignore[assignment]
    session_class = ScriptSession

    def __init__(self, assignment: Assignment, placer: Placer, recorder: Recorder) -> None:
        super().__init__(assignment, placer, recorder)
        self.state = ScriptState(policy_of(assignment))
        self.state_prefix = secrets.token_hex(4)  # sets the states of this history apart from those of others
        self.has_started_over = False
        self.has_attached = False  # to worker 0's script, as an earlier coordinator left it

    async def successor(self, lender: int | None) -> "ScriptDriver":
        """After this one has ended, to go on from the script's last restore point."""
        has_model = self.has_aggregator.is_set() and self.aggregator.has_model
        pointers = self.aggregator.checkpoints.pointers if has_model else self.assignment.checkpoints
        pointers = from_last_restore_point(pointers)
        assignment = replace(self.assignment, checkpoints=pointers, account=self.account.totals())
        driver = ScriptDriver(assignment, self.placer, self.recorder)
        driver.state = self.state.started_over(driver.state.policy, lender)
        driver.has_started_over = True
        await self.recorder.commit_checkpoints(pointers)
        text = f"All workers start again from step {pointers[0]['steps'] if pointers else 0:,}."
        if lender is not None:
            await self.placer.trade(0, lender)
            text += f" Worker 0 takes the place of worker {lender}."
        self.timeline.note(text, warning=False)
        return driver

    def may_take_over(self, rank: int) -> bool:
        """Only an attempt's first workers can go on with a training, since all must be at the same step."""
        return rank not in self.sessions and not self.has_started_over and super().may_take_over(rank)

    def _perform(self, command: v.Command) -> None:
        match command:
            case v.KeepResult():
                self.aggregator.keep_result(command)
            case v.SendRestore():
                self.sessions[command.rank].send_restore(command.step)
            case v.ReleaseWorker():
                if command.rank in self.sessions:
                    self.sessions[command.rank].retire()
                self.tasks.start(self._release(command.rank))
            case v.StartOver():
                self.tasks.fail(StartingOver(command.lender))
            case v.SendFinal():
                self.tasks.start(self._send_final(self.sessions[command.rank], command.step))
            case _:
                super()._perform(command)

    async def _choose_checkpoints(self) -> None:
        """A script that is still there goes on from the newest. One that starts needs a restore point."""
        if not self.assignment.checkpoints:
            return
        await self.until(lambda: (0 in self.sessions and self.sessions[0].is_known) or self.state.keeper != 0)
        self.has_attached = 0 in self.sessions and self.sessions[0].goes_on
        if not self.has_attached:
            pointers = from_last_restore_point(self.assignment.checkpoints)
            self.assignment = replace(self.assignment, checkpoints=pointers)
        if not self.assignment.checkpoints:
            self.handle(v.NoCheckpoint())

    async def _before_stopping(self) -> None:
        """Takes a last restore point. Only a stop that the user asked for waits as long as that may take."""
        if not self.state.can_keep_state:
            return
        count, seconds = self.state.restore_points, SAFE_POINT_SECONDS
        if self.recorder.stop_requested.is_set():
            seconds += 2 * self.state.keeping_seconds
        self.handle(v.StateWanted())
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.until(lambda: self.state.restore_points > count or not self.state.can_keep_state)

    async def _send_final(self, session: ScriptSession, step: int) -> None:
        """The checkpoint first: a coordinator that attaches to the script later has no other model."""
        await uninterrupted(self.aggregator.checkpoints.save())
        session.send_final(step)

    async def _release(self, rank: int) -> None:
        if session := self.sessions.get(rank):
            await session.has_ended.wait()
        await self.placer.release(rank)
