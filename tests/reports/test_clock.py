"""A run that was stopped or cut off for an hour, as every face shows its time."""

from datetime import UTC, datetime

import pytest

from scheduler_app.reports.figures.curves import curve_figure
from scheduler_app.reports.figures.resources import resource_figure
from scheduler_app.reports.figures.timeline import timeline_figure
from scheduler_app.reports.run.clock import attempts_of
from scheduler_app.reports.run.tiles import tiles
from scheduler_app.reports.text.event_log import log_lines
from tests.reports.stored import START, add_event, add_round_events, store_run

pytestmark = pytest.mark.django_db


def resumed(ending, at, worker_reason=""):
    """Last heard of after 10 s, ended `at` seconds in, and resumed after an hour for 5 s more."""
    started_at, ended_at = (datetime.fromtimestamp(START + seconds, UTC) for seconds in (0, 3605))
    run = store_run(attempt=2, started_at=started_at, ended_at=ended_at)
    add_event(run, "state", 0, {"state": "RUNNING"})
    add_round_events(run, 0, at=1, seconds=3)
    add_event(run, "state", at, ending)
    add_event(run, "state", 3599, {"state": "PENDING"})
    add_event(run, "state", 3600, {"state": "RUNNING"})
    add_round_events(run, 1, at=3601, seconds=3)
    add_event(run, "state", 3605, {"state": "FINISHED"})
    for number, (times, reason) in enumerate([((9, 10), worker_reason), ((3603, 3604), "")]):
        worker = run.workers.create(rank=0, attempt=number + 1, reason=reason)
        for time in times:
            run.samples.create(worker=worker, time=START + time, usage={"cpu": 1})
        run.metrics.create(
            name="train/loss", round=number, samples=1, time=START + 4 + 3600 * number, value=1
        )
    return run


@pytest.mark.parametrize(
    ("ending", "at", "worker_reason"),
    [
        ({"state": "KILLED"}, 10, ""),
        ({"state": "FAILED", "reason": "interrupted"}, 3000, ""),
        ({"state": "PENDING"}, 3000, ""),
        ({"state": "KILLED"}, 3000, "interrupted"),
    ],
    ids=["stopped", "train died", "scheduler died", "died while stopping"],
)
def test_the_clock_stands_still_while_nothing_runs(ending, at, worker_reason):
    run = resumed(ending, at, worker_reason)
    assert {tile.label: tile.text for tile in tiles(run)}["Total Time"] == "15.00s"
    assert [attempt.seconds for attempt in attempts_of(run)] == [10, 5]
    stamps = [line[:10] for line in log_lines(run) if " state " in line]
    assert stamps == ["[   0.00s]", *["[  10.00s]"] * 3, "[  15.00s]"]
    assert curve_figure([run], "train/loss", "time")["data"][0]["x"] == [4, 14]
    assert resource_figure(run, "cpu")["data"][0]["x"] == [9, 10, 13, 14]
    assert timeline_figure(run, 1)["data"][0]["base"] == [11]


def test_a_clean_end_counts_its_last_checkpoint():
    assert [attempt.seconds for attempt in attempts_of(resumed({"state": "KILLED"}, 30))] == [30, 5]
