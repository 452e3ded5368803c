"""Stores cases, and checks each result against those before it in its series."""

import hashlib
import json
from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from django.db import transaction
from django.utils import timezone

from scheduler_app.history.check import Value, judge
from scheduler_app.history.metrics import Measurement
from scheduler_app.models.history import Batch, Better, Case, Outcome, Result, Series
from scheduler_app.models.locks import lock_key

# The empty name counts, because a CI checkout is often on no branch.
MAIN_BRANCHES = ("", "main", "master", "develop", "trunk")
NEWEST = 2**63  # This stands for the id of a result that has none yet.


@dataclass(frozen=True)
class Entry:
    """An unsaved case, with what was measured in it."""

    case: Case
    subject: dict[str, str]  # This names its series by project, job, machine_type and device_type.
    measurements: list[Measurement]
    place: str = ""  # An empty place puts it after everything in its series so far.


class Point(NamedTuple):
    place: str
    id: int
    batch_id: int
    branch: str
    value: Value


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@transaction.atomic
def record(batch: Batch, entries: list[Entry]) -> list[Result]:
    """Stores and checks the entries in order. A case that is already stored is passed over."""
    lock_key("history")  # so that each result is checked against all before it, and ids commit in order
    Batch.objects.filter(pk=batch.pk).update(updated_at=timezone.now())
    stored = Case.objects.filter(key__in=[entry.case.key for entry in entries])
    known = set(stored.values_list("key", flat=True))
    entries = [entry for entry in entries if entry.case.key not in known]
    measured = [(entry, measurement) for entry in entries for measurement in entry.measurements]
    all_series = _series_for(measured)
    past = _points_of(all_series)

    results = []
    for order, ((entry, measurement), series) in enumerate(zip(measured, all_series, strict=True)):
        points = past[series.pk]
        case = entry.case
        place = entry.place or (points[-1].place if points else "")
        result = Result(series=series, case=case, place=place, value=measurement.value)
        result.uncertainty = measurement.uncertainty
        result.failure = measurement.failure
        if measurement.value is None:
            result.verdict = Outcome.FAILED
        else:
            value = Value(measurement.value, measurement.uncertainty)
            point = Point(place, NEWEST + order, batch.pk, case.branch, value)
            # The runs of one sweep are measured together, and say nothing about each other.
            _check(result, value, _earlier(points, point, series.baseline_id, siblings=case.attempt is None))
            value = value._replace(regression=result.verdict == Outcome.REGRESSION)
            insort(points, point._replace(value=value))
        case.untold |= result.verdict in (Outcome.REGRESSION, Outcome.FAILED)
        results.append(result)
    Case.objects.bulk_create(entry.case for entry in entries)
    return Result.objects.bulk_create(results)


def _series_for(measured: list[tuple[Entry, Measurement]]) -> list[Series]:
    # Measurements with a unit go first, so that a crashed case without one can find their series.
    _stored([_describe(entry, measurement) for entry, measurement in measured if measurement.unit])
    return _stored([_describe(entry, measurement) for entry, measurement in measured])


def _stored(wanted: list[Series]) -> list[Series]:
    keys = {series.key for series in wanted}
    Series.objects.bulk_create({series.key: series for series in wanted}.values(), ignore_conflicts=True)
    found = Series.objects.in_bulk(keys, field_name="key")
    return [found[series.key] for series in wanted]


def _describe(entry: Entry, measurement: Measurement) -> Series:
    identity = entry.subject | {"metric": measurement.metric, "settings": measurement.settings}
    # A case that crashed may not have said its unit, and belongs with those that did.
    crashed = measurement.value is None and measurement.metric == "speed" and not measurement.unit
    if crashed and (alike := Series.objects.filter(**identity).exclude(unit="").last()):
        alike.pk = None
        return alike
    identity |= {"unit": measurement.unit, "better": measurement.better}
    return Series(key=key_of(identity), checked=measurement.checked, **identity)


def _points_of(all_series: list[Series]) -> dict[int, list[Point]]:
    rows = Result.objects.filter(series__in={series.pk for series in all_series}).exclude(value=None)
    fields = ("series", "place", "id", "case__batch", "case__branch")
    points = defaultdict(list)
    for series, place, pk, batch, branch, value, uncertainty, outcome in rows.values_list(
        *fields, "value", "uncertainty", "verdict"
    ):
        measured = Value(value, uncertainty, outcome == Outcome.REGRESSION)
        points[series].append(Point(place, pk, batch, branch, measured))
    return points


def _earlier(points: list[Point], new: Point, pinned: int | None, *, siblings: bool) -> list[Point]:
    """A side branch is compared with the main one, and never lowers or raises the bar for another."""
    branches = {new.branch, *MAIN_BRANCHES, *(point.branch for point in points[:1])}
    return [
        point
        for point in points[: bisect_left(points, new)]
        if point.id == pinned or (point.branch in branches and (siblings or point.batch_id != new.batch_id))
    ]


def _check(result: Result, value: Value, earlier: list[Point]) -> None:
    series = result.series
    if not (earlier and series.checked and series.better):
        return
    ids = [point.id for point in earlier] if series.baseline_id else []
    pinned = ids.index(series.baseline_id) if series.baseline_id in ids else None
    judgement = judge(
        value,
        [point.value for point in earlier],
        higher_is_better=series.better == Better.HIGHER,
        threshold=series.least_change,
        pinned=pinned,
    )
    bases = {"mean": judgement.mean, "best" if pinned is None else "pinned": judgement.standard}
    result.comparisons = {name: vars(comparison) for name, comparison in bases.items() if comparison}
    if judgement.regression or judgement.improvement:
        result.verdict = Outcome.REGRESSION if judgement.regression else Outcome.IMPROVEMENT
