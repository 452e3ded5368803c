"""Whatever goes wrong, nothing is left billing unannounced."""

import asyncio
import re
import time

import pytest

from scheduler_app import actions
from scheduler_app.actions.renting import forget
from scheduler_app.backends.cloud.reconciler import poll_instances, reconcile
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.cloud.vast.standin import Fault
from scheduler_app.database import db
from scheduler_app.models import Coordinator, Experiment, JobRun, Rental
from scheduler_app.models.rentals import Phase, new_label
from scheduler_app.reports.money.costs import still_billing
from tests.backends.cloud.conftest import Attempt, cancel, nothing_open, reconcile_until, reconciling, rentals
from tests.support import eventually, run_command, until
from tests.vast import Hold, sent, vast_client

pytestmark = pytest.mark.django_db(transaction=True)
FLAGS = ["--backend", "vast", "--budget", 50, "--gpus", 0, "--nodes", 1]


async def rent_and_finish(coordinator):
    async with await db(Attempt, coordinator) as run:
        await run.place()


async def test_an_installation_that_never_rented_asks_nothing(vast):
    await reconcile()
    assert not vast.requests


@pytest.mark.parametrize("fault", [Fault.DESTROY_FAILS, Fault.DESTROY_IGNORED, Fault.LIST_FAILS])
def test_a_machine_is_still_billing_on_every_page_until_a_listing_says_otherwise(
    vast, submit, admin_client, fault
):
    asyncio.run(rent_and_finish(submit()))
    vast.faults.always(fault)
    asyncio.run(reconcile())

    assert vast.faults.fired[fault] >= 3
    rental = Rental.objects.open().get()
    for page in (
        "/",
        "/nodes/",
        "/submit/",
        f"/runs/{rental.run}/",
        "/admin/",
        "/admin/scheduler_app/rental/",
    ):
        text = admin_client.get(page).text
        assert "may still be billing" in text and f"instance {rental.instance_id}" in text
        assert vast.key not in text

    vast.faults.arm(fault, 0)
    asyncio.run(
        reconcile_until(nothing_open)
    )  # a new loop shares nothing but the database, as after a restart
    assert not vast.instances and "still be billing" not in admin_client.get("/").text


@pytest.mark.parametrize(
    ("moment", "route"),
    [
        ("before", "create"),
        ("after", "create"),
        ("after", "attach"),
        ("before", "destroy"),
        ("after", "destroy"),
    ],
)
def test_a_coordinator_killed_at_any_step_leaves_nothing(vast, spawn, write_job, moment, route):
    """Before the create takes effect, the machine appears only after its record was given up."""
    stranger = vast.rent_by_hand("someone-elses")
    setattr(vast, moment, hold := Hold(route))
    if route == "destroy":
        vast.faults.arm(Fault.BOOT_ERROR)
    train = spawn("train", write_job(), *FLAGS)
    until(hold.reached.is_set)
    train.kill()
    train.wait()
    actions.release_abandoned()
    assert still_billing()
    if (moment, route) == ("before", "create"):
        asyncio.run(reconcile_until(nothing_open))
    hold.let_go()
    until(lambda: len(vast.history) > 1)

    asyncio.run(reconcile_until(lambda: vast.instances == [stranger] and nothing_open()))
    assert not still_billing()


async def test_a_resume_adopts_what_survived(vast, submit):
    coordinator = await db(submit)
    async with await db(Attempt, coordinator) as first:
        node = (await first.place()).node
        await db(first.abandon)
    heir = await db(Coordinator.for_this_process, takes_queue=False)
    await db(actions.resume, JobRun.objects.all(), {}, coordinator=heir)
    async with reconciling(), await db(Attempt, heir) as second:
        assert (await second.place()).node == node
    assert len(vast.history) == 1


async def test_a_queued_run_without_an_owner_keeps_its_machine_only_until_orphan_timeout(vast, submit):
    coordinator = await db(submit)
    async with await db(Attempt, coordinator) as run:
        await run.place()
        await db(JobRun.objects.update, queued=True)
        await db(run.abandon)
    await reconcile()
    assert len(vast.instances) == 1 and "No coordinator" in (await db(still_billing))[0]

    await db(Rental.objects.update, kept_at=(await rentals())[0].kept_at - 1000)
    await reconcile_until(nothing_open)
    assert "longer than orphan-timeout" in (await rentals())[0].reason and not vast.instances


