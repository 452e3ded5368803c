"""Ranks that give up or trade their places on rented machines."""

import asyncio

from scheduler_app import actions
from scheduler_app.backends.cloud.places import Places
from scheduler_app.database import db
from scheduler_app.models import JobRun, Rental
from tests.backends.cloud.conftest import Attempt, rentals
from tests.support import eventually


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
