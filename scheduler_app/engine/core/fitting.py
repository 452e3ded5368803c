"""Fits the length of overlapped rounds to the link. Short rounds train best, and long ones hide the link.

A fragment passes three *stages*: it goes up, is merged, and comes down. They work at once, each on another
fragment, so the slowest must get through all fragments within a round. And a merge that is back late corrects
weights that have moved on, which is cheap only within about an eighth of a round. A round is as short as
these two allow, and has a step for each fragment, also on a slower worker.

A stage is timed from when it was free. With the wait in its queue counted, rounds that are a little too short
would grow far too long, and then shrink again.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from scheduler_app.protocol.messages import Interval

SHORTEST_INTERVAL = 0.05  # seconds; below that, the hook's own cost begins to show
DELAYS_IN_A_ROUND = 8
HEADROOM = 1.1  # of the slowest stage
MOST_UNEQUAL = 3  # A worker that is slower still has some of its fragments passed over.
SHRINK_BELOW, GROW_ABOVE = 0.85, 1.05  # times the length that was last fitted
RECENT_TIMINGS = 9
RECENT_INTERVALS = 32


class Stages(NamedTuple):
    """In seconds, for one fragment of every worker."""

    up: float
    merge: float
    down: float

    @classmethod
    def estimated(cls, up: float, merge: float, down: float, latency: float) -> "Stages":
        """Each stage waits for a message, so they share the latency."""
        return cls(up + latency / 3, merge + latency / 3, down + latency / 3)


def fitted_steps(stages: Stages, fragments: int, steps_per_second: float) -> int:
    interval = max(HEADROOM * max(stages), SHORTEST_INTERVAL)
    seconds = max(fragments * interval, min(fragments, DELAYS_IN_A_ROUND) * sum(stages))
    return max(fragments, math.ceil(seconds * steps_per_second))


class Stopwatch:
    """Times the stages of each merge of one fragment. One of the whole model only takes up their time."""

    def __init__(self) -> None:
        self._arrived_at = -math.inf  # the last update of the last interval
        self._merging: tuple[int, float, float] | None = None  # its interval, its way up, and when it began
        self._merged: dict[int, tuple[float, float, float]] = {}  # by interval: two stages, and their end
        self._delivered_at: dict[int, float] = defaultdict(lambda: -math.inf)  # by rank

    def begin_merge(self, interval: Interval, sent_at: float, arrived_at: float, now: float) -> None:
        """The times are the last sender's, since a wait for slower workers grows with the rounds."""
        if len(interval.fragments) == 1:
            self._merging = interval.number, max(0.0, arrived_at - max(sent_at, self._arrived_at)), now
        self._arrived_at = arrived_at

    def end_merge(self, now: float) -> None:
        if self._merging:
            interval, up, began = self._merging
            self._merged[interval] = up, now - began, now
            self._merging = None
        if len(self._merged) > RECENT_INTERVALS:
            del self._merged[min(self._merged)]

    def deliver(self, rank: int, interval: int, now: float) -> Stages | None:
        free_at = self._delivered_at[rank]
        self._delivered_at[rank] = now
        if interval not in self._merged:
            return None
        up, merge, merged_at = self._merged[interval]
        return Stages(up, merge, now - max(merged_at, free_at))


class Fitting:
    def __init__(self, *, keeps_step: bool) -> None:
        """Workers that keep step go at the pace of the slowest. Otherwise the fastest one's steps count."""
        self._keeps_step = keeps_step
        self.steps = 0  # of a round, once there is a timing
        self._stages: dict[int, deque[Stages]] = defaultdict(_recent)  # by rank
        self._speeds: dict[int, deque[float]] = defaultdict(_recent)
        self._told_steps = 0
        self._told_in = -1  # a round

    def take(
        self, rank: int, stages: Stages, speeds: Mapping[int, float], fragments: int, in_round: int
    ) -> str | None:
        """`speeds` are the steps a second of the workers that are training.

        Returns what to tell the user, if the length has changed much, and at most once a round.
        """
        self._stages[rank].append(stages)
        if rank in speeds:
            self._speeds[rank].append(speeds[rank])
        usual = [_medians(self._stages[rank]) for rank in speeds if rank in self._stages]
        if not usual:
            return None
        slowest = Stages(*map(max, zip(*usual, strict=True)))
        paces = [statistics.median(self._speeds.get(rank, [now])) for rank, now in speeds.items()]
        speed = min(paces) if self._keeps_step else max(paces)
        for_the_slowest = round(fragments * min(speed / min(paces), MOST_UNEQUAL))
        wanted = max(fitted_steps(slowest, fragments, speed), for_the_slowest)
        if not SHRINK_BELOW * self.steps <= wanted <= GROW_ABOVE * self.steps:
            self.steps = wanted
        if 0.6 * self._told_steps < self.steps < 1.6 * self._told_steps or self._told_in == in_round:
            return None
        self._told_steps = self.steps
        self._told_in = in_round
        return (
            f"Rounds are now {self.steps:,} steps long, which is what the link can hide: a step takes "
            f"{1 / speed:.3g} s, and each of {fragments} fragments comes back in {sum(slowest):.3g} s."
        )


def _recent() -> deque[Any]:
    return deque(maxlen=RECENT_TIMINGS)


def _medians(timings: deque[Stages]) -> Stages:
    return Stages(*map(statistics.median_low, zip(*timings, strict=True)))
