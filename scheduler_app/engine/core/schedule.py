"""Cuts a run into rounds, and each round into one interval for each fragment."""

import math
from dataclasses import dataclass, replace

from scheduler_app.engine.core.fitting import Fitting, Stages
from scheduler_app.engine.core.ledger import Replay
from scheduler_app.engine.core.progress import Progress
from scheduler_app.protocol.messages import Interval

EVALUATIONS_BY_DEFAULT = 20


@dataclass(frozen=True)
class Length:
    """How long the user asked the run and its rounds to be."""

    rounds: int
    local_steps: int
    steps: int | None = None  # if given, `rounds` is ignored
    round_seconds: float | None = None
    eval_every: int | None = None
    is_open: bool = False  # a script ends the run, and evaluates by itself
    fits_link: bool = False  # `local_steps` is only where the rounds' length starts

    @property
    def total(self) -> int:
        return self.steps or self.rounds


class Schedule:
    """Counts what has been planned, which is ahead of what has been merged."""

    def __init__(self, length: Length, progress: Progress, fragments: int) -> None:
        self.length, self.fragments = length, fragments
        self.local_steps = length.local_steps
        self.rounds, self.steps = progress.rounds, progress.steps
        self._intervals = 0  # that have been numbered
        self._fragment = 0  # of the next
        self._steps_at_evaluation = self.steps
        self._is_all_merged = length.is_open or not any(progress.behind)  # once the planned intervals are
        # A resumed run cannot end before one more interval has brought every fragment level.
        done = self.steps if length.steps else self.rounds
        self._ends_early = done >= length.total and not length.is_open
        self.is_over = self._ends_early and self._is_all_merged
        self._pauses = False
        self._fitting = Fitting(keeps_step=length.is_open)

    @property
    def lookahead(self) -> int:
        """Intervals that may be open at once.

        It bounds staleness: a merge is back a third of a round later.
        """
        if self.fragments == 1 or (self.length.fits_link and not self._fitting.steps):
            return 1  # nothing is planned ahead until the link has been measured
        return 1 + math.ceil(self.fragments / 3)

    def may_plan(self, open_intervals: int) -> bool:
        return not (self.is_over or self.is_paused) and open_intervals < self.lookahead

    def fit(self, rank: int, stages: Stages, speeds: dict[int, float]) -> str | None:
        """Takes the timing of a merge that has reached a worker. Returns what to tell the user."""
        if not self.length.fits_link:
            return None
        news = self._fitting.take(rank, stages, speeds, self.fragments, self.rounds)
        self.local_steps = self._fitting.steps or self.local_steps
        return news

    def end_early(self) -> None:
        """Workers that have trained past the last merge need one more interval, to send that too."""
        self._ends_early = True
        self.is_over = self.is_over or self.fragments == 1 or (self._is_all_merged and not self._intervals)

    def pause(self) -> None:
        """Plans nothing after the round under way, whose end merges every fragment."""
        self._pauses = True

    @property
    def is_paused(self) -> bool:
        return self._pauses and (self._is_all_merged or self.is_over)

    def resume(self, fragments: int) -> None:
        self.fragments = fragments
        self._pauses = False

    def renumbered(self, interval: Interval) -> Interval:
        self._intervals += 1
        return replace(interval, number=self._intervals - 1)

    def replaying(self, replays: list[Replay], *, before: Interval) -> list[Interval]:
        """They end no round, since their steps are in rounds that have ended."""
        start, _, total = before.progress
        plain = replace(before, seconds=None, ends_round=False, evaluates=False, is_last=False)
        intervals = []
        for index, replay in enumerate(replays, -len(replays)):
            by_rounds = (start + index / self.fragments, 1 / self.fragments, total)
            progress = (replay.step, replay.steps, total) if self.length.steps else by_rounds
            interval = replace(plain, step=replay.step, steps=replay.steps, progress=progress)
            intervals.append(self.renumbered(replace(interval, fragments=[replay.fragment])))
        return intervals

    def meeting(self, step: int, *, in_place_of: Interval, is_last: bool) -> Interval:
        """Ends a script's round at `step`, with every fragment. What was planned from there on is void."""
        self.rounds = in_place_of.round + 1
        self.steps = step
        self.is_over = is_last
        self._fragment = 0
        self._is_all_merged = True
        whole = replace(in_place_of, fragments=list(range(self.fragments)), ends_round=True, is_last=is_last)
        # It may replace another meeting, of which the workers have not heard yet.
        first_void = in_place_of.number if in_place_of.voids_from is None else in_place_of.voids_from
        return self.renumbered(replace(whole, steps=step - whole.step, voids_from=first_void))

    def evaluation_is_due(self) -> bool:
        length = self.length
        if self.is_over or length.is_open:
            return not length.is_open
        if length.steps and not length.eval_every:
            return (self.steps - self._steps_at_evaluation) * EVALUATIONS_BY_DEFAULT >= length.steps
        return self.rounds % (length.eval_every or max(1, round(length.rounds / EVALUATIONS_BY_DEFAULT))) == 0

    def next_interval(self, *, levels: bool = False) -> Interval:
        """With `levels`, one that ends a round merges every fragment."""
        fragment = self._fragment
        steps = self._steps_of(fragment)
        progress, is_last = self._place_in_run(fragment, steps)
        self.is_over = (is_last and not self.length.is_open) or self._ends_early
        ends_round = self.is_over or fragment + 1 == self.fragments
        # The last interval sends every fragment, so that no step is left out of the model.
        is_whole = self.is_over or (ends_round and (self._pauses or levels))
        fragments = list(range(self.fragments)) if is_whole else [fragment]
        number, round, first_step = self._intervals, self.rounds, self.steps

        self._intervals += 1
        self._fragment = (fragment + 1) % self.fragments
        self._is_all_merged = len(fragments) == self.fragments
        self.steps += steps
        if ends_round:
            self.rounds += 1
        evaluates = ends_round and self.evaluation_is_due()
        if evaluates:
            self._steps_at_evaluation = self.steps
        return Interval(
            number=number,
            round=round,
            fragments=fragments,
            step=first_step,
            steps=steps,
            seconds=self.length.round_seconds and self.length.round_seconds / self.fragments,
            progress=progress,
            ends_round=ends_round,
            evaluates=evaluates,
            is_last=self.is_over,
        )

    def _steps_of(self, fragment: int) -> int:
        """Its even share of a round's steps."""
        start = self.local_steps * fragment // self.fragments
        end = self.local_steps * (fragment + 1) // self.fragments
        steps = end - start
        if self.length.steps:
            steps = min(steps, self.length.steps - self.steps)
        return max(1, steps)  # the run may have been shortened

    def _place_in_run(self, fragment: int, steps: int) -> tuple[tuple[float, float, float], bool]:
        """The next interval's `progress`, and whether it completes the run's length."""
        length = self.length
        if length.steps:
            return (self.steps, steps, length.steps), self.steps + steps >= length.steps
        is_last = self.rounds + 1 >= length.rounds and fragment + 1 == self.fragments
        return (self.rounds + fragment / self.fragments, 1 / self.fragments, length.rounds), is_last
