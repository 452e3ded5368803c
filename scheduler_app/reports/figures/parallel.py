"""Parallel coordinates of a set: an axis for each swept name and one for a metric, and a line for each run.

They are drawn as ordinary lines, since Plotly's own need `unsafe-eval` in the content security policy.
"""

from collections.abc import Callable, Sequence
from typing import Any

from scheduler_app.models import JobRun
from scheduler_app.reports.figures.style import GREY, Figure, axis, blank, figure, literal, note
from scheduler_app.reports.formats import number

WORST_TO_BEST = ["#a8b3c4", "#8fb3dd", "#62a6f5", "#3b82f6", "#7c5cf6"]
BEST = "#d946ef"  # no run has this colour in the curves
MOST_TICKS = 12

Scored = tuple[JobRun, float]


def parallel_figure(ranked: Sequence[Scored], names: Sequence[str], metric: str) -> Figure:
    """`ranked` holds runs with their scores, the best first."""
    if not ranked:
        return blank("No run has a result yet")
    columns = [[run.params.get(name) for run, _ in ranked] for name in names]
    scales = [*map(_ordinal, columns), _linear([score for _, score in ranked])]
    titles = [*names, metric]

    lines: dict[str, dict[str, Any]] = {}
    for place, (run, score) in reversed(list(enumerate(ranked))):
        tint = WORST_TO_BEST[-1 - place * len(WORST_TO_BEST) // len(ranked)] if place else BEST
        trace = lines.setdefault(tint, _trace(tint, len(ranked)))
        values = [*(column[place] for column in columns), score]
        facts = (
            literal(f"{title} = {number(value)}", 60) for title, value in zip(titles, values, strict=True)
        )
        trace["x"] += [*range(len(titles)), None]
        trace["y"] += [*(height(value) for (height, _), value in zip(scales, values, strict=True)), None]
        trace["hovertext"] += ["<br>".join([f"<b>run {run.label}</b>", *facts])] * (len(titles) + 1)
        trace["customdata"] += [run.label] * (len(titles) + 1)

    ticks = [
        note(literal(text, 18), xref="x", yref="y", x=x, y=y, **_beside(left=x < len(names)))
        for x, (_, marks) in enumerate(scales)
        for y, text in marks
    ]
    return figure(
        list(lines.values()),
        hovermode="closest",
        dragmode=False,
        margin={"l": 70, "r": 60, "t": 46, "b": 10},
        xaxis=axis(
            side="top",
            tickvals=list(range(len(titles))),
            ticktext=[f"<b>{literal(title, 30)}</b>" for title in titles],
            range=[-0.02, len(names) + 0.02],
            gridcolor=GREY,
        ),
        yaxis={"visible": False, "range": [-0.06, 1.06]},
        annotations=ticks,
    )


Scale = tuple[Callable[[Any], float], list[tuple[float, str]]]  # a value's height from 0 to 1, and the ticks


def _ordinal(values: list[Any]) -> Scale:
    """Evenly spaced, which suits 0.001, 0.01, 0.1 as well as it does words."""
    numeric = all(isinstance(value, int | float) for value in values)
    texts = list(dict.fromkeys(map(number, sorted(values, key=float if numeric else number))))
    heights = {text: place / (len(texts) - 1) if texts[1:] else 0.5 for place, text in enumerate(texts)}
    marked = texts[:: -(-len(texts) // MOST_TICKS)]
    return lambda value: heights[number(value)], [(heights[text], text) for text in marked]


def _linear(values: list[float]) -> Scale:
    low = min(values)
    high = max(values)
    if low == high:
        return _ordinal(values)
    marks = [(step / 4, f"{low + (high - low) * step / 4:.4g}") for step in range(5)]
    return lambda value: (value - low) / (high - low), marks


def _beside(*, left: bool) -> dict[str, Any]:
    return {"xanchor": "right", "xshift": -6} if left else {"xanchor": "left", "xshift": 6}


def _trace(tint: str, runs: int) -> dict[str, Any]:
    best = tint == BEST
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "line": {"color": tint, "width": 3 if best else 1.5, "shape": "spline", "smoothing": 0.4},
        "marker": {"size": 7 if best else 5},
        "opacity": 1 if best else 0.8 if runs <= 50 else 0.4,
        "hoverinfo": "text",
    } | {key: [] for key in ("x", "y", "hovertext", "customdata")}
