"""What each worker has used over time."""

import math
from collections import defaultdict
from typing import NamedTuple

from django.db.models import Case, F, FloatField, IntegerField, Max, Min, Value, When
from django.db.models.functions import Cast

from scheduler_app.models import JobRun
from scheduler_app.reports.figures.curves import FEW_POINTS
from scheduler_app.reports.figures.style import Figure, axis, blank, colour, figure
from scheduler_app.reports.run.clock import Clock
from scheduler_app.units import GIB

STRETCHES = 500


class Resource(NamedTuple):
    title: str
    path: str  # in a sample's usage
    unit: float = 1


RESOURCES = {
    "cpu": Resource("CPU (cores)", "cpu"),
    "memory": Resource("Memory (GiB)", "rss", GIB),
    "gpu": Resource("GPU use (%)", "gpus__0__utilization"),
    "gpu-memory": Resource("GPU memory (GiB)", "gpus__0__memory_used", GIB),
    "gpu-power": Resource("GPU power (W)", "gpus__0__power"),
    "gpu-temperature": Resource("GPU temperature (°C)", "gpus__0__temperature"),
}


def resource_figure(run: JobRun, key: str) -> Figure:
    """The highest value in each stretch of time, so that no peak is lost."""
    resource = RESOURCES[key]
    times = run.samples.values_list("time", flat=True)
    first = times.first()
    last = times.last()
    if first is None or last is None:
        return blank("No samples")
    clock = Clock.of(run)
    length = max(0.001, (clock.at(last) - clock.at(first)) / STRETCHES)
    stretch = Cast((F("time") - _origin(clock)) / length, output_field=IntegerField())
    peaks = (
        run.samples.exclude(**{f"usage__{resource.path}": None})
        .values(rank=F("worker__rank"), stretch=stretch)
        .annotate(at=Min("time"), peak=Max(Cast(f"usage__{resource.path}", FloatField())))
        .order_by("rank", "stretch")
    )
    points = defaultdict(list)
    for row in peaks:
        if row["peak"] is not None:
            points[row["rank"]].append((round(clock.at(row["at"]), 2), round(row["peak"] / resource.unit, 4)))
    if not points:
        return blank("Not reported")
    traces = [
        {
            "type": "scatter",
            "name": f"worker {rank}",
            "x": [at for at, _ in own],
            "y": [value for _, value in own],
            "mode": "lines+markers" if len(own) <= FEW_POINTS else "lines",
            "line": {"color": colour(rank), "width": 1.5},
            "marker": {"size": 4},
        }
        for rank, own in points.items()
    ]
    few = len(traces) <= 8
    return figure(
        traces,
        xaxis=axis("seconds", showgrid=False, exponentformat="none"),
        yaxis=axis(rangemode="tozero"),
        hovermode="x unified" if few else "closest",
        showlegend=few,
    )


def _origin(clock: Clock) -> Case:
    """What to take from a sample's time for the run's own, as the database can work it out."""
    resumed = [until for _, until in reversed(clock.pauses) if math.isfinite(until)]
    later = (When(time__gte=time, then=Value(time - clock.at(time))) for time in resumed)
    return Case(*later, default=Value(clock.start), output_field=FloatField())
