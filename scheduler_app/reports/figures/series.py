"""One metric of one run by step: from its curve by step where it has one, and else from its rounds."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from scheduler_app.reports.figures import step_store
from scheduler_app.reports.figures.sketches import Points, curve_points
from scheduler_app.reports.run.axes import Axes, Numbers


@dataclass(frozen=True)
class Series:
    steps: Numbers
    times: Numbers
    values: Numbers

    @classmethod
    def of_rounds(cls, points: Points, axes: Axes) -> Self:
        return cls(axes.steps_after(points["round"]), points["time"], points["value"])

    @classmethod
    def of_spans(cls, name: str, spans: step_store.Spans, axes: Axes) -> Self:
        """The workers' mean, but an evaluation is the lowest rank's alone."""
        if name.startswith("eval/"):
            spans = spans[spans["rank"] == spans["rank"].min()]
        steps, values = step_store.mean(spans)
        return cls(steps.astype(float), axes.times_of(steps.astype(float)), values)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, which: Any) -> "Series":
        return Series(self.steps[which], self.times[which], self.values[which])

    def __add__(self, later: "Series") -> "Series":
        return Series(
            np.append(self.steps, later.steps),
            np.append(self.times, later.times),
            np.append(self.values, later.values),
        )


def series_of(axes: Axes, name: str, *, whole: bool = False) -> Series:
    """Of very many rounds it has only those that draw the curve, unless it is to be `whole`."""
    spans = step_store.read(axes.run, name)
    if name == "train/lr" and not len(spans):  # by step, the rates are named for their parameter groups
        spans = step_store.read(axes.run, "lr/0")
    first_step = spans["first"].min() if len(spans) else np.inf
    if first_step <= 1:
        return Series.of_spans(name, spans, axes)
    # A run that an early release began has only rounds until it was resumed.
    by_round = Series.of_rounds(curve_points(axes.run, name, whole=whole), axes)
    if not len(spans):
        return by_round
    return by_round[by_round.steps < first_step] + Series.of_spans(name, spans, axes)
