"""Decides whether a value is worse than those before it.

A value is compared twice: with the recent mean, which catches a sudden drop, and with the best or pinned
value, which catches a slow drift. Each threshold grows with the series' noise, so that a noisy series raises
few false alarms. Changes, thresholds and noise are shares: 0.05 is 5%.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist, fmean, median
from typing import NamedTuple

RECENT = 5  # The mean is of this many values.
NOISE_WINDOW = 40
SIGMAS = 2.55
OUTLIER = 6  # This many median distances are four standard deviations.
CLEAR = 0.1  # A change this large counts as noise only when more values show it to be.
STEADY = 0.022  # The usual threshold of 5% all but covers this much noise.
# A noisy series is assumed to have this noise, which weighs as much as this many values.
TYPICAL, TYPICAL_WEIGHT = 0.034, 8


class Value(NamedTuple):
    value: float
    uncertainty: float = 0.0  # This is the standard error of the one measurement.
    regression: bool = False


@dataclass(frozen=True)
class Comparison:
    base: float
    change: float
    threshold: float


@dataclass(frozen=True)
class Judgement:
    """A comparison is None where its base is zero."""

    mean: Comparison | None
    standard: Comparison | None  # This compares with the best value, or with the pinned one.
    regression: bool
    improvement: bool


def judge(
    new: Value,
    earlier: Sequence[Value],
    *,
    higher_is_better: bool,
    threshold: float,
    pinned: int | None = None,
) -> Judgement:
    """`earlier` is oldest first and not empty. A `pinned` index replaces the best, and starts the mean."""
    sign = 1 if higher_is_better else -1
    noise = _noise(earlier[-NOISE_WINDOW:], sign)

    recent = earlier[max(pinned or 0, len(earlier) - RECENT) :]
    error_of_mean = math.hypot(*(result.uncertainty for result in recent)) / len(recent)
    mean = Value(fmean(result.value for result in recent), error_of_mean)
    to_mean = _compare(new, mean, max(threshold, SIGMAS * noise * math.sqrt(1 + 1 / len(recent))))

    if pinned is None:
        # The best of many noisy values was lucky, by about this many standard deviations.
        luck = NormalDist().inv_cdf((len(earlier) - 0.375) / (len(earlier) + 0.25))
        standard = max(earlier) if higher_is_better else min(earlier)
    else:
        luck = 0.0
        standard = earlier[pinned]
    to_standard = _compare(new, standard, max(threshold, (SIGMAS * math.sqrt(2) + luck) * noise))

    regression = any(
        -sign * comparison.change >= comparison.threshold
        for comparison in (to_mean, to_standard)
        if comparison
    )
    improvement = not regression and to_mean is not None and sign * to_mean.change >= to_mean.threshold
    return Judgement(to_mean, to_standard, regression, improvement)


def _noise(earlier: Sequence[Value], sign: int) -> float:
    """A regression that still lasts must not widen the threshold that it is measured by."""
    values = [result.value for result in earlier]
    start = len(values)
    while start and earlier[start - 1].regression:
        start -= 1
    before = values[:start]
    since = values[start:]
    if not before:
        return _spread(since)
    # Noise goes both ways. Values that only stay level or get worse are no sign of it.
    noisy = any(sign * (b - a) > STEADY * abs(a) for a, b in pairwise(since))
    return max(_spread(before), _spread(since)) if noisy else _spread(before)


def _spread(values: list[float]) -> float:
    """The standard deviation as a share of the level, leaving out outliers, jumps and drift."""
    if not (middle := median(values)):
        return 0.0
    offsets = _usual([(value - middle) / abs(middle) for value in values])
    noise = _deviation(offsets)
    steps = [b - a for a, b in pairwise(offsets)]
    if len(steps) < 2:
        noise = noise if all(abs(step) < CLEAR for step in steps) else 0.0
    # A jump or a drift spreads the values, but not the steps from one to the next.
    elif (by_steps := _deviation(_usual(steps)) / math.sqrt(2)) < noise / 2:
        noise = by_steps
    if noise <= STEADY:
        return noise
    # A few values say that a series is noisy, but not yet how noisy.
    weight = len(offsets) / (len(offsets) + TYPICAL_WEIGHT)
    return math.sqrt(weight * noise**2 + (1 - weight) * TYPICAL**2)


def _usual(offsets: list[float]) -> list[float]:
    limit = max(OUTLIER * median(map(abs, offsets)), 2 * TYPICAL)
    return [offset for offset in offsets if abs(offset) <= limit]


def _deviation(values: list[float]) -> float:
    """Replaces `statistics.stdev`, which is exact and therefore slow."""
    mean = fmean(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / max(1, len(values) - 1))


def _compare(new: Value, base: Value, threshold: float) -> Comparison | None:
    change = (new.value - base.value) / abs(base.value) if base.value else math.inf
    if not math.isfinite(change):
        return None
    threshold = max(threshold, SIGMAS * math.hypot(new.uncertainty, base.uncertainty))
    return Comparison(base.value, round(change, 4), max(round(threshold, 4), 0.0001))
