"""A run's own clock, which stands still between its attempts.

An attempt lasts from the state event that makes the run live to the next one that does not. When a
coordinator dies, that second event is written by whoever notices, perhaps days later. Such an attempt
ends at its last sign of life instead: its newest event, sample of resource use, or worker's exit.
"""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from typing import Self

from django.db.models import OuterRef, Subquery
from django.utils import timezone

from scheduler_app.engine.events import Kind
from scheduler_app.models import LIVE, Event, JobRun, Reason, ResourceSample, State


@dataclass
class Attempt:
    start: float
    state: str
    message: str = ""
    end: float = math.inf  # while it goes on

    @property
    def started_at(self) -> datetime:
        return datetime.fromtimestamp(self.start, UTC)

    @property
    def ended_at(self) -> datetime | None:
        return None if self.end == math.inf else datetime.fromtimestamp(self.end, UTC)

    @property
    def seconds(self) -> float:
        return (timezone.now().timestamp() if self.end == math.inf else self.end) - self.start


@dataclass(frozen=True)
class Clock:
    start: float
    pauses: tuple[tuple[float, float], ...] = ()  # from and until; an ended run's last one is endless

    @classmethod
    def of(cls, run: JobRun) -> Self:
        if not (attempts := attempts_of(run)):
            first = run.events.values_list("time", flat=True).first()
            start = run.experiment.created_at.timestamp() if first is None else first
            return cls(start, ((start, math.inf),) if run.state == State.PENDING else ())
        pauses = [(one.end, following.start) for one, following in pairwise(attempts)]
        if attempts[-1].ended_at:
            pauses.append((attempts[-1].end, math.inf))
        return cls(attempts[0].start, tuple(pauses))

    def at(self, time: float) -> float:
        """The seconds that the run had been going at `time`."""
        paused = sum(min(time, until) - since for since, until in self.pauses if since < time)
        return time - self.start - paused


def total_seconds(run: JobRun) -> float | None:
    if run.started_at is None:
        return None
    clock = Clock.of(run)
    return clock.at((run.ended_at or timezone.now()).timestamp()) - clock.at(run.started_at.timestamp())


def attempts_of(run: JobRun) -> list[Attempt]:
    # State events belong to no round. Asked for so, and unsorted, they come from an index.
    changes = run.events.filter(round=None, kind=Kind.STATE).order_by()
    attempts: list[Attempt] = []
    for event in sorted(changes, key=lambda event: event.seq):
        state = event.data.get("state", "")
        if state in LIVE and (not attempts or attempts[-1].ended_at):
            attempts.append(Attempt(event.time, state))
        if attempts and not attempts[-1].ended_at:
            attempts[-1].state = state
            attempts[-1].message = event.data.get("message") or ""
            if state not in LIVE:
                attempts[-1].end = _end_of(run, len(attempts), event)
    return attempts


def _end_of(run: JobRun, attempt: int, ending: Event) -> float:
    workers = run.workers.filter(attempt=attempt)
    was_cut_off = (
        ending.data["state"] == State.PENDING
        or ending.data.get("reason") in (Reason.INTERRUPTED, Reason.SYSTEM_ERROR)
        or workers.filter(reason=Reason.INTERRUPTED).exists()
    )
    if not was_cut_off:
        return ending.time
    # The notes of a resume are no sign of life, and they may come just before the ending.
    events = run.events.filter(seq__lt=ending.seq).exclude(kind=Kind.NOTE).values_list("time", flat=True)
    newest_sample = ResourceSample.objects.filter(worker=OuterRef("pk")).order_by("-pk").values("time")[:1]
    signs = [events.last(), *workers.annotate(seen=Subquery(newest_sample)).values_list("seen", flat=True)]
    exits = workers.exclude(reason=Reason.INTERRUPTED).values_list("ended_at", flat=True)
    signs += (when.timestamp() for when in exits if when)
    return min(ending.time, max(time for time in signs if time is not None))
