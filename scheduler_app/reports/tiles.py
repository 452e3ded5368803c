"""A run's headline figures."""

from dataclasses import dataclass

from django.db.models import Count, Sum

from scheduler_app.models import JobRun
from scheduler_app.reports.clock import total_seconds
from scheduler_app.reports.formats import UNKNOWN, duration, size


@dataclass(frozen=True)
class Tile:
    label: str
    text: str
    value: float | None


def tiles(run: JobRun) -> list[Tile]:
    totals = run.rounds.aggregate(
        rounds=Count("pk"), pushed=Sum("pushed_bytes", default=0), pulled=Sum("pulled_bytes", default=0)
    )
    rounds, pushed, pulled = totals["rounds"], totals["pushed"], totals["pulled"]
    last = run.rounds.last()
    workers, planned = run.settings["nodes"], run.settings["rounds"]
    norm = last.weight_norm if last else None
    seconds = total_seconds(run)
    return [
        Tile("Rounds", f"{rounds:,}" if rounds == planned else f"{rounds:,}/{planned:,}", rounds),
        Tile(
            "Workers",
            f"{last.survivors}/{workers}" if last and last.survivors < workers else str(workers),
            workers,
        ),
        Tile("Total Time", duration(seconds), seconds),
        Tile("Data Transferred", size(pushed + pulled), pushed + pulled),
        Tile("Params Pushed", size(pushed), pushed),
        Tile("Weights Pulled", size(pulled), pulled),
        Tile("Final |W|", UNKNOWN if norm is None else f"{norm:.2f}", norm),
    ]
