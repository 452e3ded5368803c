"""What the history tells of an index file that was copied while it was still being written.

Two cuts look like whole files. One at a line's end before any summary is recorded as a failed case. One
within generation 1's `Max= 7421` is noticed only if the number has fewer digits than the last in its series.
Importing the whole file, with the same facts, replaces what was stored of its start.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from django.db.models import Max

from scheduler_app.history.recording import Entry
from scheduler_app.models.history import Case, Result, Series

CHUNK = 1 << 16


class Namesakes:
    """The stored cases that were imported under the same file names as some new ones."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        names = {entry.case.logs["index"] for entry in entries}
        cases = Case.objects.filter(attempt=None, logs__index__in=names).select_related("batch")
        described = cases.annotate(device=Max("results__series__device_type"))
        self._cases: dict[tuple[object, ...], list[Case]] = defaultdict(list)
        for case in described:
            self._cases[_identity(case, case.device)].append(case)

    def of(self, entry: Entry) -> list[Case]:
        """Those with the same facts."""
        return self._cases.get(_identity(entry.case, entry.subject["device_type"]), [])


def _identity(case: Case, device_type: str) -> tuple[object, ...]:
    return case.logs["index"], case.branch, device_type, *sorted(case.environment.items())


def is_start_of(part: Path, whole: Path) -> bool:
    if not (part.is_file() and whole.is_file() and part.stat().st_size < whole.stat().st_size):
        return False
    with part.open("rb") as shorter, whole.open("rb") as longer:
        while chunk := shorter.read(CHUNK):
            if chunk != longer.read(len(chunk)):
                return False
    return True


def has_lost_digits(entry: Entry) -> bool:
    """For a whole number with nothing after it: whether it is shorter than the last in its series."""
    measurement = entry.measurements[0]
    series = Series.objects.filter(**entry.subject, metric=measurement.metric)
    before = (
        Result.objects.filter(series__in=series).exclude(value=None).values_list("value", flat=True).last()
    )
    return bool(before and measurement.value) and len(f"{measurement.value:.0f}") < len(f"{before:.0f}")
