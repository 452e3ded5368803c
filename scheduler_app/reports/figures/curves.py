"""One metric of one or several runs."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from scheduler_app.models import JobRun, MetricSummary
from scheduler_app.reports.figures.marks import Place, change_marks
from scheduler_app.reports.figures.series import Series, series_of
from scheduler_app.reports.figures.sketches import curve_points
from scheduler_app.reports.figures.style import (
    Figure,
    axis,
    blank,
    colour,
    figure,
    literal,
    note,
    range_if_flat,
)
from scheduler_app.reports.figures.thinning import MOST_POINTS, thin
from scheduler_app.reports.run.axes import Axes, Axis, Numbers
from scheduler_app.reports.run.headline_metric import in_shown_order

UNITS = {Axis.TIME: "seconds of training", Axis.SUBMITTED: "seconds since submission"}
BY_ROUND = (Axis.ROUND, Axis.SAMPLES)  # only rounds have these
POINTS_IN_A_FIGURE = 5 * MOST_POINTS
FEW_POINTS = 40


def curve_names(runs: Iterable[JobRun]) -> list[str]:
    names = MetricSummary.objects.filter(run__in=runs).values_list("name", flat=True).distinct()
    return in_shown_order(names)


def curve_figure(runs: Sequence[JobRun], name: str, x: Axis = Axis.ROUND) -> Figure:
    """Each run keeps the colour of its place in `runs`. One that has no place on the axis is named."""
    most = min(MOST_POINTS, POINTS_IN_A_FIGURE // len(runs))
    traces = []
    unplaced = []
    for index, run in enumerate(runs):
        axes = Axes(run)
        places, values = _points(axes, name, x, most)
        if np.isnan(places).any():
            unplaced.append(run.label)
            places = values = np.empty(0)
        traces.append(line(run.label, places.round(6).tolist(), values.tolist(), colour(index)))
    why = "nothing was rented" if x == Axis.DOLLARS else f"{Axis(x).label} unknown"
    remark = f"Not drawn ({why}): {literal(', '.join(unplaced), 50)}" if unplaced else ""
    marks = change_marks(runs[0], partial(_place_of, axes, name, x), traces) if len(runs) == 1 else []
    return lines_figure(traces, UNITS.get(x, str(x)), remark, shapes=marks)


def lines_figure(traces: list[dict[str, Any]], unit: str, remark: str = "", **layout: Any) -> Figure:
    if not any(trace["x"] for trace in traces):
        return blank(remark or "No values yet")
    gaps = "gaps are NaN or infinite" if any(None in trace["y"] for trace in traces) else ""
    remark = "; ".join(filter(None, [remark, gaps]))
    across = axis(unit, showgrid=False, showspikes=True, spikethickness=1, spikecolor="#8492a6")
    if unit in ("round", "step") and max(trace["x"][-1] for trace in traces if trace["x"]) < 8:
        across["dtick"] = 1
    return figure(
        traces,
        xaxis=across | {"exponentformat": "none" if unit == "dollars" else "SI", "minexponent": 4},
        yaxis=axis(hoverformat=".5~g", **range_if_flat(traces)),
        hovermode="x unified" if len(traces) <= 10 else "closest",
        annotations=[note(remark, x=1, y=1, xanchor="right", yanchor="bottom")] if remark else [],
        **layout,
    )


def _points(axes: Axes, name: str, x: Axis, most: int) -> tuple[Numbers, Numbers]:
    """The places and the values. A place that is not known is NaN."""
    if x not in BY_ROUND:
        series = series_of(axes, name)
        series = series[thin(series.values, most)]
        return _along(x, series, axes), series.values
    points = curve_points(axes.run, name)
    points = points[thin(points["value"], most)]
    is_unknown = x == Axis.SAMPLES and not points["samples"].any()
    return np.full(len(points), np.nan) if is_unknown else points[str(x)], points["value"]


def _along(x: Axis, series: Series, axes: Axes) -> Numbers:
    if x == Axis.STEP:
        return series.steps
    if x == Axis.TIME:
        return axes.training_seconds(series.times)
    if x == Axis.SUBMITTED:
        return axes.seconds_since_submission(series.times)
    return axes.dollars(series.times)


def _place_of(axes: Axes, name: str, x: Axis, place: Place) -> float | None:
    if x in BY_ROUND:
        # An evaluation's last point may be rounds earlier, and the loss has one in each.
        points = axes.run.metrics.filter(name__in=[name, "train/loss"], round__lt=place.rounds)
        return points.order_by("round").values_list(str(x), flat=True).last()
    steps = np.array([place.step_among(axes)], float)
    [position] = _along(x, Series(steps, axes.times_of(steps), steps), axes).tolist()
    return position if position > 0 else None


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
