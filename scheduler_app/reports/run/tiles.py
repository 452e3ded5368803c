"""A run's headline figures."""

from dataclasses import dataclass

from django.db.models import Sum

from scheduler_app.models import JobRun
from scheduler_app.reports.formats import UNKNOWN, duration, size
from scheduler_app.reports.run.clock import total_seconds

WITHOUT_ROUNDS = ("Workers", "Total Time", "Data Transferred")


@dataclass(frozen=True)
class Tile:
    label: str
    text: str
    value: float | None


def tiles(run: JobRun) -> list[Tile]:
    totals = run.rounds.aggregate(
        pushed=Sum("pushed_bytes", default=0), pulled=Sum("pulled_bytes", default=0)
    )
    pushed, pulled = totals["pushed"], totals["pulled"]
    last = run.rounds.last()
    workers, (done, planned, unit) = run.settings["nodes"], run.extent
    carried = sum(run.account.get("bytes", {}).values()) or pushed + pulled
    norm = last.weight_norm if last else None
    seconds = total_seconds(run)
    found = [
        Tile(f"{unit.title()}s", f"{done:,}" if done == planned else run.extent.fraction, done),
        Tile(
            "Workers",
            f"{last.survivors}/{workers}" if last and last.survivors < workers else str(workers),
            workers,
        ),
        Tile("Total Time", duration(seconds), seconds),
        Tile("Data Transferred", size(carried), carried),
        Tile("Params Pushed", size(pushed), pushed),
        Tile("Weights Pulled", size(pulled), pulled),
        Tile("Final |W|" if run.ended else "|W|", UNKNOWN if norm is None else f"{norm:.2f}", norm),
    ]
    return [tile for tile in found if tile.label in WITHOUT_ROUNDS] if run.is_unjoined else found
