"""Long curves are thinned as they are stored, so that drawing one reads a row for every 1,024 rounds."""

from collections.abc import Iterable

import numpy as np
from django.db import connection
from django.db.models import Max, QuerySet
from numpy.typing import NDArray

from scheduler_app.models import JobRun, Metric, MetricSketch, MetricSummary
from scheduler_app.reports.figures.thinning import MOST_POINTS, thin

SKETCH_ROUNDS, SKETCH_POINTS = 1024, 256
POINT = np.dtype([(field, "<f8") for field in ("round", "samples", "time", "value")])
Points = NDArray[np.void]


def curve_points(run: JobRun, name: str, *, whole: bool = False) -> Points:
    """All of a metric's points, or enough to draw it, in order. A missing value is NaN."""
    sketches = list(run.sketches.filter(name=name).order_by("end").values_list("end", "points"))
    if whole or len(sketches) * SKETCH_POINTS < MOST_POINTS:
        return _read(run.metrics.filter(name=name))
    rest = _read(run.metrics.filter(name=name, round__gte=sketches[-1][0]))
    return np.frombuffer(b"".join([*(points for _, points in sketches), rest.tobytes()]), POINT)


def is_due(summary: MetricSummary, latest_round: int) -> bool:
    return latest_round >= summary.sketched + SKETCH_ROUNDS


def add_sketches(summary: MetricSummary, latest_round: int) -> None:
    """Sketches each full stretch before `latest_round`. The caller saves `summary`."""
    start = summary.sketched
    end = latest_round - latest_round % SKETCH_ROUNDS
    metric = {"run_id": summary.run_id, "name": summary.name}
    points = _read(Metric.objects.filter(**metric, round__gte=start, round__lt=end))
    MetricSketch.objects.bulk_create(
        MetricSketch(**metric, end=until, points=own[thin(own["value"], SKETCH_POINTS)].tobytes())
        for until, own in _stretches(points)
    )
    summary.sketched = end


def drop_sketches(summary: MetricSummary, latest_round: int) -> None:
    """Forgets those that reach past `latest_round`, after a rewind. The caller saves `summary`."""
    sketches = MetricSketch.objects.filter(run_id=summary.run_id, name=summary.name)
    sketches.filter(end__gt=latest_round).delete()
    summary.sketched = sketches.aggregate(end=Max("end", default=0))["end"]


def _stretches(points: Points) -> Iterable[tuple[int, Points]]:
    numbers, firsts = np.unique(points["round"] // SKETCH_ROUNDS, return_index=True)
    ends = (int(number + 1) * SKETCH_ROUNDS for number in numbers)
    return zip(ends, np.split(points, firsts)[1:], strict=True)


def _read(metrics: QuerySet[Metric]) -> Points:
    rows = metrics.order_by("round").values_list("round", "samples", "time", "value")
    with connection.cursor() as cursor:  # twice as fast as the ORM's rows
        cursor.execute(*rows.query.sql_with_params())
        return np.array(cursor.fetchall(), POINT)
