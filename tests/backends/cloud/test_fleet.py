"""A rental's life, up to a worker program that waits on a real SSH stream."""

import asyncio
import math
import re

import pytest

from scheduler_app.backends.cloud import fleet, login, renter, watch
from scheduler_app.backends.cloud.stragglers import Lag, Straggler
from scheduler_app.backends.cloud.vast import offers, watchdog
from scheduler_app.backends.cloud.vast.standin import Fault
from scheduler_app.database import LeaseLost, db
from scheduler_app.errors import MachineUnfit, RunFailed
from scheduler_app.models import JobRun, Node, Rental
from tests.backends.cloud.conftest import Attempt, nothing_open, reconcile_until, reconciling, rentals
from tests.support import eventually
from tests.vast import Hold, sent


def ours(vast):
    return [instance for instance in vast.instances if instance.label.startswith("roundhouse-")]


async def test_ranks_are_rented_side_by_side_past_429s_and_share_a_machines_gpus(vast, attempt):
    async with attempt(Fault.RATE_LIMITED, nodes=3, gpu_count=2) as run:
        placed = await asyncio.gather(*map(run.place, range(3)))
        assert placed[0].node == placed[1].node != placed[2].node
        assert placed[0].seat != placed[1].seat
        assert await db(Node.objects.filter(backend="vast").count) == len(ours(vast)) == 2
        assert all(instance.direct.connections for instance in ours(vast))
        await run.noted("2 machines with 2 × RTX 3060")
    assert not await db(Node.objects.exists)


@pytest.mark.parametrize(
    ("fault", "creates"),
    [
        (Fault.OFFER_GONE, 2),
        (Fault.BID_TOO_LOW, 2),
        (Fault.CREATE_REPLY_LOST, 1),
        (Fault.CREATE_502, 1),
        (Fault.CREATE_LOST, 2),
        (Fault.LATE_LISTING, 1),
        (Fault.LATE_PORTS, 1),
        (Fault.LATE_KEY, 1),
    ],
)
async def test_a_stumble_on_the_way_costs_no_restart(vast, attempt, fault, creates):
    async with attempt(fault, interruptible=True) as run:
        await run.place()
        asked = sent(vast, "create")
        assert (
            len({request.path for request in asked})
            == len({request.given["label"] for request in asked})
            == creates
        )
        assert len(asked) == creates and all(request.given["price"] for request in asked)
        await eventually(lambda: len(ours(vast)) == 1)


async def test_a_dead_direct_port_means_the_proxy_until_it_works(vast, attempt):
    async with attempt(Fault.DEAD_DIRECT_PORT) as run:
        first = await run.place()
        [instance] = ours(vast)
        assert instance.proxy.connections
        await run.noted("proxy, which is slow")
        instance.direct.dead = False
        await run.noted("works again")
        assert f"-p {instance.direct.port}" in (await db(Node.objects.get)).ssh
        # If the proxy holds its worker back, that moves to the direct port and the machine stays.
        await run.fleet._watch._relieve(
            Straggler((await rentals())[0], Lag(overall=3, steps=1, link=9), saving=1)
        )
        assert await first.stream.read(1) == b"" and (await run.place()).node == first.node


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (Fault.NEVER_BOOTS, r"did not boot within .*Pulling fs layer"),
        (Fault.BOOT_ERROR, "cannot start .*OCI runtime"),
        (Fault.KEY_REFUSED, "refuses the SSH key"),
    ],
)
async def test_a_machine_that_never_works_is_named_destroyed_and_avoided(
    vast, attempt, monkeypatch, fault, reason
):
    async with attempt(fault) as run:
        with monkeypatch.context() as impatient, pytest.raises(MachineUnfit, match=reason):
            impatient.setattr(fleet, "BOOT_SHARE", 0 if fault == Fault.NEVER_BOOTS else 1)
            impatient.setattr(fleet, "LOGIN_SECONDS", 10)
            await run.place()
        await eventually(lambda: not Rental.objects.open().exists())
        await run.place()
        bad, good = await rentals()
        assert bad.blamed and bad.machine_id != good.machine_id


async def test_the_providers_own_words_show_while_a_machine_loads(vast, attempt):
    vast.boot_seconds = 3600
    async with attempt() as run:
        placing = asyncio.create_task(run.place())
        await eventually(lambda: any("loading: Pulling from pytorch" in text for text in run.statuses))
        ours(vast)[0].boot()
        await placing


