"""Machines that merge among themselves: how near they are, what their traffic costs, and what they gain."""

import asyncio
import dataclasses

import pytest

from scheduler_app.actions import renting
from scheduler_app.backends.cloud import budget, links, speed_up, traffic, watch
from scheduler_app.backends.cloud.choice import choose
from scheduler_app.backends.cloud.provider import Offer
from scheduler_app.database import db
from scheduler_app.engine.depots import choosing, homecoming
from scheduler_app.errors import RunFailed
from scheduler_app.models import JobRun, Rental, Round
from scheduler_app.spec.outline import Outline
from tests.backends.cloud.conftest import Attempt, nothing_open, reconcile_until
from tests.support import eventually

pytestmark = pytest.mark.django_db(transaction=True)
FITTED = {"nodes": 4, "steps": 10_000, "compress": "int4"}


def planned(**given):
    return renting.planned_runs(Outline(), FITTED | given)[0]


def offer(id, country="US", hourly=0.3, per_gb=0.0, link=500 / 0.7):
    facts = {"speed": 100, "hourly": hourly, "country": country, "down_speed": link, "up_speed": link}
    return dataclasses.replace(Offer.unknown(id, "RTX 4090"), **facts, down_price=per_gb, up_price=per_gb)


def chosen(offers, count=4, beside=()):
    return [machine.id for machine in choose(offers, planned(), count, beside=beside)]


def record_round(run, parameters):
    """Of two workers in int8, with 32 steps of 0.3 s."""
    blank = {field.name: 0 for field in Round._meta.fields if field.name not in ("id", "run")}
    facts = {"survivors": 2, "steps": 64, "train_seconds": 9.6, "pulled_bytes": round(2 * 1.008 * parameters)}
    run.rounds.create(**blank | facts)
    JobRun.objects.update(rounds_done=1)


def test_the_speed_up_is_interpolated_in_logarithms_and_never_promises_more_than_its_table():
    at = speed_up.speed_up
    for workers, rows in speed_up.IN_ROUNDS.items():
        found = [[at(workers, round, run) for round in speed_up.ROUND_STEPS] for run in speed_up.RUN_STEPS]
        assert found == [pytest.approx(row) for row in rows]
    corners = [at(4, round, run) for round in (24, 64) for run in (200, 800)]
    assert at(4, (24 * 64) ** 0.5, 400) == pytest.approx(sum(corners) / 4)
    assert (at(1, 24, 800), at(64, 1, 10**7)) == (1, at(8, 8, 10_000))
    assert at(4, 4000, 10_000) - 1 == pytest.approx((at(4, 400, 10_000) - 1) / 10)
    assert speed_up.steps_to_match(2400 * at(4, 24, 2400), 4, 24) == 2400


def test_the_estimates_follow_the_engines_own_rules():
    assert (links.CLEARLY_FASTER, links.MOST_CANDIDATES) == (
        choosing.CLEARLY_FASTER,
        choosing.MOST_CANDIDATES,
    )
    assert (traffic.HOME_SHARE, traffic.CHECKPOINT_SECONDS) == (homecoming.HOME_SHARE, homecoming.INTERVAL)


def test_machines_that_are_near_each_other_beat_slightly_cheaper_ones_and_so_does_a_replacement():
    scattered = [offer(id, country, 0.28) for id, country in enumerate(("US", "TW", "BR", "AU", ""))]
    european = [offer(id, country) for id, country in enumerate(("SE", "PL", "DE", "SE"), 10)]

    assert sorted(chosen(scattered + european)) == [10, 11, 12, 13]
    assert chosen([*scattered, european[3]], 1, beside=european[:3]) == [13]
    assert chosen([offer(1, hourly=0.28, link=100), offer(2)], 1, beside=[offer(id) for id in (3, 4, 5)]) == [
        2
    ]


def test_the_machine_that_merges_is_one_with_cheap_traffic_and_the_quote_counts_both_ends(vast):
    offers = [*(offer(id, hourly=0.2, per_gb=0.004) for id in range(4)), offer(9, hourly=0.6)]
    assert chosen(offers) == [9, 0, 1, 2]

    # 47.2 GB an hour each way for three, the same again for the one that merges, and 9 GB of checkpoints.
    images = 4 * 5 / 2
    assert budget.Quote(planned(), offers[:4]).all_in == pytest.approx(
        0.8 + 0.004 * (12 * 47.244 + 9 + images), rel=1e-4
    )
    assert "size is not known" in str(budget.Quote(planned(), offers[:4]))
    assert "size is not known" not in str(budget.Quote(planned(nodes=1), offers[:1]))


def test_a_run_rents_what_was_quoted_in_its_order_and_a_later_quote_knows_the_model(vast, submit):
    attempt = Attempt(submit(**FITTED, gpus=1))
    before = renting.search(attempt.run.spec, job=attempt.run.job)[1]
    for position in range(4):
        asyncio.run(attempt.fleet.renter.rent(position, [].append))
    assert [rental.offer_id for rental in Rental.objects.all()] == [machine.id for machine in before.chosen]

    record_round(attempt.run, 1000)
    after = renting.search(attempt.run.spec, job=attempt.run.job)[1]
    assert "size is not known" not in str(after)
    assert after.all_in - after.hourly < before.all_in - before.hourly


async def test_the_last_checkpoint_is_paid_for_and_no_watchdog_fires_while_it_comes_home(vast, submit):
    async with await db(Attempt, await db(submit, nodes=2, compress="int8", strategy="diloco")) as attempt:
        await attempt.place()
        rental = await db(Rental.objects.get)
        before = await db(budget.headroom, rental.experiment_id)
        await db(record_round, attempt.run, 10**10)
        held_back = before - await db(budget.headroom, rental.experiment_id)
        # 80 GB, at 50 Mbit/s.
        expected = 80 * rental.up_price + rental.hourly * 12_800 * vast.pace / 3600
        assert held_back == pytest.approx(expected, abs=0.01)

        await db(rental.charge, before - held_back / 2)
        with pytest.raises(RunFailed, match="budget"):
            await attempt.watch
        for _ in range(2):
            last = (await db(Rental.objects.get)).checked_in_at
            await eventually(Rental.objects.filter(fed_at__gt=last, phase="READY").exists)
    await reconcile_until(nothing_open)


async def test_a_run_whose_traffic_stays_dear_says_so_with_the_fix(vast, submit, monkeypatch):
    monkeypatch.setattr(watch, "TRAFFIC_SECONDS", 1)
    async with await db(Attempt, await db(submit)) as attempt:
        await attempt.place()
        await db(record_round, attempt.run, 1000)
        assert not await db(watch.traffic_warning, attempt.fleet.rentals)

        vast.before = lambda request: [instance.count("up", 10**8) for instance in vast.instances]
        await attempt.noted("A round has 32 steps: local-steps 64 would halve")
    await reconcile_until(nothing_open)
