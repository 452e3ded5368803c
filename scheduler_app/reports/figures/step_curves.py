"""One value of one run by step: each worker's line and their mean, or the rates of all parameter groups."""

import math
from functools import partial
from typing import Any

import numpy as np
from django.db.models import F, Sum
from numpy.typing import NDArray

from scheduler_app.models import JobRun
from scheduler_app.reports.figures import step_store
from scheduler_app.reports.figures.curves import line, lines_figure
from scheduler_app.reports.figures.marks import Place, change_marks
from scheduler_app.reports.figures.style import Figure, colour, literal
from scheduler_app.reports.figures.thinning import MOST_POINTS, thin

RATES = "lr"  # the figure of all curves that are named lr/GROUP
POINTS_OF_ALL_LINES = 2 * MOST_POINTS
MOST_IN_A_LEGEND = 5
Line = tuple[NDArray[np.int64], NDArray[np.float64]]


def step_curve_names(run: JobRun) -> list[str]:
    return list(dict.fromkeys(RATES if _is_rate(name) else name for name in step_store.names(run)))


def step_figure(run: JobRun, name: str) -> Figure:
    traces = _rates(run) if name == RATES else _workers(step_store.read(run, name))
    marks = change_marks(run, partial(_steps_before, run))
    return lines_figure(traces, "step", shapes=marks, showlegend=1 < len(traces) <= MOST_IN_A_LEGEND)


def _steps_before(run: JobRun, place: Place) -> float | None:
    if place.steps is not None:
        return place.steps or None
    rounds = run.rounds.filter(number__lt=place.rounds, survivors__gt=0)
    return rounds.aggregate(each=Sum(F("steps") / F("survivors")))["each"]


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
