"""Places a moment of a run by its step, its training time, its time since submission and its dollars.

The rounds tie these together. Each notes when it began and ended, its last step, and what the run had cost by
then. Within a round the pace is taken as even.

Rounds that an earlier release stored lack the last two. Their steps are those that their workers reported,
and the run's cost is spread evenly over its time.
"""

from enum import StrEnum
from functools import cached_property

import numpy as np
from django.utils import timezone
from numpy.typing import NDArray

from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.models import JobRun
from scheduler_app.reports.run.clock import Clock

Numbers = NDArray[np.float64]
FIELDS = ("steps", "survivors", "last_step", "started_at", "seconds", "cost_usd", "hourly_usd")
ROUND = np.dtype([(field, "<f8") for field in FIELDS])  # null is NaN


class Axis(StrEnum):
    STEP = "step"
    TIME = "time"
    SUBMITTED = "submitted"
    DOLLARS = "dollars"
    SAMPLES = "samples"
    ROUND = "round"

    @property
    def label(self) -> str:
        return {"time": "training time", "submitted": "time since submission"}.get(self, self.value)


class Axes:
    """A `time` is seconds since the epoch. What is not known is NaN."""

    def __init__(self, run: JobRun) -> None:
        self.run = run

    def steps_after(self, rounds: Numbers) -> Numbers:
        """The last step of each of these rounds. One that was never merged would have had its full length."""
        ends = np.append(0, self._last_steps)
        merged = np.minimum(rounds + 1, len(self._rounds)).astype(int)
        unmerged = rounds + 1 - merged
        return np.asarray(ends[merged] + unmerged * (self.run.settings["local_steps"] or 0))

    def steps_in(self, count: int) -> int:
        """Of the run's first `count` rounds."""
        return int(self.steps_after(np.array([count - 1.0]))[0])

    def times_of(self, steps: Numbers) -> Numbers:
        if not len(self._rounds):
            return np.full(len(steps), np.nan)
        numbers = np.searchsorted(self._last_steps, steps).clip(max=len(self._rounds) - 1)
        before = np.append(0, self._last_steps)[numbers]
        share = (steps - before) / np.maximum(1, self._last_steps[numbers] - before)
        rounds = self._rounds[numbers]
        return np.minimum(rounds["started_at"] + share * rounds["seconds"], self._end)

    def training_seconds(self, times: Numbers) -> Numbers:
        """Since the first round began, without the time that the run lay stopped."""
        began = self._clock.at(self._rounds["started_at"][0]) if len(self._rounds) else 0.0
        return self._on_clock(times) - began

    def seconds_since_submission(self, times: Numbers) -> Numbers:
        return times - self.run.experiment.created_at.timestamp()

    def dollars(self, times: Numbers) -> Numbers:
        """All that the run had cost by then, with its machines' start."""
        if self.run.settings["backend"] != RENTING_BACKEND:
            return np.full(len(times), np.nan)
        rounds = self._rounds
        if not len(rounds) or np.isnan(rounds["cost_usd"]).any():
            return self.run.cost_usd * self._on_clock(times) / (self._clock.at(self._end) or np.nan)
        at_starts = rounds["cost_usd"] - rounds["hourly_usd"] * rounds["seconds"] / 3600
        moments = np.column_stack([rounds["started_at"], rounds["started_at"] + rounds["seconds"]]).ravel()
        costs = np.column_stack([at_starts.clip(min=0), rounds["cost_usd"]]).ravel()
        moments = np.maximum.accumulate(np.append(moments, self._end))
        costs = np.maximum.accumulate(np.append(costs, self.run.cost_usd))
        return np.asarray(np.interp(times, moments, costs))

    def training_dollars(self, times: Numbers) -> Numbers:
        """Since the first round began."""
        return self.dollars(times) - self.dollars(self._rounds["started_at"][:1]).sum()

    @cached_property
    def _rounds(self) -> NDArray[np.void]:
        return np.array(list(self.run.rounds.values_list(*FIELDS)), ROUND)

    @cached_property
    def _last_steps(self) -> Numbers:
        rounds = self._rounds
        reported = np.cumsum(rounds["steps"] / np.maximum(1, rounds["survivors"])).round()
        return np.maximum.accumulate(np.where(np.isnan(rounds["last_step"]), reported, rounds["last_step"]))

    @cached_property
    def _clock(self) -> Clock:
        return Clock.of(self.run)

    @cached_property
    def _end(self) -> float:
        return (self.run.ended_at or timezone.now()).timestamp()

    def _on_clock(self, times: Numbers) -> Numbers:
        return np.array([self._clock.at(time) for time in times.tolist()])