async def test_a_gpu_that_does_not_work_is_given_up(attempt):
    async with attempt(Fault.BROKEN_GPU, gpus=1) as run:
        with pytest.raises(MachineUnfit, match=r"its GPU does not work \(.*(CUDA|NVIDIA)"):
            await run.place()


async def test_a_price_above_the_limit_is_not_paid(vast, attempt):
    vast.boot_seconds = 3600
    async with attempt(Fault.PRICE_RISES, max_price=0.1) as run:
        with pytest.raises(MachineUnfit, match="above max-price"):
            await run.place()


@pytest.mark.parametrize(("status", "reason"), [("exited", "was outbid"), ("offline", "went offline")])
async def test_a_lost_machine_is_destroyed_and_replaced(vast, attempt, status, reason):
    async with attempt(interruptible=True) as run:
        first = await run.place()
        (lost := ours(vast)[0]).halt(status)
        assert await first.stream.read(1) == b""
        assert (await run.place()).node != first.node
        await run.noted(reason)
        assert await eventually(lambda: lost.destroyed_by) == "account"


async def test_a_wiped_key_is_noticed_by_a_fresh_login_and_attached_again(vast, attempt):
    async with attempt() as run:
        first = await run.place()
        instance = ours(vast)[0]
        instance.kill_watchdog()  # It would put the key back.
        instance.wipe_keys()
        await run.noted("refuses the SSH key")
        await eventually(instance.authorized_keys.read_text)
        assert (await run.place()).node == first.node


async def test_a_failed_or_partial_listing_gives_nothing_up(vast, attempt):
    async with attempt() as run:
        first = await run.place()
        for fault in (Fault.LIST_PARTIAL, Fault.LIST_FAILS):
            vast.faults.arm(fault, 2)
            await eventually(lambda: vast.faults.fired[fault] == 2)  # noqa: B023
        assert (await run.place()).node == first.node


async def test_a_machine_whose_worker_was_given_up_is_released(vast, attempt, monkeypatch):
    async with attempt() as run:
        await run.place()
        monkeypatch.setattr(watch, "UNUSED_SECONDS", 0)
        await eventually(lambda: not ours(vast))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Fault.NO_CREDIT, "too little credit"),
        (Fault.SPEND_LIMIT, "spend rate limit.*Verify its e-mail"),
        (Fault.MISSING_IMAGE, "cannot be pulled"),
    ],
)
async def test_what_no_other_offer_would_mend_ends_the_run(vast, attempt, fault, message):
    async with attempt(fault) as run:
        with pytest.raises(RunFailed, match=message):
            await run.place()
    assert len(sent(vast, "create")) == 1


async def test_a_run_with_enough_machines_waits_out_a_shortage(vast, attempt, monkeypatch):
    async def check_in_while_refused(provider, rental, **options):
        if rental.position == 1 and not rental.listed and not erased.is_set():
            hold.let_go()
            await eventually(lambda: not Rental.objects.filter(pk=rental.pk).exists())
            erased.set()
        await check_in(provider, rental, **options)

    check_in, hold, erased = login.check_in, Hold("create"), asyncio.Event()
    monkeypatch.setattr(login, "check_in", check_in_while_refused)
    async with attempt(nodes=2) as run:
        await run.place(0)
        vast.before = hold
        vast.faults.always(Fault.NO_CREDIT)
        second = asyncio.create_task(run.place(1))
        await run.noted("Going on with fewer machines")
        await erased.wait()
        vast.faults.arm(Fault.NO_CREDIT, 0)
        await second


async def test_a_set_reuses_its_machines_and_releases_those_left_over(vast, submit, settings):
    settings.ROUNDHOUSE_LEASE_SECONDS = (
        3600  # No scheduler renews it here, and idle machines need a live owner.
    )
    coordinator = await db(submit, sweep={"nodes": [2, 1]})
    async with await db(Attempt, coordinator) as first:
        used = {placed.node for placed in await asyncio.gather(first.place(0), first.place(1))}
    latest = max(rental.checked_in_at for rental in await rentals())
    await reconcile_until(lambda: Rental.objects.wanted().filter(fed_at__gt=latest).count() == 2)

    async with reconciling(), await db(Attempt, coordinator) as second:
        assert (await second.place()).node in used
        await eventually(lambda: len(vast.instances) == 1)
    await reconcile_until(nothing_open)
    assert len(vast.history) == 2 and not vast.instances


