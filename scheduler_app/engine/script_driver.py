"""Performs the commands that only a script's pacing gives. core/in_step.py has the theory."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import replace

from scheduler_app.engine.core import commands, events
from scheduler_app.engine.core.data_plans import Shares
from scheduler_app.engine.core.in_step import InStep
from scheduler_app.engine.core.replacements import started_over
from scheduler_app.engine.core.situation import Situation
from scheduler_app.engine.core.state import RunState
from scheduler_app.engine.depots.handovers import Handovers
from scheduler_app.engine.driver import Driver
from scheduler_app.engine.policy import policy_of
from scheduler_app.engine.ports import Assignment, Placer, Recorder
from scheduler_app.engine.sessions.script_session import ScriptSession
from scheduler_app.engine.storage.restore_points import from_last_restore_point
from scheduler_app.engine.tasks import uninterrupted
from scheduler_app.errors import RoundhouseError

SAFE_POINT_SECONDS = 5.0  # that a stop waits for the script's loop to come round
NO_FURTHER_STEP = "The script took no further step. To train on, give it a higher total of epochs or steps."


class StartingOver(RoundhouseError):
    def __init__(self, lender: int | None) -> None:
        self.lender = lender


class ScriptDriver(Driver):
    def __init__(self, assignment: Assignment, placer: Placer, recorder: Recorder, run: Situation) -> None:
        shares = Shares(run)
        self.pacing = InStep(run, shares)
        super().__init__(assignment, placer, recorder, RunState(run, self.pacing, shares))
        self.handovers = Handovers(self.hosts)
        self.has_started_over = False
        self._scripts: dict[int, ScriptSession] = {}  # the same as `sessions`
        self._state_prefix = secrets.token_hex(
            4
        )  # sets the states of this history apart from those of others

    async def successor(self, lender: int | None) -> "ScriptDriver":
        """After this one has ended, to go on from the script's last restore point."""
        attempt = self.attempt
        pointers = attempt.model.checkpoints.pointers if attempt.has_model else attempt.assignment.checkpoints
        pointers = from_last_restore_point(pointers)
        assignment = replace(attempt.assignment, checkpoints=pointers, account=attempt.account.totals())
        run = started_over(attempt.run, policy_of(assignment), lender)
        driver = ScriptDriver(assignment, attempt.placer, attempt.recorder, run)
        driver.has_started_over = True
        await attempt.recorder.commit_checkpoints(pointers)
        text = f"All workers start again from step {pointers[0]['steps'] if pointers else 0:,}."
        if lender is not None:
            await attempt.placer.trade(0, lender)
            text += f" Worker 0 takes the place of worker {lender}."
        attempt.timeline.note(text, warning=False)
        return driver

    def perform(self, command: commands.Command) -> None:
        match command:
            case commands.KeepResult():
                self.aggregator.keep_result(command)
            case commands.SendRestore():
                self._scripts[command.rank].send_restore(command.step)
            case commands.ReleaseWorker() if self._ends_beside_merger(command.rank):
                pass
            case commands.ReleaseWorker():
                if command.rank in self.sessions:
                    self.sessions[command.rank].retire()
                self.tasks.start(self._release(command.rank))
            case commands.StartOver():
                self.tasks.fail(StartingOver(command.lender))
            case commands.SendFinal():
                self.tasks.start(self._send_final(self._scripts[command.rank], command.step))
            case commands.Finish() if self._has_not_trained_on():
                super().perform(commands.Finish(f"{NO_FURTHER_STEP} {command.message}".strip()))
            case _:
                super().perform(command)

    def _has_not_trained_on(self) -> bool:
        """Although it was extended."""
        ends = [
            pointer["steps"] for pointer in self.attempt.assignment.checkpoints if pointer.get("finished")
        ]
        return self.attempt.run.has_model and self.attempt.run.ledger.step in ends

    def make_session(self, rank: int) -> ScriptSession:
        session = ScriptSession(rank, self.attempt, self.sessions, self.data, self.pacing, self._state_prefix)
        session.handovers = self.handovers
        self._scripts[rank] = session
        return session

    def may_take_over(self, rank: int) -> bool:
        """Only an attempt's first workers can go on with a training, since all must be at the same step."""
        return rank not in self.sessions and not self.has_started_over and super().may_take_over(rank)

    async def choose_checkpoints(self) -> None:
        """A script that is still there goes on from the newest. One that starts needs a restore point."""
        attempt = self.attempt
        if not attempt.assignment.checkpoints:
            return

        def is_known() -> bool:
            first = self._scripts.get(0)
            return self.pacing.keeping.keeper != 0 or bool(first and first.settles_the_start)

        await attempt.until(is_known)
        first = self._scripts.get(0)
        if first and first.state.goes_on and not first.tasks.are_over:
            attempt.tell(events.ScriptAttached())
            return
        pointers = from_last_restore_point(attempt.assignment.checkpoints)
        attempt.assignment = replace(attempt.assignment, checkpoints=pointers)
        if not pointers:
            attempt.tell(events.NoCheckpoint())

    async def before_stopping(self) -> None:
        """Takes a last restore point. Only a stop that the user asked for waits as long as that may take."""
        attempt, keeping = self.attempt, self.pacing.keeping
        if not keeping.is_possible:
            return
        taken_before = keeping.restore_points
        seconds = SAFE_POINT_SECONDS
        if attempt.recorder.stop_requested.is_set():
            seconds += 2 * keeping.seconds
        attempt.tell(events.StateWanted())
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await attempt.until(lambda: keeping.restore_points > taken_before or not keeping.is_possible)

    async def _send_final(self, session: ScriptSession, step: int) -> None:
        """The checkpoint first: a coordinator that attaches to the script later has no other model."""
        await uninterrupted(self.attempt.model.checkpoints.save())
        self.attempt.model.check_is_home()
        session.send_final(step)

    def _ends_beside_merger(self, rank: int) -> bool:
        """Then its machine is kept, since the others still fetch their final weights from it."""
        session = self._scripts.get(rank)
        return bool(session and session.is_done and self.attempt.model.is_merged_on(session.post.node))

    async def _release(self, rank: int) -> None:
        if session := self.sessions.get(rank):
            await session.has_ended.wait()
        await self.attempt.placer.release(rank)
