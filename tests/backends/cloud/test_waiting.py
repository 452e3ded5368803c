"""Machines wait for their user's next run, and every promise about money holds meanwhile."""

import asyncio
import io
import json
import re
import subprocess
import time

import pytest
from django.core.management import call_command
from django.db.models import F

from scheduler_app import actions
from scheduler_app.actions import panic, renting
from scheduler_app.backends.cloud import budget, login, waiting
from scheduler_app.backends.cloud.reconciler import poll_instances, reconcile
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.cloud.vast.standin import Fault
from scheduler_app.database import db
from scheduler_app.management.caller import Caller
from scheduler_app.management.commands import nodes
from scheduler_app.management.terminal.summary import next_lines
from scheduler_app.models import Coordinator, Experiment, JobRun, Rental, Worker
from scheduler_app.notify import endings
from scheduler_app.reports.compare.reaching import Question, Race
from scheduler_app.reports.money.costs import still_billing
from scheduler_app.spec.settings import Settings
from tests.backends.cloud.conftest import Attempt, cancel, nothing_open, reconcile_until, reconciling, rentals
from tests.dashboard.people import person, with_session, with_token
from tests.support import PATIENCE, eventually
from tests.vast import RENTING, sent

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def keep(vast, submit):
    """Leaves the machines of a new experiment waiting, and returns their records."""

    async def run(nodes=1, **settings):
        coordinator = await db(submit, nodes=nodes, **{"keep_machines": 60} | settings)
        async with await db(Attempt, coordinator) as attempt:
            await asyncio.gather(*map(attempt.place, range(nodes)))
        return await db(list, Rental.objects.waiting().filter(run=attempt.run))

    return run


async def loop_has_seen_it(instance):
    """Two turns of the watchdog, of which the first may have been under way."""
    for _ in range(2):
        (sign := instance.sshd.home / ".roundhouse-watching").unlink()
        await eventually(sign.exists)


def said(*command):
    call_command(*command, stdout=(printed := io.StringIO()), stderr=printed)
    return printed.getvalue()


def test_a_mended_script_starts_on_the_machine_that_waited_and_each_experiment_pays_its_part(
    start_vast, spawn, tmp_path
):
    vast = start_vast(price_factor=50)
    (tokens := tmp_path / "tokens.bin").write_bytes(bytes(10**6))
    (tmp_path / "project").mkdir()
    flags = ["--backend", "vast", "--gpus", 0, "--budget", 50, "--keep-machines", 5, "--data", tokens]

    def run(source):
        (script := tmp_path / "project" / "train.py").write_text(source)
        process = spawn("run", script, *flags, "--json", stderr=subprocess.PIPE)
        printed, log = process.communicate(timeout=PATIENCE)
        return json.loads(printed), log

    first, log = run("import os\nos.mkdir(os.path.expanduser('~/model-cache'))\nprnit()")
    assert first["runs"][0]["reason"] == "job_error" and "With --keep-machines" not in log
    assert re.search(
        r"Still billing.*nodes release --waiting.*experiment \d+ waits.* until \d{4}-", log, re.S
    )
    [wait] = first["waiting"]
    assert wait["until"] == pytest.approx(first["ended_at"] + 300, abs=60)
    traffic = vast.history[0].traffic["down"]
    searches = sent(vast, "search")

    second, log = run("import os\nos.rmdir(os.path.expanduser('~/model-cache'))\nopen('tokens.bin')")
    assert second["state"] == "FINISHED" and f"Taking {wait['nodes'][0]}, which waited" in log
    assert len(vast.history) == 1 and sent(vast, "search") == searches
    assert vast.history[0].traffic["down"] - traffic < 10**6 < traffic

    assert "Confirmed gone: 1 of 1" in said("nodes", "release", "--waiting")
    assert not vast.instances and nothing_open()
    costs = [run.cost_usd for run in JobRun.objects.all()]
    assert costs == pytest.approx([budget.spent(int(tried["id"])) for tried in (first, second)])
    assert all(costs) and vast.spent() <= sum(costs) <= 1.5 * vast.spent()
    assert [Race.of([run], Question()).counts_start for run in JobRun.objects.order_by("pk")] == [True, False]


