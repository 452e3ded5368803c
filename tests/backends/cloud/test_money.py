import time

import pytest

from scheduler_app.backends.cloud import budget, login
from scheduler_app.backends.cloud.provider import WatchdogReport
from scheduler_app.backends.cloud.vast.rows import InstanceRow
from scheduler_app.backends.cloud.vast.standin import Fault
from scheduler_app.database import db
from scheduler_app.errors import BadInput, RunFailed
from scheduler_app.models import Experiment, JobRun, Rental
from tests.backends.cloud.conftest import Attempt, nothing_open, reconcile_until
from tests.support import eventually

pytestmark = pytest.mark.django_db(transaction=True)
HOUR = 3600
WATCHDOG = 921 / HOUR  # 900 s, and two of its pauses


@pytest.mark.parametrize(
    ("before", "after", "usd"),
    [
        ("running", "running", 10 * 1.1),
        ("loading", "loading", 10 * 0.1),
        ("loading", "running", 10 * 1.1),
        ("exited", "exited", 10 * 0.2),
        ("exited", None, 10 * 0.2),
        ("running", "exited", WATCHDOG * 1.1 + (10 - WATCHDOG) * 0.2),
        ("running", None, WATCHDOG * 1.1),
    ],
)
def test_ten_hours_away_are_charged_as_the_worst_that_can_have_happened(before, after, usd):
    listed = {"id": 1, "actual_status": before}
    rental = Rental.objects.create(
        hourly=1.1, disk_hourly=0.1, orphan_timeout=900, metered_at=0, listed=listed
    )
    budget.meter(rental, after and InstanceRow(id=1, actual_status=after).instance(), 10 * HOUR)
    assert Rental.objects.get().cost_usd == pytest.approx(usd)


def test_a_stopped_disk_is_charged_at_the_listed_price_if_that_is_higher_still():
    stopped = InstanceRow(id=1, actual_status="exited", storage_total_cost=0.5).instance()
    rental = Rental.objects.create(hourly=1.1, disk_hourly=0.1, metered_at=0, listed=stopped.row)
    budget.meter(rental, stopped, 10 * HOUR)
    assert rental.cost_usd == pytest.approx(5)


def test_traffic_is_charged_each_way_and_across_a_restart():
    rental = Rental.objects.create(down_price=0.01, up_price=0.1)
    for down, up in ((2e9, 1e9), (3e9, 1e9), (1e9, 0)):
        budget.meter_traffic(rental, down, up, 0)
    assert rental.cost_usd == pytest.approx(4 * 0.01 + 0.1)


def test_what_could_not_be_rented_is_refused_before_anything_is_stored(vast, submit, monkeypatch):
    with pytest.raises(BadInput, match=r"needs a budget of at least 0\.0\d") as refusal:
        submit(budget=0.001)
    assert refusal.value.field == "budget"
    with pytest.raises(BadInput, match="Raise max-price"):
        submit(max_price=0.01)
    vast.faults.always(Fault.SEARCH_QUOTA)
    with pytest.raises(BadInput, match="quota"):
        submit(gpu_type="4090")
    vast.run_out_of_credit()
    with pytest.raises(BadInput, match="too little credit"):
        submit()
    monkeypatch.setenv("VAST_API_KEY", "not-the-key")
    with pytest.raises(BadInput, match="refused the key"):
        submit()
    assert not Experiment.objects.exists() and not JobRun.objects.exists() and not vast.history


async def test_a_jobs_own_downloads_count_against_the_budget(vast, submit):
    async with await db(Attempt, await db(submit, budget=1)) as run:
        await run.place()
        vast.instances[0].count("down", 450 * 10**9)  # $0.90
        with pytest.raises(RunFailed, match=r"\$0\.9\d of the \$1\.00 budget"):
            await run.watch
    await reconcile_until(nothing_open)
    assert 0.9 < vast.spent() <= 1


async def test_what_is_held_back_covers_a_coordinator_that_vanishes(start_vast, submit):
    vast = start_vast(price_factor=600, pace=1)
    run = await db(Attempt, await db(submit, budget=1000, orphan_timeout=1))
    rental = await run.fleet.renter.rent(0, run.statuses.append)
    held_back = 1000 - await db(budget.headroom, rental.experiment_id)

    await eventually(lambda: not vast.instances)

    assert held_back == pytest.approx(rental.hourly * (4 + 123.1) / HOUR + 5 * rental.down_price)
    assert 0 < vast.spent() <= held_back


def test_a_reading_that_was_overtaken_is_not_taken_for_a_reboot():
    rental = Rental.objects.create(down_price=0.01)
    began = time.time()

    login._record(rental.pk, "", WatchdogReport(True, (20 * 10**9, 0)), began)
    login._record(rental.pk, "", WatchdogReport(True, (20 * 10**9 - 500, 0)), began)

    assert Rental.objects.get().cost_usd == pytest.approx(0.2)


@pytest.mark.parametrize(("status", "usd"), [("loading", 5 * 0.01), ("stopped", 0)])
def test_the_image_is_charged_only_to_a_machine_that_pulls_it(status, usd):
    rental = Rental.objects.create(down_price=0.01, metered_at=0)
    budget.meter(rental, InstanceRow(id=1, actual_status=status).instance(), 0)
    assert rental.cost_usd == pytest.approx(usd)
