"""One value of one run by step: each worker's line and their mean, or the rates of all parameter groups."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler_app.models import JobRun, MetricSummary
from scheduler_app.reports.figures import step_store
from scheduler_app.reports.figures.curves import line, lines_figure
from scheduler_app.reports.figures.marks import change_marks
from scheduler_app.reports.figures.style import Figure, colour, literal
from scheduler_app.reports.figures.thinning import MOST_POINTS, thin
from scheduler_app.reports.run.axes import Axes
from scheduler_app.reports.run.headline_metric import in_shown_order

RATES = "lr"  # the figure of all curves that are named lr/GROUP
# A trainer logs the norm from before it clips, and ours is from after.
REPLACES = {RATES: "train/lr", "train/grad_norm": "grad_norm"}
POINTS_OF_ALL_LINES = 2 * MOST_POINTS
MOST_IN_A_LEGEND = 5
Line = tuple[NDArray[np.int64], NDArray[np.float64]]


@dataclass(frozen=True)
class ShownCurve:
    name: str
    has_steps: bool  # or else only a point for each round
    summary: MetricSummary | None


def shown_curves(run: JobRun, *, by_step: bool = True) -> list[ShownCurve]:
    """The loss, the evaluations, and then the rest. Of two curves for one thing, it has the better."""
    summaries = {summary.name: summary for summary in run.summaries.all()}
    stepped = {RATES if _is_rate(name) else name for name in step_store.names(run)} if by_step else set()
    names = summaries.keys() | stepped
    names -= {worse for better, worse in REPLACES.items() if better in stepped}
    return [ShownCurve(name, name in stepped, summaries.get(name)) for name in in_shown_order(names)]


def step_figure(run: JobRun, name: str) -> Figure:
    traces = _rates(run) if name == RATES else _workers(step_store.read(run, name))
    axes = Axes(run)
    marks = change_marks(run, lambda place: place.step_among(axes) or None, traces)
    return lines_figure(traces, "step", shapes=marks, showlegend=1 < len(traces) <= MOST_IN_A_LEGEND)


def _is_rate(name: str) -> bool:
    return name.startswith(f"{RATES}/")


def _workers(spans: step_store.Spans) -> list[dict[str, Any]]:
    workers = step_store.by_rank(spans)
    if len(workers) <= 1:
        return [_trace(f"worker {rank}", step_store.outline(own), 1, 0) for rank, own in workers.items()]
    traces = [
        _trace(f"worker {rank}", step_store.outline(own), len(workers), rank + 1) | {"opacity": 0.45}
        for rank, own in workers.items()
    ]
    return [*traces, _trace("mean", step_store.mean(spans), 1, 0) | {"legendrank": 0}]


def _rates(run: JobRun) -> list[dict[str, Any]]:
    names = sorted(filter(_is_rate, step_store.names(run)), key=lambda name: (len(name), name))
    return [
        _trace(
            f"group {name.partition('/')[2]}", step_store.mean(step_store.read(run, name)), len(names), index
        )
        for index, name in enumerate(names)
    ]


def _trace(name: str, points: Line, among: int, tint: int) -> dict[str, Any]:
    steps, values = points
    kept = thin(values, max(20, min(MOST_POINTS, POINTS_OF_ALL_LINES // among)))
    # Six digits draw the same, in a third of the bytes.
    short = [float(f"{value:.6g}") if math.isfinite(value) else value for value in values[kept].tolist()]
    return line(literal(name), steps[kept].tolist(), short, colour(tint))