async def test_an_owner_that_lost_its_lease_neither_rents_nor_releases(vast, submit):
    coordinator = await db(submit, nodes=2)
    async with await db(Attempt, coordinator) as run:
        await run.place(0)
        await db(run.abandon)
        with pytest.raises(LeaseLost):
            await run.fleet.place(1, run.statuses.append)
        with pytest.raises(LeaseLost):
            await db(run.fleet.rentals.release, (await rentals())[0], "stale", blamed=False)
    assert len(vast.history) == await db(Rental.objects.wanted().count) == 1


async def test_a_rental_is_on_record_before_it_is_asked_for_and_a_stop_waits_for_the_reply(vast, attempt):
    vast.before = hold = Hold("create")
    async with attempt() as run:
        placing = asyncio.create_task(run.fleet.place(0, run.statuses.append))
        await eventually(hold.reached.is_set)
        [rental] = await rentals()
        assert (rental.phase, rental.label) == ("ASKING", sent(vast, "create")[0].given["label"])
        placing.cancel()
        hold.let_go()
        await asyncio.wait([placing])
        assert (await rentals())[0].instance_id == ours(vast)[0].id


async def test_a_machine_without_a_working_watchdog_is_named(vast, attempt, monkeypatch):
    async with attempt() as run:
        await run.place()
        await eventually(Rental.objects.filter(watched=True).exists)
        monkeypatch.setattr(watchdog, "RESET", watchdog.RESET.replace("-watching", "-never-written"))
        await run.noted("no working watchdog")


async def test_a_worker_with_two_gpus_rents_a_machine_with_two_for_itself(vast, attempt):
    async with attempt(nodes=2, gpus=2) as run:
        placed = await asyncio.gather(*map(run.place, range(2)))
        assert placed[0].node != placed[1].node
        await run.noted("2 machines with 2 × ")


async def test_a_shortage_ends_a_new_run_and_is_waited_out_by_one_that_has_trained(
    vast, attempt, monkeypatch
):
    async with attempt() as run:
        market, vast.offers = vast.offers, {}
        monkeypatch.setattr(offers, "CACHE_SECONDS", 0)
        monkeypatch.setattr(renter, "SHORTAGE_SECONDS", 2)
        with pytest.raises(RunFailed, match="No offer matches"):
            await run.place()

        await db(JobRun.objects.update, rounds_done=1)
        placing = asyncio.create_task(run.place())
        await run.noted("Waiting for a machine to rent. No offer matches")
        vast.offers = market
        await placing


async def test_an_outage_of_our_own_link_costs_no_machine_and_shows_no_address(vast, attempt, monkeypatch):
    async with attempt() as run:
        first = await run.place()
        [instance] = ours(vast)
        address = rf"127\.0\.0\.1|\b({instance.direct.port}|{instance.proxy.port})\b"
        vast.faults.always(Fault.LIST_FAILS)
        instance.direct.dead = instance.proxy.dead = True
        await eventually(Rental.objects.exclude(problem="").exists)
        monkeypatch.setattr(fleet, "LOGIN_SECONDS", 1)
        run.statuses.clear()
        placing = asyncio.create_task(run.place())
        await eventually(lambda: len(run.statuses) > 1 or placing.done())
        await run.noted("failed. It cannot be reached over SSH.")

        monkeypatch.setattr(fleet, "LOGIN_SECONDS", 300)
        instance.direct.dead = instance.proxy.dead = False
        vast.faults.arm(Fault.LIST_FAILS, 0)
        assert (await placing).node == first.node
    events = await db(list, run.run.events.values_list("data", flat=True))
    assert not re.search(address, str([events, run.statuses]))


async def test_a_machine_that_is_never_reached_is_given_up_without_its_address(vast, attempt, monkeypatch):
    monkeypatch.setattr(fleet, "LOGIN_SECONDS", 1)
    # The proxy would let it in, at a login or at the next reset of its watchdog.
    monkeypatch.setattr(fleet, "DIRECT_SECONDS", math.inf)
    monkeypatch.setattr(login, "RESET_SECONDS", math.inf)
    async with attempt(Fault.DEAD_DIRECT_PORT) as run:
        with pytest.raises(MachineUnfit, match=r" s\. It cannot be reached over SSH\.$"):
            await run.place()
        assert "127.0.0.1" not in (await rentals())[0].reason


async def test_a_rental_can_be_followed_in_the_debug_log(vast, attempt, caplog):
    caplog.set_level("DEBUG", "scheduler_app.backends")
    async with attempt() as run:
        name = (await run.place()).node
    steps = ["recorded for run", "created as", "checked in", "the worker program has", "destroying", "GONE"]
    assert re.search(".*".join(f"{name}: {step}" for step in steps), caplog.text, re.DOTALL)
    assert vast.key not in caplog.text
