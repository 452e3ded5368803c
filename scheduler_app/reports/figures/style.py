"""What every figure shares. Backgrounds are clear and lines grey, so one figure suits both themes."""

import html
import math
from typing import Any

from scheduler_app.reports.formats import one_line

Figure = dict[str, Any]

# As many as runs can be compared. Each later one lies as far as it can from all before it, in OKLab.
PALETTE = [
    *("#3b82f6", "#f97316", "#10b981", "#e8488a", "#8b5cf6"),
    *("#d4a106", "#06b6d4", "#ef4444", "#7aa816", "#8492a6"),
    *("#906000", "#e8a0e8", "#905088", "#008028", "#307098"),
    *("#a8c8a0", "#80d848", "#a090f8", "#c01850", "#f8a090"),
    *("#b87860", "#98c0f8", "#189080", "#c880b0", "#5058d0"),
    *("#00d8c8", "#808848", "#b858b8", "#c04810", "#f870d0"),
]
GREY, GRID, CLEAR = "#8492a6", "rgba(132,146,166,0.18)", "rgba(0,0,0,0)"
# Room for the usual labels. Plotly widens a margin that is too narrow, but draws everything twice to do it.
MARGIN = {"l": 62, "r": 12, "t": 20, "b": 48}
MARGIN_WITH_LEGEND = MARGIN | {"t": 44}
CONFIG = {
    "displaylogo": False,
    "showSendToCloud": False,
    "showTips": False,
    "modeBarButtonsToRemove": ["select2d", "lasso2d", "zoomIn2d", "zoomOut2d", "autoScale2d"],
}


def literal(text: str, most: int = 160) -> str:
    """Other people's text, shortened, and escaped so that Plotly reads no tag in it."""
    text = one_line(text)
    return html.escape(text if len(text) <= most else text[: most - 1] + "…", quote=False)


def colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def axis(title: str = "", **more: Any) -> dict[str, Any]:
    return {
        "title": {"text": title, "standoff": 6, "font": {"size": 11}},
        "gridcolor": GRID,
        "zeroline": False,
        "automargin": True,
        "ticklabelstandoff": 5,
        "exponentformat": "e",
    } | more


def range_if_flat(traces: list[dict[str, Any]]) -> dict[str, Any]:
    """Plotly would draw a constant 0.01 on an axis from -1 to 1, or blow its rounding errors up."""
    values = [value for trace in traces for value in trace["y"] if value is not None]
    flat = any(values) and math.isclose(min(values), max(values))
    return {"range": sorted([0, 2 * values[0]])} if flat else {}


def note(text: str, **place: Any) -> dict[str, Any]:
    """Text on the figure, in its middle unless `place` says otherwise."""
    return {"text": text, "showarrow": False, "xref": "paper", "yref": "paper", "x": 0.5, "y": 0.5} | place


def figure(data: list[dict[str, Any]], **layout: Any) -> Figure:
    """The figure as plotly.js takes it. Plotly refuses a property or a value that it does not know."""
    from plotly import graph_objects  # commands that draw nothing share these modules' colours and names

    common = {
        "template": {},  # the default one is light only, and larger than most of our figures
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
        "font": {"family": "Inter, system-ui, sans-serif", "size": 11, "color": GREY},
        "margin": MARGIN_WITH_LEGEND if layout.get("showlegend") else MARGIN,
        "hoverlabel": {
            "bgcolor": "#0f172a",
            "bordercolor": "#475569",
            "font": {"color": "#f1f5f9", "size": 12},
            "align": "left",
            "namelength": -1,
        },
        "modebar": {"bgcolor": CLEAR, "color": GREY, "activecolor": PALETTE[0]},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "showlegend": False,
    }
    # Plotly copies a list several times, value by value, so it is shown only the first of each.
    samples = [trace | {name: values[:1] for name, values in _lists_in(trace).items()} for trace in data]
    checked = graph_objects.Figure(samples, common | layout).to_dict()
    traces = [sample | _lists_in(trace) for sample, trace in zip(checked["data"], data, strict=True)]
    return checked | {"data": traces, "config": CONFIG}


def _lists_in(trace: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: values for name, values in trace.items() if isinstance(values, list)}


def blank(why: str) -> Figure:
    hidden = {"visible": False, "fixedrange": True}
    return figure([], xaxis=hidden, yaxis=hidden, annotations=[note(why, font={"size": 13})])