async def test_the_watchdog_keeps_to_the_wait_and_forgets_it_once_the_machine_is_taken(
    vast, submit, pass_time, keep
):
    await keep(keep_machines=60)
    [instance] = vast.instances
    await loop_has_seen_it(instance)
    pass_time(3500)  # This is far beyond orphan-timeout.
    await loop_has_seen_it(instance)

    async with await db(Attempt, await db(submit, keep_machines=2)) as run:
        await run.place()
        await loop_has_seen_it(instance)
        pass_time(200)
        await loop_has_seen_it(instance)
    assert vast.instances == [instance]

    pass_time(130)
    assert await eventually(lambda: instance.destroyed_by) == "itself"

    # Hours later, a look settles the bill: the wait, and not orphan-timeout or the time since.
    earlier = {name: F(name) - 10**4 for name in ("deadline", "metered_at", "fed_at", "kept_at")}
    await db(Rental.objects.open().update, **earlier)
    before = await db(Rental.objects.open().get)
    assert "Its wait is over" in (await db(still_billing))[0]
    assert "billing" not in await asyncio.to_thread(said, "status")
    after = await db(Rental.objects.get, pk=before.pk)
    assert (after.phase, after.reason) == ("GONE", "its wait is over")
    assert 120 < 3600 * (after.cost_usd - before.cost_usd) / after.hourly < 300


async def test_a_run_never_gets_a_machine_whose_watchdog_has_begun_to_destroy_it(
    vast, submit, pass_time, keep
):
    [kept] = await keep()
    [doomed] = vast.instances
    vast.faults.always(Fault.DESTROY_FAILS)
    pass_time(4000)
    await eventually(lambda: vast.faults.fired[Fault.DESTROY_FAILS])

    async with await db(Attempt, await db(submit)) as run:
        placing = asyncio.create_task(run.place())
        await eventually(lambda: run.statuses.count(f"{kept}: logging in") > 1)
        vast.faults.arm(Fault.DESTROY_FAILS, 0)
        assert (await placing).node != str(kept) and doomed.destroyed_by == "itself"


async def test_only_its_own_user_takes_a_machine_and_only_one_of_their_runs(vast, submit, keep):
    ada, bob = [await db(person, name, "member", rent=True) for name in ("ada", "bob")]
    [kept] = await keep(user=ada)
    assert [await db(renting.kept_for, user) for user in (ada, bob, None)] == [[kept], [], []]

    async def rent(user):
        run = await db(Attempt, await db(submit, user=user))
        return await run.fleet.renter.rent(0, [].append)

    assert kept not in [await rent(bob), await rent(None)]
    assert (await asyncio.gather(rent(ada), rent(ada))).count(kept) == 1
    await poll_instances(get_provider())
    assert await db(Rental.objects.wanted().count) == len(vast.instances) == 4

    await db(Rental.objects.filter(pk=kept.pk).update, phase="WAITING", deadline=kept.deadline)
    await db(JobRun.objects.update, state="FAILED")
    assert await db(renting.kept_for, ada) == [kept]
    await db(ada.delete)
    assert await db(renting.kept_for, None) == []


