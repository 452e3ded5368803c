from datetime import UTC, datetime

import pytest

from scheduler_app.management.terminal.screen import text_of
from scheduler_app.management.terminal.summary import summary_lines
from scheduler_app.reports.run.losses import losses_of
from tests.reports.stored import START, add_event, add_round, store_run

pytestmark = pytest.mark.django_db


def at(seconds):
    return datetime.fromtimestamp(START + seconds, UTC)


def gone_back(ending, **settings):
    """Of 100 s and $2, round 1 is tried at 10 s, and again at 30 s."""
    run = store_run(settings={"nodes": 2} | settings, cost_usd=2.0, started_at=at(0), ended_at=at(100))
    add_event(run, "state", 0, {"state": "RUNNING"})
    add_round(run)
    add_event(run, "train", 10, {"steps": 50, "samples": 500}, round=0, rank=0)
    add_event(run, "round_start", 10, round=1)
    for rank in (0, 1):
        add_event(run, "train", 20, {"steps": 50, "samples": 500}, round=1, rank=rank)
    add_event(run, "state", 20, {"state": ending})
    add_event(run, "state", 20, {"state": "RUNNING"})
    add_event(run, "rewind", 21, {"steps": 50}, round=1)
    add_round(run, started_at=START + 30)
    return run


def test_the_page_and_the_closing_message_say_what_a_crash_cost(admin_client):
    run = gone_back("FAILED")
    line = "Lost to faults: about 100 worker steps, 1,000 rows (dealt again), $0.40."
    assert line in admin_client.get(f"/runs/{run}/").text
    assert line in "".join(text_of(summary_lines(run, None)))


def test_going_back_on_purpose_is_no_fault():
    assert not losses_of(gone_back("KILLED"))


@pytest.mark.parametrize(("pid", "steps"), [(7, 0), (8, 100)])
def test_a_script_that_is_taken_over_loses_no_steps(pid, steps):
    run = gone_back("PENDING", args=[])
    run.workers.create(rank=0, attempt=1, pid=7, started_at=at(0))
    run.workers.create(rank=0, attempt=2, pid=pid, started_at=at(21))
    assert losses_of(run).steps == steps


def test_a_lost_worker_costs_its_part_of_a_round_unless_it_never_trained():
    run = store_run()
    add_round(run, survivors=1, steps=50, samples=800)
    run.workers.create(rank=1, state="FAILED", started_at=at(-9), ended_at=at(-5))
    assert not losses_of(run)
    run.workers.create(rank=1, state="FAILED", started_at=at(-4), ended_at=at(0.5))
    assert (losses_of(run).steps, losses_of(run).rows) == (50, 800)
