"""When a script's restore points are taken, and by which worker. replacements.py says what they are for.

Taking one stalls every worker for a merge of all fragments, and one worker while it stores its state. Each is
paid for with a wait before the next, so that together they get a fixed share of the time.
"""

import math

from scheduler_app.engine.core.events import StateKept
from scheduler_app.engine.core.roster import ABSENT, OpenInterval, Phase
from scheduler_app.engine.core.situation import Situation

# For a restore point that costs 200 s, and a loss a day, this share is Young's optimum.
KEEPING_SHARE = 0.03
KEEPING_CREDIT = 10.0  # seconds of the past whose share may be spent at once
TRAINERS_GAP = 50.0  # seconds. A trainer may lose a minute, and more restore points would only slow it


class Keeping:
    def __init__(self, run: Situation) -> None:
        self.run = run
        self.is_at_restore_point = True
        self.can_be_asked = True  # False for a program whose state we cannot keep
        self.is_awaited = False  # by a newcomer to the world
        self.least_gap = 0.0  # seconds from one to the next, unless that is awaited
        self.restore_points = 0  # that have been taken
        self.seconds = 0.0  # that the last one cost
        self._levelling_seconds = 0.0  # the part of that which its merge took
        self._levelling_since: float | None = None  # while that merge is under way
        self._next_at = -math.inf

    @property
    def keeper(self) -> int | None:
        """The worker whose state makes a restore point. Worker 0 is waited for, unless it is given up."""
        workers = self.run.workers
        if workers[0].phase is not Phase.GIVEN_UP:
            return 0
        return next(
            (rank for rank, worker in workers.items() if worker.phase not in (*ABSENT, Phase.IDLE)), None
        )

    @property
    def is_possible(self) -> bool:
        return (
            self.can_be_asked
            and self.keeper is not None
            and self.run.workers[self.keeper].phase is Phase.TRAINING
        )

    def keeper_if_due(self, round: int) -> int | None:
        run = self.run
        is_dry_run = bool(run.policy.length.steps)
        if is_dry_run or not self.can_be_asked:
            return None
        is_awaited = self.is_awaited or bool(run.workers_in(Phase.IDLE))
        is_kept_round = run.policy.keep_every and (round + 1) % run.policy.keep_every == 0
        return self.keeper if is_awaited or is_kept_round or run.now >= self._next_at else None

    def note_merge(self, head: OpenInterval) -> None:
        self.is_at_restore_point = False
        if head.interval.keeper is not None and len(head.interval.fragments) > 1:
            self._levelling_since = head.last_began_at

    def note_merged(self) -> None:
        if self._levelling_since is None:
            return
        way_up = self.run.now - self._levelling_since
        self._levelling_seconds = 2 * way_up  # the way down takes about as long
        self._levelling_since = None
        self._pay(self._levelling_seconds)

    def note_state(self, kept: StateKept) -> None:
        self.is_at_restore_point = kept.is_at_hand
        self.restore_points += 1
        self.seconds = self._levelling_seconds + kept.seconds
        self._pay(kept.seconds)
        if gap := max(self.least_gap, kept.least_gap):
            self._next_at = max(self._next_at, self.run.now + gap)

    def _pay(self, seconds: float) -> None:
        self._next_at = max(self._next_at, self.run.now - KEEPING_CREDIT) + seconds / KEEPING_SHARE
