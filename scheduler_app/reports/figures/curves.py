"""One metric of one or several runs."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from django.db import connection

from scheduler_app.models import JobRun, MetricSummary
from scheduler_app.reports.figures.style import Figure, axis, blank, colour, figure, note
from scheduler_app.reports.figures.thinning import MOST_POINTS, thin
from scheduler_app.reports.log import start_of

X_AXES = {"round": "round", "samples": "samples", "time": "seconds"}
POINTS_IN_A_FIGURE = 5 * MOST_POINTS
FEW_POINTS = 40


def curve_names(runs: Iterable[JobRun]) -> list[str]:
    """The loss first, then the evaluations, then the rest."""
    names = MetricSummary.objects.filter(run__in=runs).values_list("name", flat=True).distinct()
    return sorted(names, key=lambda name: (name != "train/loss", name))


def curve_figure(runs: Sequence[JobRun], name: str, x: str = "round") -> Figure:
    """Each run keeps the colour of its place in `runs`."""
    most = min(MOST_POINTS, POINTS_IN_A_FIGURE // len(runs))
    traces = [_trace(run, name, x, most, colour(index)) for index, run in enumerate(runs)]
    if not any(trace["x"] for trace in traces):
        return blank("No values yet")
    gaps = any(None in trace["y"] for trace in traces)
    across = axis(X_AXES[x], showgrid=False, showspikes=True, spikethickness=1, spikecolor="#8492a6")
    if x == "round" and max(trace["x"][-1] for trace in traces if trace["x"]) < 8:
        across["dtick"] = 1
    return figure(
        traces,
        xaxis=across | {"exponentformat": "SI", "minexponent": 4},
        yaxis=axis(hoverformat=".5~g", **_range_if_flat(traces)),
        hovermode="x unified" if len(runs) <= 10 else "closest",
        annotations=[note("gaps are NaN or infinite", x=1, y=1, xanchor="right", yanchor="bottom")] * gaps,
    )


def _range_if_flat(traces: list[dict[str, Any]]) -> dict[str, Any]:
    """Plotly would draw a constant 0.01 on an axis from -1 to 1, or blow its rounding errors up."""
    values = [value for trace in traces for value in trace["y"] if value is not None]
    flat = any(values) and math.isclose(min(values), max(values))
    return {"range": sorted([0, 2 * values[0]])} if flat else {}


def _trace(run: JobRun, name: str, x: str, most: int, tint: str) -> dict[str, Any]:
    points = _thinned(run, name, x, most)
    origin = start_of(run) if x == "time" else 0
    values = [value if value is not None and math.isfinite(value) else None for _, value in points]
    # A value between two gaps has no line to show it.
    marked = len(values) <= FEW_POINTS or None in values
    return {
        "type": "scatter",
        "name": run.label,
        "x": [round(place - origin, 3) for place, _ in points],
        "y": values,
        "mode": "lines+markers" if marked else "lines",
        "line": {"color": tint, "width": 2 if len(values) < 300 else 1.25},
        "marker": {"size": 5 if len(values) <= FEW_POINTS else 3},
    }


def _thinned(run: JobRun, name: str, x: str, most: int) -> list[tuple[float, float | None]]:
    series = run.metrics.filter(name=name).order_by("round")
    with connection.cursor() as cursor:  # twice as fast as the ORM's rows
        cursor.execute(*series.values_list(x, "value").query.sql_with_params())
        points = cursor.fetchall()
    values = np.array([value for _, value in points], dtype=float)
    return [points[place] for place in thin(values, most)]
