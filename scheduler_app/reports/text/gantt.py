"""The text Gantt: for each round, a row for the scheduler and one for each worker."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from scheduler_app.engine.events import Kind
from scheduler_app.models import Event, JobRun, State
from scheduler_app.reports.formats import gist

Spans = list[tuple[str, str]]  # one line, as (text, what it stands for: a key of MARKS, "heading" or "")

DEAD = "dead"
MARKS: dict[str, str] = {Kind.PUSH: "▒", Kind.TRAIN: "█", Kind.PULL: "░", Kind.AGGREGATE: "▓", DEAD: "✗"}
LABEL_WIDTH = len("worker 255 ")


class Bar(NamedTuple):
    kind: str
    began: int  # This and the next are cells.
    ended: int


def gantt(run: JobRun, width: int) -> Iterator[Spans]:
    kinds = (Kind.ROUND_START, Kind.ROUND_END, Kind.LOST, *MARKS)
    drawn = False
    for events in _tries(run.events.filter(superseded=False, kind__in=kinds).iterator()):
        if run.is_script and run.state == State.FINISHED and not any(map(_is_work, events)):
            continue  # it was opened before the loop turned out to be over
        yield from _round(events, max(10, width - LABEL_WIDTH))
        yield []
        drawn = True
    if drawn:
        yield [span for kind, mark in MARKS.items() for span in ((mark, kind), (f" {kind}  ", ""))]
    else:
        yield [("No round has started.", "")]


def _is_work(event: Event) -> bool:
    return bool(event.error) or event.kind in (Kind.TRAIN, Kind.ROUND_END)


def _tries(events: Iterable[Event]) -> Iterator[list[Event]]:
    """The events from each round's start to the next. A round that failed is there again."""
    current: list[Event] = []
    for event in events:
        if event.kind == Kind.ROUND_START:
            if current:
                yield current
            current = [event]
        elif current:
            current.append(event)
    if current:
        yield current


def _round(events: list[Event], cells: int) -> Iterator[Spans]:
    start = events[0]
    end = next((event for event in events if event.kind == Kind.ROUND_END), None)
    spans = [event for event in events if event.kind in MARKS or event.kind == Kind.LOST]
    seconds = max((end or events[-1]).time - start.time, 1e-9)
    workers = start.data.get("workers", 0)
    outcome = (
        f"[{end.data.get('survivors', 0)}/{workers}] {end.duration or seconds:.2f}s" if end else "unfinished"
    )
    yield [(f"round {start.round} {outcome}", "heading")]

    lanes = defaultdict(list)
    for event in spans:
        if event.rank is not None:
            lanes[event.rank].append(event)
    scheduler = [event for event in spans if event.kind != Kind.TRAIN and not event.error]
    # Overlapped transfers would hide the training, so only the scheduler's row has them.
    for lane in lanes.values():
        if any(event.kind == Kind.TRAIN and "spans" in event.data for event in lane):
            lane[:] = [event for event in lane if event.kind == Kind.TRAIN or event.error]
    rows = {"scheduler": scheduler} | {f"worker {rank}": lanes[rank] for rank in sorted(lanes)}
    for label, lane in rows.items():
        painted = _paint(lane, start.time, seconds, cells)
        bars = [(MARKS.get(kind, " ") * len(list(run)), kind) for kind, run in itertools.groupby(painted)]
        yield [(label.ljust(LABEL_WIDTH), ""), *bars]
    for event in events:
        if event.error:
            who = "" if event.rank is None else f"worker {event.rank}: "
            yield [(f"{MARKS[DEAD]} {who}{gist(event.error)}", DEAD)]


def _paint(lane: list[Event], start: float, seconds: float, cells: int) -> list[str]:
    """The kind in each cell. Every kind of span keeps at least one, however short it was."""

    def cell_at(time: float) -> int:
        return round((time - start) / seconds * cells)

    bars = []
    for event in lane:
        ended = cell_at(event.time)
        if event.kind in MARKS and (event.duration or not event.error):
            bars.append(Bar(event.kind, cell_at(event.time - (event.duration or 0)), ended))
        if event.error:
            bars.append(Bar(DEAD, ended, ended))

    kinds = [kind for kind in MARKS if any(bar.kind == kind for bar in bars)]
    painted = [""] * cells
    earliest = 0
    for position, kind in enumerate(kinds):
        latest = cells - len(kinds) + position  # This leaves a cell for every kind still to come.
        own = [bar for bar in bars if bar.kind == kind]
        firsts = [min(max(bar.began, earliest), latest) for bar in own]
        for first, bar in zip(firsts, own, strict=True):
            end = min(max(bar.ended, first + 1), cells)
            for cell in range(first, end):
                painted[cell] = kind
        earliest = min(firsts) + 1
    while painted and not painted[-1]:
        painted.pop()
    return painted