async def test_a_run_takes_those_that_fit_and_rents_the_rest_as_its_quote_says(vast, submit, keep):
    [kept] = await keep(keep_machines=600)

    def quote(**settings):
        return renting.search(Settings(**RENTING | {"nodes": 2} | settings), kept=renting.kept_for(None))[1]

    others = {"image": "other", "disk": 64, "gpu_type": "4090", "gpu_count": 2, "gpus": 1, "min_cuda": 13}
    others |= {"interruptible": True, "orphan_timeout": 60, "budget": 0.5}
    for name, value in others.items():
        assert not (await db(quote, **{name: value})).waiting, name

    async with await db(Attempt, await db(submit, image="other", budget=0.5)) as run:
        assert await run.fleet.renter.rent(0, [].append) != kept
        await run.noted(f"{kept} waits and bills, but does not fit this run's image and budget")
    await reconcile_until(lambda: Rental.objects.open().count() == 1)

    shown = await db(quote)
    assert re.match("1 machine with .*, beside the 1 machine with RTX 3060 that you kept", str(shown))
    async with await db(Attempt, await db(submit, nodes=2)) as run:
        both = await asyncio.gather(*(run.fleet.renter.rent(position, [].append) for position in (0, 1)))
    assert kept in both and sum(rental.hourly for rental in both) == pytest.approx(shown.hourly)


async def test_a_wait_is_cut_to_the_budget_and_gives_way_to_a_resume_and_to_the_set(vast, keep):
    kept = await keep(nodes=2, keep_machines=1440, budget=1, sweep={"seed": [0, 1]}, concurrency=2)
    experiment = kept[0].experiment_id
    hours = (kept[0].deadline - time.time()) / 3600
    assert 0.9 < hours * sum(rental.hourly for rental in kept) < 1 - await db(budget.spent, experiment)
    assert await db(budget.headroom, experiment) > 0
    assert await db(renting.kept_for, None) == []  # The set's next run comes first.

    heir = await db(Coordinator.for_this_process, takes_queue=False)
    await db(actions.resume, JobRun.objects.filter(number=1), {"rounds": 99, "nodes": 1}, coordinator=heir)
    async with await db(Attempt, heir) as run:
        assert (await run.place()).node in map(str, kept)
        await cancel(run.watch)
        await db(Rental.objects.filter(pk=kept[0].pk).update, cost_usd=0.7)
        await db(run.fleet.rentals.keep)
        assert sorted(rental.phase for rental in await rentals()) == ["READY", "RELEASING"]
        await db(Rental.objects.filter(pk=kept[0].pk).update, cost_usd=0.9999)
    await run.noted("do not wait, as too little of the budget is left")
    assert len(vast.history) == 2 and not await db(Rental.objects.waiting().exists)


async def test_a_machine_waits_only_if_it_is_sure_to_end_and_its_run_was_not_stopped(vast, submit):
    async with await db(Attempt, await db(submit, keep_machines=5, nodes=3)) as run:
        await run.place(0)
        vast.history[0].kill_watchdog()
        (vast.history[0].sshd.home / ".roundhouse-watching").unlink()
        just_up = await run.fleet.renter.rent(1, [].append)
        vast.boot_seconds = 3600
        await run.fleet.renter.rent(2, [].append)
    await run.noted("its watchdog could not be set")
    await run.noted("until it has booted")
    await reconcile_until(lambda: list(Rental.objects.open()) == [just_up])

    async with await db(Attempt, await db(submit, keep_machines=5)) as run:
        taken = await run.fleet.renter.rent(0, [].append)
        assert (taken, taken.phase) == (just_up, "LOADING")  # So its GPU is still checked.
        await run.place()
        run.recorder.stop_requested.set()
    await reconcile_until(nothing_open)


async def test_the_budget_covers_the_wait_wherever_the_coordinator_dies(vast, submit):
    def held_back_hours():
        rental = Rental.objects.open().get()
        left = budget.headroom(rental.experiment_id) + budget.spent(rental.experiment_id)
        return (50 - left) / rental.hourly

    async with await db(Attempt, await db(submit, keep_machines=600)) as first:
        await first.place()
        await cancel(first.watch)
        ends = await db(waiting.plan, first.fleet.rentals)
        assert await db(held_back_hours) > 10
        assert await login.begin_wait(get_provider(), await db(first.fleet.rentals.at, 0), ends)
        await db(waiting.begin, first.fleet.rentals, (await rentals())[0], ends)
        await db(first.abandon)
    await reconcile()

    second = await db(Attempt, await db(submit))
    taken = await second.fleet.renter.rent(0, [].append)
    assert await db(held_back_hours) > 10
    await login.check_in(get_provider(), taken)
    assert await db(held_back_hours) < 0.3
    assert not (vast.instances[0].sshd.home / ".roundhouse-waits").exists()
    await db(second.abandon)
    await reconcile_until(nothing_open)
    assert len(vast.history) == 1 and not vast.instances


