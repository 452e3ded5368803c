"""When a worker is given up for its silence, its slowness or its cut link. No I/O or clock.

Each method that checks raises WorkerFailure.
"""

import math
from collections.abc import Iterable

from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.core.situation import Situation, Timeouts

DETACHED_SHARE = 0.25  # of the link's timeout, for which a cut worker's place in its stream is kept
HOLD_UP_SECONDS = 2.0  # the same, where others wait for it


class Deadlines:
    def __init__(self, timeouts: Timeouts, now: float) -> None:
        self.timeouts = timeouts
        self.heard_at = now
        self.progress_at = now
        self.files_due_at = math.inf
        self._round_due_at = math.inf
        self.detached_for = 0.0
        self.missed_for = 0.0  # the part of that in which the run could have done without it

    def expect_round(self, now: float) -> None:
        if self.timeouts.round:
            self._round_due_at = now + self.timeouts.round

    def note_round_done(self) -> None:
        self._round_due_at = math.inf

    def expect_files(self, now: float) -> None:
        self.files_due_at = now + self.timeouts.setup

    def note_files_done(self) -> None:
        self.files_due_at = math.inf

    def check(self, now: float, long_work: str | None) -> None:
        """`long_work` names what it is doing, if that gets setup-timeout and not stall-timeout."""
        timeouts = self.timeouts
        if now - self.heard_at > timeouts.link:
            raise WorkerFailure("silent", f"not a byte from it for {timeouts.link:g} s")
        if now > self._round_due_at:
            raise WorkerFailure("late", f"not done after {timeouts.round:g} s (round-timeout)")
        if now > self.files_due_at:
            raise WorkerFailure("setup_timeout", "its files did not come (setup-timeout)")
        standstill = now - self.progress_at
        if long_work and standstill > timeouts.setup:
            raise WorkerFailure(
                "setup_timeout", f"still {long_work} after {timeouts.setup:g} s (setup-timeout)"
            )
        if not long_work and standstill > timeouts.stall:
            raise WorkerFailure("stalled", f"no progress for {timeouts.stall:g} s (stall-timeout)")

    def note_attached(self) -> None:
        self.detached_for = 0.0
        self.missed_for = 0.0

    def seems_dead(self, now: float) -> bool:
        """Its connection, which may say nothing for minutes. Cutting it leads to a new one."""
        return now - self.heard_at > self._patience

    def check_detached(self, now: float, seconds: float, run: Situation, live: Iterable["Deadlines"]) -> None:
        """Its link has been cut for `seconds` more. `live` are those of all live sessions."""
        self.heard_at = self.progress_at = now
        self.detached_for += seconds
        attached = sum(not other.detached_for for other in live)
        # After an outage on our side, the first link to be back must not end the wait for the others.
        self.missed_for = self.missed_for + seconds if attached >= run.policy.min_nodes else 0.0
        if run.policy.length.is_open:  # a script would have to start again
            is_given_up = self.missed_for > self._patience or self.detached_for > self.timeouts.orphan
        else:  # a job's worker is not lost: its next session takes it over, with its optimizer
            can_be_passed_over = run.has_model and run.schedule.fragments > 1
            holds_up = self.missed_for > HOLD_UP_SECONDS and not can_be_passed_over
            is_given_up = holds_up or self.detached_for > self._patience
        if is_given_up:
            raise WorkerFailure("disconnected", "its connection was cut, and could not be made again")

    @property
    def _patience(self) -> float:
        return self.timeouts.link * DETACHED_SHARE
