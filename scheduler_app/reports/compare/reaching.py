"""What each run took to reach a level of one metric, and how that compares with one of them.

A run reaches the level where the line between its values first crosses it. Its next value would not do: the
default level is one run's own value, so only the others would be counted late.

A training metric is noisy, and less so as the mean of more workers, so a lucky batch would decide. It counts
by its mean over the last tenth of the steps so far. That lags all runs by one share, which keeps the ratios.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from scheduler_app.errors import BadInput, suggestion
from scheduler_app.models import JobRun, MetricSummary
from scheduler_app.protocol.messages import storable
from scheduler_app.reports.figures.series import Series, series_of
from scheduler_app.reports.run.axes import Axes
from scheduler_app.reports.tables.ranking import Ranking

SMOOTHED_SHARE = 0.1
MOST_STRETCHES = 2048
SLACK = 1e-9  # of the level, for a mean's rounding


@dataclass(frozen=True)
class Question:
    """As it was typed. What is empty is chosen for the user."""

    metric: str = ""
    level: str = ""
    against: str = ""
    better: str = ""


@dataclass(frozen=True)
class Effort:
    """What a run took, or its ratio to another's. None is unknown."""

    steps: float | None = None
    training_seconds: float | None = None
    seconds_since_submission: float | None = None
    usd: float | None = None

    def __truediv__(self, other: "Effort") -> "Effort":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Effort(*(own / theirs if own and theirs else None for own, theirs in pairs))


@dataclass(frozen=True)
class Reach:
    run: JobRun
    best: float | None  # None if it has no finite value
    effort: Effort | None  # None if it has not reached the level
    is_at_first_value: bool = False  # so it may have been there long before


@dataclass(frozen=True)
class Race:
    metric: str
    is_higher_better: bool
    level: float | None  # None if no run has a value
    reaches: list[Reach]
    baseline: Reach
    counts_start: bool  # whether the dollars include the machines' start

    @classmethod
    def of(cls, runs: list[JobRun], question: Question) -> Self:
        against = _baseline_among(runs, question.against)
        ranking = _ranking_for(runs, against, question)
        sign = -1 if ranking.descending else 1
        axes = [Axes(run) for run in runs]
        curves = [_counted_values(own, ranking.metric) for own in axes]
        bests = [float((sign * curve.values).min()) for curve in curves if curve]
        level = _level_in(question.level)
        if level is None and bests:
            level = sign * max(bests)
        # A run on kept machines would look cheap only for having come second.
        counts_start = not any(map(_may_have_taken_machines, runs))
        reaches = [
            _reach(own, curve, level, sign, counts_start) for own, curve in zip(axes, curves, strict=True)
        ]
        baseline = reaches[runs.index(against)]
        return cls(ranking.metric, ranking.descending, level, reaches, baseline, counts_start)

    @property
    def better(self) -> str:
        return "higher" if self.is_higher_better else "lower"

    @property
    def is_smoothed(self) -> bool:
        return _is_noisy(self.metric)

    def ratios(self, reach: Reach) -> Effort:
        """Its effort over the baseline's."""
        return (reach.effort or Effort()) / (self.baseline.effort or Effort())


def _baseline_among(runs: list[JobRun], label: str) -> JobRun:
    if not label:
        return min(runs, key=lambda run: run.settings["nodes"])
    if (run := JobRun.find(label)) not in runs:
        raise BadInput(f"Run {run} is not among those compared. Add it, or choose another.", "against")
    return run


def _may_have_taken_machines(run: JobRun) -> bool:
    """The runs of a set pass machines on without a record of who had them."""
    if run.experiment.is_set:
        return run.experiment.rentals.exists()
    return run.started_at is not None and run.rentals.filter(asked_at__lt=run.started_at.timestamp()).exists()


def _ranking_for(runs: list[JobRun], against: JobRun, question: Question) -> Ranking:
    """By the metric that was asked for, or else by the most telling of those that most runs have."""
    if question.better not in ("", "higher", "lower"):
        raise BadInput(f"better cannot be {question.better:.40}. Choose higher or lower.", "better")
    stored = list(MetricSummary.objects.filter(run__in=runs).values_list("name", flat=True))
    counts = {name: stored.count(name) for name in sorted(set(stored))}
    metric = _stored_name(storable(question.metric.strip()), list(counts))
    most = max(counts.values(), default=0)
    common = [name for name, count in counts.items() if count == most]
    return Ranking.among(common, against.experiment, metric, question.better)


def _stored_name(typed: str, names: list[str]) -> str:
    spellings = [name for name in (typed, f"eval/{typed}", f"train/{typed}") if name in names]
    if typed and not spellings:
        raise BadInput(f"These runs have no metric {typed:.200}.{suggestion(typed, names)}", "metric")
    return spellings[0] if typed else ""


def _level_in(text: str) -> float | None:
    if not text.strip():
        return None
    try:
        level = float(text)
    except ValueError:
        level = math.nan
    if not math.isfinite(level):
        raise BadInput(f"level cannot be {text:.40}: it takes a number, such as 0.25.", "level")
    return level


def _is_noisy(metric: str) -> bool:
    return not metric.startswith("eval/")


def _counted_values(axes: Axes, metric: str) -> Series:
    series = series_of(axes, metric)
    series = series[np.isfinite(series.values)]
    if not _is_noisy(metric):
        return series
    series = _coarse(series)
    firsts = np.searchsorted(series.steps, series.steps * (1 - SMOOTHED_SHARE))
    # Differences of one running sum would lose the later values after a huge one.
    means = [series.values[first : last + 1].mean() for last, first in enumerate(firsts.tolist())]
    return Series(series.steps, series.times, np.array(means))


def _coarse(series: Series) -> Series:
    """The means of at most MOST_STRETCHES stretches, each at its end."""
    if len(series) <= MOST_STRETCHES:
        return series
    edges = np.linspace(0, len(series), MOST_STRETCHES + 1, dtype=int)
    ends = series[edges[1:] - 1]
    return Series(ends.steps, ends.times, np.add.reduceat(series.values, edges[:-1]) / np.diff(edges))


def _reach(axes: Axes, curve: Series, level: float | None, sign: int, counts_start: bool) -> Reach:
    if level is None or not curve:
        return Reach(axes.run, None, None)
    best = sign * float((sign * curve.values).min())
    [places] = np.nonzero(sign * (curve.values - level) <= SLACK * abs(level))
    if not len(places):
        return Reach(axes.run, best, None)
    first = int(places[0])
    # From the first value at the level back to the one before, so that they rise as np.interp needs.
    around = curve[[first, max(0, first - 1)]]
    steps = np.interp([sign * level], sign * around.values, around.steps).round()
    times = axes.times_of(steps)
    taken = (
        steps,
        axes.training_seconds(times),
        axes.seconds_since_submission(times),
        axes.dollars(times) if counts_start else axes.training_dollars(times),
    )
    effort = Effort(*(float(amount) if amount >= 0 else None for [amount] in taken))
    return Reach(axes.run, best, effort, is_at_first_value=first == 0)
