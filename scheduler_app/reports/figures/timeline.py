"""What the scheduler and each worker did in a stretch of rounds."""

import time
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from scheduler_app.engine.events import Kind
from scheduler_app.models import Event, JobRun, State
from scheduler_app.reports.figures.style import (
    GREY,
    MARGIN_WITH_LEGEND,
    Figure,
    axis,
    blank,
    figure,
    literal,
    note,
)
from scheduler_app.reports.formats import duration, gist, number, pairs, size
from scheduler_app.reports.run.clock import Clock

# In the order of drawing, so that short spans lie on top of long ones.
COLOURS = {
    "train": "#22c55e",
    "evaluate": "#06b6d4",
    "push": "#3b82f6",
    "pull": "#f97316",
    "aggregate": "#8b5cf6",
    "failed": "#ef4444",
}
LEGEND = ("push", "train", "pull", "aggregate", "evaluate", "failed")
MOST_WORKER_ROUNDS = 1500
SCHEDULER = -1  # the lane above those of the ranks
HEADING_PIXELS, PAUSE_PIXELS = 38, 18
MOST_PAUSE_LABELS = 6
SMALLEST_GAP = 0.02  # of the span that it is in
# The offset and width of what may go on during training, and so gets a strip of its own in the lane.
STRIPS = {"evaluate": (0.33, 0.12)}
OVERLAPPED_STRIPS = {
    "push": (-0.42, 0.14),
    "train": (-0.24, 0.48),
    "evaluate": (-0.24, 0.48),
    "pull": (0.28, 0.14),
}


@dataclass(frozen=True)
class Span:
    kind: str
    lane: int
    start: float
    end: float
    hover: str
    open: bool = False  # still going on


def newest_round(run: JobRun) -> int | None:
    rounds = run.events.filter(round__isnull=False, superseded=False, kind=Kind.ROUND_START)
    if run.is_script and run.state == State.FINISHED:  # one more was opened before its loop ended
        rounds = rounds.filter(round__lt=run.rounds_done)
    return rounds.order_by("-round").values_list("round", flat=True).first()


