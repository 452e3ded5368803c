"""The text log: a line per event."""

from collections.abc import Iterator
from typing import Any

from scheduler_app.engine.events import Kind
from scheduler_app.models import Event, JobRun
from scheduler_app.reports.formats import gist, one_line, pairs, size, state_text
from scheduler_app.reports.run.clock import Clock
from scheduler_app.units import counted

VERBS = {Kind.AGGREGATE: "agg", Kind.EVALUATE: "eval"}


def log_lines(run: JobRun) -> Iterator[str]:
    clock = Clock.of(run)
    return (event_line(event, clock) for event in run.events.iterator())


def event_line(event: Event, clock: Clock) -> str:
    return f"{stamp(event.time, clock)} {event_text(event)}"


def event_text(event: Event) -> str:
    return _describe(event) + ("  (superseded)" if event.superseded else "")


def stamp(time: float, clock: Clock) -> str:
    return f"[{max(0.0, clock.at(time)):7.2f}s]"


def _describe(event: Event) -> str:
    data = event.data
    failure = f"FAILED: {gist(event.error)}" if event.error else ""
    if event.kind == Kind.ROUND_START:
        return f"──── round {event.round} start ({counted(data.get('workers', 0), 'worker')}) ────"
    if event.kind == Kind.ROUND_END:
        survived = f"{data.get('survivors', 0)}/{data.get('workers', 0)} survived, {event.duration or 0:.2f}s"
        return f"──── round {event.round} end ({survived}) ──── {failure}".rstrip()
    verb = "warn" if data.get("warning") else VERBS.get(event.kind, event.kind)  # type: ignore[call-overload]
    parts = [
        "" if event.rank is None else f"node={event.rank}",
        *([failure] if failure else _details(event)),
        "" if event.duration is None or failure else f"{event.duration:.3f}s",
    ]
    return f"{verb:<6} {'  '.join(filter(None, parts))}".rstrip()


def _details(event: Event) -> list[str]:
    data = event.data
    match event.kind:
        case Kind.STATE:
            reason = f" ({data['reason']})" if data.get("reason") else ""
            return [state_text(data.get("state", "")) + reason, gist(data.get("message") or "")]
        case Kind.NOTE:
            return [one_line(data.get("text", ""))]
        case Kind.DEPLOY:
            sent = size(event.bytes) if event.bytes else ""
            return [one_line(data.get("node", "")), one_line(data.get("device", "")), sent]
        case Kind.TRAIN:
            return [counted(data.get("steps", 0), "step"), _figure("loss", data.get("loss"), 3)]
        case Kind.AGGREGATE:
            norms = _figure("|W|", data.get("weight_norm"), 2), _figure("Δ", data.get("delta_norm"), 4)
            return [counted(data.get("workers", 0), "worker"), *norms]
        case Kind.EVALUATE:
            return ["" if event.round is None else f"round {event.round}", pairs(data.get("metrics", {}))]
        case Kind.REWIND:
            return [f"to round {event.round}, from the last checkpoint"]
    return ["" if event.bytes is None else size(event.bytes)]


def _figure(name: str, value: Any, places: int) -> str:
    if not isinstance(value, int | float):
        return "" if value is None else f"{name}={one_line(str(value))}"
    legible = value == 0 or 10**-places <= abs(value) < 1e6
    return f"{name}={value:.{places}f}" if legible else f"{name}={value:.2e}"