async def test_a_wait_ends_with_its_machine_its_time_its_experiment_and_the_panic_button(vast, keep):
    outbid, timed_out, deleted = await keep(nodes=3, interruptible=True)
    async with reconciling():
        vast.find(outbid.instance_id).outbid()
        await db(Rental.objects.filter(pk=timed_out.pk).update, deadline=time.time())
        await eventually(lambda: [instance.id for instance in vast.instances] == [deleted.instance_id])
        await db(lambda: actions.delete(Experiment.objects.get()))
        await eventually(nothing_open)
    reasons = [rental.reason for rental in await rentals()]
    assert reasons == ["it was outbid", "its wait is over", "its experiment was deleted"]

    await keep()
    release = panic.Release([])
    await asyncio.to_thread(lambda: (release.record(), release.finish()))
    assert not release.problem and not vast.instances


def test_pages_and_the_api_show_a_wait_and_let_only_its_owner_end_it(vast, keep):
    ada, bob = (person(name, "member", rent=True) for name in ("ada", "bob"))
    first, second = asyncio.run(keep(nodes=2, user=ada))
    experiment = first.experiment_id
    browser, stranger, api = with_session(ada), with_session(bob), with_token(ada)

    for page in ("/", "/nodes/", f"/runs/{experiment}.1/"):
        text = browser.get(page).text
        assert f"2 machines of experiment {experiment} wait" in text and "may still be billing" not in text
    assert "WAITING" in stranger.get("/nodes/").text and "Release now" not in stranger.get("/").text
    fields = {"nodes": "2", "gpus": "0"}
    assert "2 machines with RTX 3060 that you kept" in browser.post("/submit/offers/", fields).text
    assert "that you kept" not in stranger.post("/submit/offers/", fields).text
    assert "2 machines of experiment" in said("status") and "WAITING" in said("nodes", "list")
    [wait] = api.get(f"/api/experiments/{experiment}").json()["waiting"]
    assert wait == {
        "nodes": [str(first), str(second)],
        "hourly_usd": first.hourly + second.hourly,
        "until": pytest.approx(first.deadline),
    }
    assert {node["waits_until"] for node in api.get("/api/nodes").json()["nodes"]} == {first.deadline}

    assert f"Still billing: 2 machines of experiment {experiment}" in endings._ended(first.experiment).body

    elsewhere = nodes.Command()
    elsewhere.caller = Caller()
    elsewhere.caller.user = bob
    assert "No machine of yours" in said(elsewhere, "release", "--waiting")
    assert stranger.post(f"/experiments/{experiment}/release/").status_code == 403
    assert with_token(bob).post(f"/api/experiments/{experiment}/release").status_code == 403
    Rental.objects.filter(pk=first.pk).update(experiment=None)
    assert api.post(f"/api/experiments/{experiment}/release").json()["waiting"] == []
    assert "is waiting any more" in browser.post(f"/experiments/{experiment}/release/", follow=True).text
    assert not vast.instances


def test_a_job_error_on_rented_machines_suggests_the_setting(write_job, admin_client):
    runs = actions.submit(actions.snapshot(write_job()), RENTING).runs.all()
    runs.update(state="FAILED", reason="job_error")
    Worker.objects.create(run=runs[0], rank=0, attempt=1, pid=1)

    assert "With --keep-machines 10" in str(list(next_lines(runs, exported=False)))
    assert "With keep-machines 10" in admin_client.get(f"/runs/{runs[0]}/").text
    runs.update(reason="nodes_lost")
    assert "keep-machines" not in str(list(next_lines(runs, exported=False)))
