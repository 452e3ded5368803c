"""Ranks that give up or trade their places on rented machines."""

import asyncio

import pytest
from django.db import connection

from scheduler_app import actions
from scheduler_app.backends.cloud.places import Places
from scheduler_app.database import db
from scheduler_app.models import JobRun, Rental
from tests.backends.cloud.conftest import Attempt, rentals
from tests.support import eventually, until
from tests.training import errors, in_background
from tests.vast import RENTING

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_resize_after_a_trade_keeps_every_rank_where_it_is():
    places = Places(4, 2, {})
    places.trade(0, 3)
    assert places.needed() == {0: [1, 3], 1: [0, 2]}
    places.resize(1)
    assert places.needed() == {1: [0]}
    places.resize(3)
    assert places.needed() == {1: [0, 1], 0: [2]}


async def test_a_machine_goes_with_its_last_rank_and_is_rented_anew_only_on_request(vast, attempt):
    async with attempt(nodes=4, gpu_count=2) as run:
        placed = await asyncio.gather(*map(run.place, range(4)))
        await run.fleet.release(3)
        assert await db(Rental.objects.wanted().count) == 2
        await run.fleet.release(2)
        gone = await eventually(Rental.objects.filter(phase="GONE").first)
        assert (str(gone), gone.reason, gone.blamed) == (placed[2].node, "its work is done", False)
        assert len(await rentals()) == 2
        assert (await run.place(3)).node not in {placed[0].node, placed[2].node}


async def test_a_trade_gives_rank_0_a_machine_at_once_and_outlasts_a_takeover(vast, submit):
    coordinator = await db(submit, nodes=4, gpu_count=2)
    async with await db(Attempt, coordinator) as run:
        placed = await asyncio.gather(*map(run.place, range(4)))
        await run.fleet.trade(0, 3)
        await db(run.abandon)
    await db(actions.resume, JobRun.objects.all(), {}, coordinator=coordinator)
    async with await db(Attempt, coordinator) as run:
        seats = [(again.node, again.seat) for again in await asyncio.gather(*map(run.place, range(4)))]
    assert seats == [(placed[rank].node, placed[rank].seat) for rank in (3, 1, 2, 0)]
    assert len(vast.history) == 2


async def test_a_machine_whose_work_is_done_waits_for_the_next_run_of_a_set(vast, submit):
    coordinator = await db(submit, sweep={"seed": [1, 2]})
    async with await db(Attempt, coordinator) as first:
        used = await first.place(0)
        await first.fleet.release(0)
    async with await db(Attempt, coordinator) as second:
        assert (await second.place(0)).node == used.node


def test_nothing_is_rented_for_ranks_that_are_removed_while_the_first_machine_boots(vast, write_job):
    def remove_two(request):
        if request.route == "create":
            actions.steer(JobRun.objects.all(), {"nodes": 1})
            connection.close()

    vast.boot_seconds, vast.after = 3600, remove_two
    with in_background(write_job(), **RENTING | {"nodes": 3}) as run:
        until(lambda: run.workers.filter(rank__gt=0, state="FINISHED").count() == 2)
        until(Rental.objects.filter(berth=0).exclude(listed={}).exists)
        until(lambda: len(vast.instances) == 1)
        assert Rental.objects.filter(phase="LOADING").count() == len(vast.history) == 1
        actions.stop(JobRun.objects.all())
    assert errors(run) == []


def test_a_removed_ranks_machine_is_released_without_waiting_for_its_boot(vast, write_job):
    vast.boot_seconds = 3600
    with in_background(write_job(), **RENTING | {"nodes": 2}) as run:
        until(lambda: len(vast.instances) == 2)
        actions.steer(JobRun.objects.all(), {"nodes": 1})
        assert until(Rental.objects.filter(phase="GONE").first).reason == "the run has fewer workers now"
        actions.stop(JobRun.objects.all())
    assert (len(vast.history), errors(run)) == (2, [])
