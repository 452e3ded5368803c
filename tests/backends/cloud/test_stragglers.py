"""Slow machines, by the records of made-up rounds."""

import asyncio
import time
from itertools import count

import pytest

from scheduler_app.backends.cloud.stragglers import Work, find_straggler, lasting_lags
from scheduler_app.models import Event, JobRun, Rental, Round
from tests.backends.cloud.conftest import Attempt

USUAL = Work(steps=100, train_seconds=10, transfer_seconds=1, bytes=1000)


@pytest.mark.parametrize(
    ("work", "score", "blocks", "lag"),
    [
        ([Work(100, 32, 1, 1000)] * 3, 90, True, 3),
        ([Work(100, 10, 12, 1000)] * 3, 90, True, 2),
        ([Work(25, 10, 1, 1000)] * 3, 90, False, 4),
        ([Work(100, 14, 1, 1000)] * 3, 90, True, None),  # not far slower
        ([Work(100, 90, 1, 1000), USUAL, Work(100, 90, 1, 1000)], 90, True, None),  # not all the time
        ([Work(100, 30, 1, 1000)] * 3, 30, True, None),  # as slow as it was sold
        ([Work(100, 10, 9, 1000)] * 3, 90, False, None),  # overlap hides its link
        ([Work(50, 5, 1, 1000)] * 3, 90, False, None),  # it spent the time evaluating
    ],
)
def test_who_counts_as_far_slower(work, score, blocks, lag):
    lags = lasting_lags(
        [{0: USUAL, 1: USUAL, 2: third} for third in work], {0: 90, 1: 90, 2: score}, blocks=blocks
    )
    assert {position: lag.overall for position, lag in lags.items()} == ({2: lag} if lag else {})


def ten_rounds(submit, train_seconds, pull_seconds):
    """Of two machines, by rank. Returns the attempt and the machines."""
    attempt = Attempt(submit(nodes=2, overlap="off", rounds=1000))
    run, now = attempt.run, time.time()
    rentals = [asyncio.run(attempt.fleet.renter.rent(rank, [].append)) for rank in range(2)]
    for rank, rental in enumerate(rentals):
        run.workers.create(rank=rank, attempt=run.attempt, state="RUNNING", node_name=str(rental))
        Event.objects.create(run=run, seq=100 + rank, kind="deploy", time=now, data={"node": str(rental)})
    Rental.objects.update(asked_at=now - 600, hourly=0.5, down_price=0)
    figures = {field.name: 1 for field in Round._meta.fields if field.name not in ("id", "run")}
    seq = count(200)
    for number in range(10):
        Round.objects.create(run=run, **figures | {"number": number, "started_at": now + 1, "seconds": 30})
        for rank, (train, pull) in enumerate(zip(train_seconds, pull_seconds, strict=True)):
            where = {"run": run, "round": number, "rank": rank, "time": now}
            Event.objects.create(**where, seq=next(seq), kind="train", data={"steps": 50, "seconds": train})
            Event.objects.create(**where, seq=next(seq), kind="pull", duration=pull, bytes=1000)
    return attempt, rentals


@pytest.mark.parametrize(("train_seconds", "is_slow"), [((10, 10), False), ((10, 60), True)])
def test_a_link_is_not_slow_for_being_slower_than_the_merging_machines_own(
    vast, submit, train_seconds, is_slow
):
    attempt, (merging, other) = ten_rounds(submit, train_seconds, pull_seconds=(0.01, 20))
    assert find_straggler(attempt.fleet.rentals).rental == other

    JobRun.objects.update(account={"merged_on": str(merging)})

    found = find_straggler(attempt.fleet.rentals)
    assert (found and found.rental) == (other if is_slow else None)


def test_a_slow_machine_goes_only_if_that_pays_back_and_only_once(vast, submit):
    attempt, (_, rental) = ten_rounds(submit, train_seconds=(10, 30), pull_seconds=(0, 0))
    run = attempt.run

    def found(rounds_done):
        JobRun.objects.update(rounds_done=rounds_done)
        return find_straggler(attempt.fleet.rentals)

    # Two thirds of $1 an hour are wasted for the 2 hours after a new start, which costs 10 minutes of both.
    assert (found(740).rental, found(740).saving) == (rental, pytest.approx(2 * 2 / 3 - 1 / 6))
    assert not found(930)
    earlier = Rental.objects.create(run=run, phase="GONE", reason_code="slow")
    run.workers.create(rank=1, state="FAILED", node_name=str(earlier), ended_at=run.started_at)
    assert not found(740)