def timeline_figure(run: JobRun, count: int, first: int | None = None) -> Figure:
    """`count` rounds from `first`, or the newest. `layout.meta` says which were drawn."""
    newest = newest_round(run)
    if newest is None:
        return blank("No round was started" if run.ended else "Waiting for the first round")
    overlaps = run.settings["overlap"] == "on"
    count = max(1, min(count, MOST_WORKER_ROUNDS // (run.settings["nodes"] * (4 if overlaps else 1))))
    first = max(0, min(newest if first is None else first, newest - count + 1))
    last = min(newest, first + count - 1)
    events = _events(run, first, last)
    now = time.time() if run.state == State.RUNNING and last == newest else None
    spans = [*_headings(events, now), *_finished(events), *_training(events, now)]
    spans, pauses = _on_clock(spans, Clock.of(run))

    ranks = range(max(run.settings["nodes"], *(span.lane + 1 for span in spans)))
    lanes = {SCHEDULER: "scheduler"} | {rank: f"worker {rank}" for rank in ranks}
    by_kind = defaultdict(list)
    for span in spans:
        by_kind[span.kind].append(span)
    strips = OVERLAPPED_STRIPS if overlaps else STRIPS
    bars = [_bars(kind, by_kind[kind], *strips.get(kind, (-0.28, 0.56))) for kind in COLOURS if by_kind[kind]]
    lane_pixels = 34 if len(lanes) <= 9 else 18
    heading_lanes = HEADING_PIXELS / lane_pixels
    pause_pixels = PAUSE_PIXELS * len(pauses[-MOST_PAUSE_LABELS:])
    return figure(
        [_heading_bars(by_kind["round"], heading_lanes), *bars, _crosses(by_kind["failed"])],
        height=90 + HEADING_PIXELS + len(lanes) * lane_pixels + pause_pixels,
        barmode="overlay",
        hovermode="closest",
        showlegend=True,
        uniformtext={"mode": "hide", "minsize": 10},  # a heading shows once its round is wide enough
        margin=MARGIN_WITH_LEGEND | {"l": 90},
        xaxis=axis("seconds since the start", exponentformat="none"),
        yaxis=axis(
            tickvals=list(lanes),
            ticktext=list(lanes.values()),
            range=[len(ranks) - 0.5 + pause_pixels / lane_pixels, SCHEDULER - 0.55 - heading_lanes],
            fixedrange=True,
            showgrid=False,
        ),
        shapes=[_pause_line(at) for at, _ in pauses],
        annotations=_pause_labels(pauses[-MOST_PAUSE_LABELS:], spans),
        meta={"first": first, "last": last, "newest": newest},
    )


def _events(run: JobRun, first: int, last: int) -> list[Event]:
    """By sequence number, since a worker lost between rounds belongs to none."""
    events = run.events.filter(superseded=False)
    starts = events.filter(kind=Kind.ROUND_START, round__range=(first, last + 1))
    begun = dict(starts.order_by("-round", "-seq").values_list("round", "seq"))
    end = begun.get(last + 1)
    return list(events.filter(seq__gte=min(begun.values(), default=0), **({"seq__lt": end} if end else {})))


def _headings(events: list[Event], now: float | None) -> list[Span]:
    spans: list[Span] = []
    for event in events:
        data = event.data
        if event.kind == Kind.ROUND_START:
            spans.append(Span("round", SCHEDULER, event.time, event.time, f"round {event.round}", open=True))
        elif event.kind == Kind.ROUND_END and spans:
            survived = f"[{data.get('survivors', 0)}/{data.get('workers', 0)}]"
            heading = f"round {event.round} {survived} {event.duration or 0:.2f}s"
            spans[-1] = Span("round", SCHEDULER, spans[-1].start, event.time, heading)
        elif event.round is not None and spans and spans[-1].open:
            spans[-1] = replace(spans[-1], end=max(spans[-1].end, event.time))
    if now and spans and spans[-1].open:
        spans[-1] = replace(spans[-1], end=now)
    return spans


def _finished(events: list[Event]) -> list[Span]:
    spans = []
    for event in events:
        kind = "failed" if event.error or event.kind == Kind.LOST else event.kind
        if kind not in COLOURS:
            continue
        length = 0 if event.kind == Kind.ROUND_END else event.duration or 0
        lane = SCHEDULER if event.rank is None else event.rank
        began = event.time - length
        hover = _hover(event)
        parts = event.data.get("spans", [(0, length)]) if kind != "failed" else [(0, length)]
        own = [Span(kind, lane, began + start, began + end, hover) for start, end in _joined(parts, length)]
        spans += own
        if kind in (Kind.PUSH, Kind.PULL):
            spans += (replace(span, lane=SCHEDULER) for span in own)
    return spans


def _joined(parts: list[tuple[float, float]], length: float) -> list[tuple[float, float]]:
    """An overlapped round has a part for each fragment. Gaps too small to see are not drawn."""
    joined = parts[:1]
    for start, end in parts[1:]:
        if start - joined[-1][1] < SMALLEST_GAP * length:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def _training(events: list[Event], now: float | None) -> list[Span]:
    """An event marks the end of a span, so a worker whose last one is a push is training now."""
    if now is None:
        return []
    latest: dict[int, Event] = {}
    for event in events:
        if event.kind in (Kind.ROUND_START, Kind.ROUND_END):
            latest.clear()
        elif event.rank is not None and event.kind != Kind.EVALUATE:
            latest[event.rank] = event
    return [
        Span("train", rank, event.time, now, f"training for {duration(now - event.time)}", open=True)
        for rank, event in latest.items()
        if event.kind == Kind.PUSH and not event.error
    ]


def _on_clock(spans: list[Span], clock: Clock) -> tuple[list[Span], list[tuple[float, float]]]:
    """The spans in the log's seconds, and the place and length of each pause among them."""

    def shown(moment: float) -> float:
        return round(clock.at(moment), 5)

    start = min(span.start for span in spans)
    end = max(span.end for span in spans)
    pauses = [(shown(since), until - since) for since, until in clock.pauses if start < until <= end]
    return [replace(span, start=shown(span.start), end=shown(span.end)) for span in spans], pauses


def _hover(event: Event) -> str:
    data = event.data
    title = [f"<b>{literal(event.kind)}</b>"]
    title += [f"round {event.round}"] * (event.round is not None)
    title += [f"worker {event.rank}"] * (event.rank is not None)
    amounts = [duration(event.duration)] * (event.duration is not None)
    amounts += [size(event.bytes)] * (event.bytes is not None)
    named = {"steps": "steps", "loss": "loss", "weight_norm": "|W|", "delta_norm": "Δ"}
    lines = [
        " · ".join(amounts),
        " · ".join(f"{name} {number(data[key])}" for key, name in named.items() if data.get(key) is not None),
        pairs(data.get("metrics", {})),
        gist(event.error),
        str(data.get("output") or "").rstrip().rpartition("\n")[2],
    ]
    return "<br>".join([" · ".join(title), *(literal(line, 110) for line in lines if line)])


def _placed(spans: list[Span]) -> dict[str, Any]:
    return {
        "type": "bar",
        "orientation": "h",
        "y": [span.lane for span in spans],
        "base": [span.start for span in spans],
        "x": [round(span.end - span.start, 5) for span in spans],
        "hovertext": [span.hover for span in spans],
        "hoverinfo": "text",
    }


def _bars(kind: str, spans: list[Span], offset: float, width: float) -> dict[str, Any]:
    marker = {
        "color": COLOURS[kind],
        "opacity": [0.45 if span.open else 1 for span in spans],
        "line": {"color": COLOURS[kind], "width": 1.5},  # the outline shows a span of any length
    }
    shape = {"offset": offset, "width": width}
    return _placed(spans) | shape | {"name": kind, "legendrank": LEGEND.index(kind), "marker": marker}


def _heading_bars(spans: list[Span], height: float) -> dict[str, Any]:
    choices = [_heading_choices(span.hover) for span in spans]
    return _placed(spans) | {
        "name": "rounds",
        "showlegend": False,
        "width": height,
        "offset": -0.5 - height,  # just above the scheduler's lane
        "marker": {"color": "rgba(132,146,166,0.16)", "line": {"color": "rgba(132,146,166,0.4)", "width": 1}},
        "text": [own[0] for own in choices],
        "meta": {"choices": choices},  # headings.js picks the longest that fits
        "textposition": "inside",
        "textangle": 0,
        "insidetextanchor": "middle",
        "textfont": {"size": 10, "color": GREY},
    }


def _heading_choices(heading: str) -> list[str]:
    number = heading.split()[1]
    return [heading.replace(" [", " <br>["), f"round<br>{number}", number]


def _crosses(spans: list[Span]) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": "markers",
        "showlegend": False,
        "x": [span.end for span in spans],
        "y": [span.lane for span in spans],
        "hovertext": [span.hover for span in spans],
        "hoverinfo": "text",
        "marker": {
            "symbol": "x",
            "size": 12,
            "color": COLOURS["failed"],
            "line": {"color": "#fff", "width": 1},
        },
    }


def _pause_labels(pauses: list[tuple[float, float]], spans: list[Span]) -> list[dict[str, Any]]:
    """Each has a line of its own under the lanes, and lies on the side of its pause that has more room."""
    middle = (min(span.start for span in spans) + max(span.end for span in spans)) / 2
    return [
        note(
            f"paused for {duration(length)}",
            xref="x",
            x=at,
            xanchor="left" if at < middle else "right",
            y=0,
            yanchor="bottom",
            yshift=line * PAUSE_PIXELS,
        )
        for line, (at, length) in enumerate(pauses)
    ]


def _pause_line(at: float) -> dict[str, Any]:
    line = {"color": GREY, "dash": "dot", "width": 1}
    return {"type": "line", "x0": at, "x1": at, "yref": "paper", "y0": 0, "y1": 1, "line": line}
