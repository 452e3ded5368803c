"""One metric of one or several runs."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from scheduler_app.models import JobRun, MetricSummary
from scheduler_app.reports.figures.marks import Place, change_marks
from scheduler_app.reports.figures.sketches import curve_points
from scheduler_app.reports.figures.style import (
    Figure,
    axis,
    blank,
    colour,
    figure,
    note,
    range_if_flat,
)
from scheduler_app.reports.figures.thinning import MOST_POINTS, thin
from scheduler_app.reports.run.clock import Clock
from scheduler_app.reports.run.headline_metric import in_shown_order

X_AXES = {"round": "round", "samples": "samples", "time": "seconds"}
POINTS_IN_A_FIGURE = 5 * MOST_POINTS
FEW_POINTS = 40


def curve_names(runs: Iterable[JobRun]) -> list[str]:
    names = MetricSummary.objects.filter(run__in=runs).values_list("name", flat=True).distinct()
    return in_shown_order(names)


def curve_figure(runs: Sequence[JobRun], name: str, x: str = "round") -> Figure:
    """Each run keeps the colour of its place in `runs`."""
    most = min(MOST_POINTS, POINTS_IN_A_FIGURE // len(runs))
    traces = [_trace(run, name, x, most, colour(index)) for index, run in enumerate(runs)]
    marks = change_marks(runs[0], partial(_place_before, runs[0], name, x)) if len(runs) == 1 else []
    return lines_figure(traces, X_AXES[x], shapes=marks)


def lines_figure(traces: list[dict[str, Any]], unit: str, **layout: Any) -> Figure:
    if not any(trace["x"] for trace in traces):
        return blank("No values yet")
    gaps = any(None in trace["y"] for trace in traces)
    across = axis(unit, showgrid=False, showspikes=True, spikethickness=1, spikecolor="#8492a6")
    if unit in ("round", "step") and max(trace["x"][-1] for trace in traces if trace["x"]) < 8:
        across["dtick"] = 1
    return figure(
        traces,
        xaxis=across | {"exponentformat": "SI", "minexponent": 4},
        yaxis=axis(hoverformat=".5~g", **range_if_flat(traces)),
        hovermode="x unified" if len(traces) <= 10 else "closest",
        annotations=[note("gaps are NaN or infinite", x=1, y=1, xanchor="right", yanchor="bottom")] * gaps,
        **layout,
    )


def _place_before(run: JobRun, name: str, x: str, place: Place) -> float | None:
    # An evaluation's last point may be rounds earlier, and the loss has one in each.
    points = run.metrics.filter(name__in=[name, "train/loss"], round__lt=place.rounds)
    before = points.order_by("round").last()
    if before is None:
        return None
    return Clock.of(run).at(before.time) if x == "time" else getattr(before, x)


def _trace(run: JobRun, name: str, x: str, most: int, tint: str) -> dict[str, Any]:
    points = curve_points(run, name)
    points = points[thin(points["value"], most)]
    places = points[x].tolist()
    if x == "time":
        clock = Clock.of(run)
        places = [round(clock.at(time), 3) for time in places]
    return line(run.label, places, points["value"].tolist(), tint)


def line(name: str, places: list[float], numbers: list[float], tint: str) -> dict[str, Any]:
    values = [value if math.isfinite(value) else None for value in numbers]
    # A value between two gaps has no line to show it.
    marked = len(values) <= FEW_POINTS or None in values
    return {
        "type": "scatter",
        "name": name,
        "x": places,
        "y": values,
        "mode": "lines+markers" if marked else "lines",
        "line": {"color": tint, "width": 2 if len(values) < 300 else 1.25},
        "marker": {"size": 5 if len(values) <= FEW_POINTS else 3},
    }