async def test_the_watchdog_waits_while_it_is_reset_then_fires_and_a_woken_coordinator_rents_again(
    vast, submit, pass_time
):
    async with await db(Attempt, await db(submit, orphan_timeout=900)) as run:
        first = await run.place()
        [instance] = vast.instances
        for _ in range(2):
            pass_time(600)
            for _ in range(2):  # the first may have been under way
                await eventually(Rental.objects.filter(fed_at__gt=time.time()).exists)
            await eventually(lambda: not (instance.sshd.home / ".roundhouse-fed").exists())
        assert not instance.destroyed_by

        await cancel(run.watch)  # asleep
        assert await eventually(lambda: pass_time(1000) or instance.destroyed_by) == "itself"
        run.watch = asyncio.create_task(run.fleet.watch())
        assert (await run.place()).node != first.node


def test_a_coordinator_killed_with_its_machine_in_use_leaves_nothing_after_the_next_command(
    vast, spawn, write_job, train
):
    killed = spawn("train", write_job(), *FLAGS, "--rounds", 10**6)
    until(Rental.objects.filter(phase="READY").exists)
    killed.kill()
    killed.wait()
    assert "May still be billing" in run_command("status").stderr
    assert train(nodes=1).state == "FINISHED"
    assert not vast.instances and nothing_open()


async def test_another_service_or_account_proves_nothing_gone(vast, start_vast, submit):
    await rent_and_finish(await db(submit))
    other = start_vast()
    for service in (vast.url, other.url):
        await db(Rental.objects.update, service=service, problem="")
        await poll_instances(get_provider())
        await reconcile()
        assert f"rented at {service} by account {vast.account_id}" in (await db(still_billing))[0]
    assert not sent(other, "destroy")

    name = str((await rentals())[0])
    assert (await asyncio.to_thread(run_command, "nodes", "release", name, "--forget")).returncode == 0
    assert await db(nothing_open) and len(vast.instances) == 1


async def test_deleting_an_experiment_does_not_forget_its_machines(vast, submit):
    await rent_and_finish(await db(submit))
    await db(lambda: actions.delete(Experiment.objects.get()))
    await reconcile_until(nothing_open)
    assert not vast.instances


async def test_strays_are_only_reported_until_the_panic_button_which_spares_strangers(vast, submit):
    strangers = [
        vast.rent_by_hand(label)
        for label in [None, "roundhouse-0a0a0a-elsewhere", *"abcdefghijklmnopqrstuvwx"]
    ]
    stray = vast.rent_by_hand(new_label())  # as the original's would look to a restored backup
    async with reconciling(), await db(Attempt, await db(submit)) as run:
        await run.place()
        await poll_instances(get_provider())
        [warning] = await db(still_billing)
        assert f"instance {stray.id}" in warning and not stray.destroyed_by

        done = await asyncio.to_thread(run_command, "nodes", "release", "--all")
        assert done.returncode == 0, done.stderr
        assert re.search(r"Stopped 1 run.*2 of 2 machines.*Left alone", done.stdout, re.DOTALL)
        assert vast.instances == strangers and run.recorder.stop_requested.is_set()
    assert len(await vast_client().instances()) == 26


def test_the_panic_button_does_not_claim_what_it_cannot_know(vast):
    vast.faults.always(Fault.LIST_FAILS)
    done = run_command("nodes", "release", "--all")
    assert done.returncode == 1 and "unknown" in done.stderr


async def test_forgetting_a_stray_never_destroys_it(vast):
    stray = vast.rent_by_hand(new_label())
    await poll_instances(get_provider())

    await db(forget, await rentals())
    await poll_instances(get_provider())
    await reconcile()

    assert [rental.phase for rental in await rentals()] == [Phase.STRAY]
    assert vast.instances == [stray]
