"""A run's events as websocket messages. Each batch is encoded once, however many clients get it."""

import json
from typing import NamedTuple

from scheduler_app.models import JobRun
from scheduler_app.reports.run.clock import Clock
from scheduler_app.reports.text.event_log import event_line

BATCH_EVENTS = 1000
BATCH_BYTES = 1 << 19  # many clients refuse a message over 1 MiB
FIELDS = ("seq", "kind", "time", "round", "rank", "duration", "bytes", "error", "data", "superseded")


class EventBatch(NamedTuple):
    """The events numbered from `after` + 1 to `last`."""

    after: int
    last: int
    text: str

    @property
    def is_full(self) -> bool:
        return self.last - self.after >= BATCH_EVENTS or len(self.text) >= BATCH_BYTES


def read_batch(
    run_id: int, after: int, until: int | None = None, full_at: float = BATCH_BYTES
) -> EventBatch | None:
    """The next events, or None if there are none yet. Raises DoesNotExist once the run is deleted."""
    run = JobRun.objects.get(pk=run_id)
    last = min(run.last_seq, after + BATCH_EVENTS, run.last_seq if until is None else until)
    if last <= after:
        return None
    clock = Clock.of(run)
    encoded = []
    size = 0
    for event in run.events.filter(seq__gt=after, seq__lte=last).iterator(100):
        fields = {field: getattr(event, field) for field in FIELDS} | {"line": event_line(event, clock)}
        encoded.append(json.dumps(fields, separators=(",", ":")))
        size += len(encoded[-1])
        if size >= full_at:
            last = event.seq
            break
    return EventBatch(after, last, '{"events":[' + ",".join(encoded) + "]}")
