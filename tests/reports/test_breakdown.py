from datetime import UTC, datetime

import pytest

from scheduler_app.reports.run.breakdown import breakdown, seconds_left
from scheduler_app.reports.run.clock import total_seconds
from scheduler_app.reports.run.tiles import tiles
from tests.reports.stored import START, add_event, add_round, store_run

pytestmark = pytest.mark.django_db


def spending(train, transfer=0, wait=0, merge=0, recover=0, **settings):
    run = store_run(settings=settings)
    for slowest in (1, 0, 1):
        add_round(
            run,
            seconds=train + transfer + wait + merge,
            train_seconds=train,
            transfer_seconds=transfer,
            merge_seconds=merge,
            recover_seconds=recover,
            slowest_rank=slowest,
        )
    run.workers.create(rank=1, node_name="old-box")
    return breakdown(run)


def at(seconds):
    return datetime.fromtimestamp(START + seconds, UTC)


def test_shares_speed_and_the_slowest_node():
    found = spending(train=5, transfer=2, wait=1.5, merge=0.5, recover=1)
    assert {share.key: share.share for share in found.shares} == pytest.approx(
        {"train": 0.5, "transfer": 0.2, "wait": 0.15, "merge": 0.05, "recover": 0.1}
    )
    assert found.samples_per_second == pytest.approx(10)
    assert (str(found.slowest), found.slowest.rounds) == ("worker 1 on old-box", 2)


@pytest.mark.parametrize(
    ("spent", "advice"),
    [
        # 61 / (61 + 8 * 39)
        ({"train": 39, "transfer": 61}, "61% is transfer: 400 local steps would make it 16%."),
        # The wait grows with the steps too: 40 / (40 + 4 * 60)
        ({"train": 50, "wait": 10, "transfer": 40}, "40% is transfer: 200 local steps would make it 14%."),
        # 30 / (30 + 2 * 70)
        ({"train": 70, "merge": 30, "local_steps": 5}, "30% is merging: 10 local steps would make it 18%."),
        # By the clock it does not: 2 / (2 + 1 + 4 * 2)
        (
            {"train": 2, "wait": 1, "transfer": 2, "round_seconds": 2},
            "40% is transfer: rounds of 8.00s would make it 18%.",
        ),
        (
            {"train": 3, "recover": 1},
            "25% is recovering: with no failed workers the run would be 33% faster.",
        ),
        ({"train": 92, "transfer": 5, "merge": 3}, "92% is training, and nothing else takes over 5%."),
        (
            {"train": 80, "wait": 40},
            "33% is waiting for the slowest, most often worker 1 on old-box: round-seconds 120 would let "
            "the others train meanwhile, for up to 50% more training in the same time.",
        ),
    ],
)
def test_the_advice_follows_from_the_figures(spent, advice):
    assert spending(**spent).advice == advice


def test_time_spent_joining_is_not_put_down_to_failures():
    run = store_run(account={"seconds": {"train": 3, "join": 1}})
    add_round(run, seconds=1)
    assert breakdown(run).advice == (
        "25% is joining: with no workers that come late or restart the run would be 33% faster."
    )


def test_a_run_that_its_job_ended_does_not_blame_the_workers():
    run = store_run()
    add_round(run, seconds=1, train_seconds=1, recover_seconds=20)
    run.reason = "job_error"
    assert breakdown(run).advice.startswith("Mend the error first")


def test_there_is_no_breakdown_before_the_first_round():
    assert breakdown(store_run()) is None


def test_time_left_counts_the_gaps_between_rounds_but_not_the_night_before_a_resume():
    run = store_run(state="RUNNING", attempt=2, settings={"rounds": 13})
    add_round(run, started_at=START - 30_000)
    run.workers.create(rank=0, attempt=2, started_at=at(0))
    assert seconds_left(run) is None
    add_round(run, started_at=START + 10, seconds=1)
    add_round(run, started_at=START + 13, seconds=1)
    assert seconds_left(run) == pytest.approx(10 * 2)
    run.state = "KILLED"
    assert seconds_left(run) is None


def test_tiles():
    run = store_run(started_at=at(0), ended_at=at(12.5), attempt=1)
    add_round(run)
    add_round(run, survivors=1, weight_norm=11.2)
    assert {tile.label: tile.text for tile in tiles(run)} == {
        "Rounds": "2/10",
        "Workers": "1/2",
        "Total Time": "12.50s",
        "Data Transferred": "3.0KB",
        "Params Pushed": "2.0KB",
        "Weights Pulled": "1.0KB",
        "Final |W|": "11.20",
    }


def test_total_time_leaves_out_the_time_between_attempts():
    run = store_run(started_at=at(0), ended_at=at(1005), attempt=2)
    for seconds, state in [
        (0, "STARTING"),
        (2, "RUNNING"),
        (10, "KILLED"),
        (900, "PENDING"),
        (1000, "RUNNING"),
        (1005, "FINISHED"),
    ]:
        add_event(run, "state", seconds, {"state": state})
    assert total_seconds(run) == 15
