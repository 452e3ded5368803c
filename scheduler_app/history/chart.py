"""A series as a Plotly figure: its values, the band in which they raise no alert, and what changed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from scheduler_app.history import wording
from scheduler_app.history.metrics import amount
from scheduler_app.models.history import Better, Outcome, Result, Series
from scheduler_app.reports.figures.style import (
    GREY,
    PALETTE,
    Figure,
    axis,
    blank,
    figure,
    literal,
    range_if_flat,
)
from scheduler_app.reports.formats import moment

MOST_POINTS = 500
TICKS = 6
BLUE, GREEN, RED = PALETTE[0], PALETTE[2], PALETTE[7]
MARKS = {  # Each has a colour, a symbol and a size. The symbol is for those who cannot tell colours apart.
    "": (BLUE, "circle", 6),
    Outcome.IMPROVEMENT: (GREEN, "diamond", 9),
    Outcome.REGRESSION: (RED, "square", 9),
    "dismissed": (GREY, "square", 8),
}


class Point(NamedTuple):
    place: Any  # on the x axis: an index, or a time
    result: Result
    hover: str


def series_figure(series: Series, *, by_time: bool = False) -> Figure:
    """Points stand side by side in the order of the check, or else at the time of their measurement."""
    results = list(series.results.select_related("case").reverse()[:MOST_POINTS])[::-1]
    if not results:
        return blank("No results")
    hovers = [_hover(result, before) for before, result in zip([None, *results], results, strict=False)]
    places = [result.case.measured_at.isoformat() if by_time else n for n, result in enumerate(results)]
    points = sorted(map(Point, places, results, hovers), key=lambda point: point.place)
    measured = [point for point in points if point.result.value is not None]
    failed = [point for point in points if point.result.value is None]
    marks = [MARKS["dismissed" if result.dismissed else result.verdict] for _, result, _ in measured]
    traces = [
        *_band(series, measured),
        _trace(measured, "results")
        | {
            "y": [point.result.value for point in measured],
            "mode": "lines+markers",
            "line": {"color": BLUE, "width": 1.5},
            "marker": {key: [mark[n] for mark in marks] for n, key in enumerate(("color", "symbol", "size"))}
            | {"opacity": 1, "line": {"width": 0}},
        },
        # A failure has no value, so failures get an axis of their own along the bottom.
        _trace(failed, "failed")
        | {"y": [0.05] * len(failed), "yaxis": "y2", "marker": {"color": RED, "symbol": "x", "size": 9}},
    ]
    pinned = [result.value for _, result, _ in measured if result.pk == series.baseline_id]
    return figure(
        traces,
        xaxis=axis(showgrid=False, **({"type": "date"} if by_time else _version_ticks(results))),
        yaxis=axis(literal(series.unit), exponentformat="SI", minexponent=4, visible=bool(measured))
        | range_if_flat(traces[:-1]),
        yaxis2={"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
        hovermode="closest",
        shapes=[_level(value) for value in pinned],
    )


def _trace(points: Sequence[Point], name: str) -> dict[str, Any]:
    return {
        "type": "scatter",
        "name": name,
        "mode": "markers",
        "x": [point.place for point in points],
        "customdata": [point.result.case.get_absolute_url() for point in points],
        "hovertext": [point.hover for point in points],
        "hoverinfo": "text",
    }


def _band(series: Series, points: Sequence[Point]) -> list[dict[str, Any]]:
    """Shades the values that would be neither a regression nor an improvement."""
    sign = 1 if series.better == Better.HIGHER else -1

    def edge(comparison: dict[str, float], way: int) -> float:
        limit = comparison["base"] + way * sign * abs(comparison["base"]) * comparison["threshold"]
        return max(limit, 0) if comparison["base"] > 0 else limit

    judged = [(place, result.comparisons) for place, result, _ in points if "mean" in result.comparisons]
    strictest = max if sign > 0 else min
    worse = [strictest(edge(base, -1) for base in bases.values()) for _, bases in judged]
    better = [
        strictest(limit, edge(bases["mean"], 1)) for limit, (_, bases) in zip(worse, judged, strict=True)
    ]
    common = {"type": "scatter", "mode": "lines", "hoverinfo": "skip", "line": {"width": 0}}
    common["x"] = [place for place, _ in judged]
    return [
        common | {"name": "regression limit", "y": worse},
        common | {"name": "band", "y": better, "fill": "tonexty", "fillcolor": "rgba(59,130,246,0.13)"},
    ]


def _level(value: float | None) -> dict[str, Any]:
    return {
        "type": "line",
        "xref": "paper",
        **{"x0": 0, "x1": 1, "y0": value, "y1": value},
        "line": {"color": GREY, "width": 1, "dash": "dot"},
        "label": {"text": "pinned", "textposition": "start", "font": {"color": GREY, "size": 10}},
    }


def _hover(result: Result, before: Result | None) -> str:
    case = result.case
    changed = (
        wording.differences(wording.short_facts(before.case), wording.short_facts(case)) if before else []
    )
    lines = [f"{case}, {moment(case.measured_at)}", *changed]
    if result.verdict == Outcome.FAILED:
        # A long failure takes two lines.
        title, *rest = wording.finding(result).split(", ", 1)
    else:
        title = amount(result.value, result.series.unit)
        rest = [wording.comparison_of(result)]
    if result.value is not None:
        title = f"{title} {result.verdict}"
    lines = [*rest, *lines]
    return "<br>".join([f"<b>{literal(title, 80)}</b>", *(literal(line, 80) for line in lines)])


def _version_ticks(results: list[Result]) -> dict[str, Any]:
    last = len(results) - 1
    places = list(range(last, -1, -(last // TICKS + 1)))
    labels = [literal(wording.version_of(results[place].case), 14) for place in places]
    return {
        "tickvals": places,
        "ticktext": labels,
        "tickangle": 0,
        "range": [-0.5 - last / 50, last * 1.02 + 0.5],
    }
