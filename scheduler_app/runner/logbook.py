"""Sorts what workers log into rounds, and keeps each round's last, lowest and highest value.

A value belongs to the round that holds its step, whenever it arrives. With overlap it comes before that
round is known, and waits. A script logs a round's last step only after the round has left, so the newest
round stays open for such values until the next one closes.

A job's point for a round is its mean over the round's samples. A script's is the value that it logged last.
"""

import math
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scheduler_app.protocol.contract import MAX_METRIC_NAMES

MOST_WAITING = 1_000_000
RATE = "train/lr"  # a script's optimizer gives this one without logging it


class Logged(NamedTuple):
    step: int
    value: float


@dataclass
class Reading:
    """One metric in one round."""

    mean: float | None = None
    step: int = -1  # the latest that has a value
    latest: dict[int, float] = field(default_factory=dict)  # each worker's value at that step
    lowest: float | None = None
    highest: float | None = None

    def add(self, rank: int, step: int, value: float) -> None:
        if step > self.step:
            self.step = step
            self.latest = {}
        if step == self.step:
            self.latest[rank] = value
        if math.isfinite(value):
            self.lowest = value if self.lowest is None else min(self.lowest, value)
            self.highest = value if self.highest is None else max(self.highest, value)

    def figures(self) -> dict[str, float | None]:
        if not self.latest:
            return {"value": self.mean}
        last = statistics.mean(self.latest.values())  # exact, so equal values give that very value
        value = last if self.mean is None else self.mean
        return {"value": value, "last": last, "lowest": self.lowest, "highest": self.highest}


@dataclass
class Page:
    """The metrics of one round."""

    round: int
    samples: int
    last_step: int | None = None
    written_at: float = field(default_factory=time.time)
    readings: dict[str, Reading] = field(default_factory=lambda: defaultdict(Reading))

    def row(self, name: str) -> dict[str, Any]:
        place = {"name": name, "round": self.round, "samples": self.samples, "time": self.written_at}
        return place | self.readings[name].figures()


class Logbook:
    def __init__(self, first_round: int = 0, *, of_script: bool) -> None:
        self._first_round = first_round
        self._of_script = of_script
        self._training: Page | None = None
        self._evaluation: Page | None = None
        self._names: set[str] = set()
        self._waiting: dict[tuple[int, str], list[Logged]] = defaultdict(list)  # by rank and name
        self._changed: dict[tuple[int, str], Page] = {}  # by round and name

    def log(self, rank: int, points: dict[str, list[tuple[int, float]]]) -> None:
        for name, values in points.items():
            if values and name.startswith("train/") and self._has_room_for(name):
                waiting = self._waiting[rank, name]
                first_step, _ = values[0]
                if waiting and waiting[-1].step > first_step:  # those steps were taken again
                    waiting[:] = [logged for logged in waiting if logged.step < first_step]
                waiting += map(Logged._make, values)
        if self._of_script and self._training and self._training.last_step is not None:
            self._enter(self._training, until=self._training.last_step)
        if sum(map(len, self._waiting.values())) > MOST_WAITING:
            self._waiting.update({key: _essentials(values) for key, values in self._waiting.items()})

    def close_round(self, round: int, samples: int, means: dict[str, float]) -> None:
        """`reach` follows, with the round's last step."""
        self._training = page = Page(round, samples)
        for name, mean in means.items():
            if not self._of_script:
                self._reading(page, name).mean = mean
            elif name == RATE and RATE not in self._names:
                self._reading(page, name).add(0, 0, mean)

    def reach(self, step: int) -> None:
        if self._training and self._training.last_step is None:
            self._training.last_step = step
            self._enter(self._training, until=step)

    def evaluate(self, round: int, samples: int, values: dict[str, float]) -> None:
        if not self._evaluation or self._evaluation.round != round:
            self._evaluation = Page(round, samples)
        for name, value in values.items():
            reading = self._reading(self._evaluation, name)
            reading.add(0, reading.step + 1, value)

    def end(self) -> None:
        """What a script logged in a round that was never merged counts too, until a resume drops it."""
        if self._of_script:
            newest = self._training
            page = Page(newest.round + 1, newest.samples) if newest else Page(self._first_round, 0)
            self._enter(page, until=math.inf)

    def take_rows(self) -> list[dict[str, Any]]:
        """Those that have changed since the last call, in the order of their rounds."""
        changed = self._changed
        self._changed = {}
        return [changed[round, name].row(name) for round, name in sorted(changed)]

    def _has_room_for(self, name: str) -> bool:
        if len(self._names) < MAX_METRIC_NAMES:
            self._names.add(name)
        return name in self._names

    def _enter(self, page: Page, until: float) -> None:
        for (rank, name), waiting in list(self._waiting.items()):
            for step, value in waiting:
                if step <= until:
                    self._reading(page, name).add(rank, step, value)
            waiting[:] = [logged for logged in waiting if logged.step > until]
            if not waiting:
                del self._waiting[rank, name]

    def _reading(self, page: Page, name: str) -> Reading:
        self._changed[page.round, name] = page
        return page.readings[name]


def _essentials(values: list[Logged]) -> list[Logged]:
    """The lowest, the highest and the last."""
    finite = sorted(
        (logged for logged in values if math.isfinite(logged.value)), key=lambda logged: logged.value
    )
    return [*sorted({*finite[:1], *finite[-1:]}), values[-1]]
