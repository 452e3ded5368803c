"""The lines on a run's curves where a change of `set` or `resume` took effect.

That is later than it was asked for, since the rounds that are under way keep their settings. Going back
keeps the changed settings too, so a change in what was dropped moves to where the run went on.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from scheduler_app.engine.events import Kind
from scheduler_app.models import LIVE, JobRun
from scheduler_app.reports.figures.style import GREY, literal
from scheduler_app.reports.formats import pairs
from scheduler_app.reports.run.axes import Axes

MOST_MARKS = 20
LABEL_SHARE = 0.06  # of a small figure's width, which an upright label takes


class Place(NamedTuple):
    rounds: int  # that were done before
    steps: int | None  # older runs did not note them

    def step_among(self, axes: Axes) -> int:
        return axes.steps_in(self.rounds) if self.steps is None else self.steps


@dataclass
class Change:
    name: str
    value: Any
    place: Place
    is_in_effect: bool


def change_marks(
    run: JobRun, position_of: Callable[[Place], float | None], traces: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    by_position: dict[float, dict[str, Any]] = defaultdict(dict)
    for change in _changes(run)[-MOST_MARKS:]:
        is_waiting = run.state in LIVE and not change.is_in_effect
        if not is_waiting and (position := position_of(change.place)) is not None:
            by_position[position][change.name] = change.value
    places = [*by_position, *(place for trace in traces for place in trace["x"][:1] + trace["x"][-1:])]
    labels = _labels(by_position, LABEL_SHARE * (max(places, default=0) - min(places, default=0)))
    return [_mark(position, labels.get(position, "")) for position in by_position]


def _labels(by_position: dict[float, dict[str, Any]], room: float) -> dict[float, str]:
    """Marks that are too near for a label each share that of the first."""
    labels: dict[float, str] = {}
    for position in sorted(by_position):
        text = pairs(by_position[position])
        if labels and position - max(labels) < room:
            labels[max(labels)] += f" → {text}"
        else:
            labels[position] = text
    return labels


def _changes(run: JobRun) -> list[Change]:
    # Unsorted, they come from an index.
    events = run.events.filter(kind__in=(Kind.NOTE, Kind.REWIND)).order_by()
    changes: list[Change] = []
    for event in sorted(events, key=attrgetter("seq")):
        data = event.data
        if event.kind == Kind.REWIND:
            went_on_at = Place(event.round or 0, data.get("steps"))
            for change in changes:
                if change.place.rounds >= went_on_at.rounds:
                    change.place = went_on_at
                change.is_in_effect = True
        elif "applied" in data:
            for change in changes:
                if change.name in data["applied"] and not change.is_in_effect:
                    change.place = Place(data["after_rounds"], data["after_steps"])
                    change.is_in_effect = True
        elif "changes" in data:
            asked_at = Place(data["after_rounds"], None)
            for name, value in data["changes"].items():
                changes.append(Change(name, value, asked_at, is_in_effect=name == "budget"))
    return changes


def _mark(position: float, text: str) -> dict[str, Any]:
    label = {"text": literal(text, 40), "font": {"size": 10, "color": GREY}}
    return {
        "type": "line",
        "x0": position,
        "x1": position,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": {"color": GREY, "dash": "dot", "width": 1},
        "label": label | {"textposition": "end", "xanchor": "right", "yanchor": "top"},
    }
