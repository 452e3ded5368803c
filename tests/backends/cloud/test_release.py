"""The ways to stop paying work with no coordinator, no room on the disk and no answer from vast.ai."""

import asyncio
import socket
import time
from unittest.mock import Mock

import pytest
from django.db import OperationalError

from scheduler_app import actions
from scheduler_app.backends.cloud.reconciler import poll_instances, reconcile
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.cloud.vast.standin import Fault
from scheduler_app.database import db
from scheduler_app.models import Coordinator, JobRun, Rental
from scheduler_app.reports import tables
from scheduler_app.reports.money.costs import experiment_cost, still_billing
from tests.backends.cloud.conftest import Attempt
from tests.dashboard.people import person, with_session, with_token
from tests.support import eventually, run_command, until
from tests.vast import Hold

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def rental(vast, submit):
    asyncio.run(Attempt(submit()).fleet.renter.rent(0, [].append))
    asyncio.run(poll_instances(get_provider()))
    return Rental.objects.get()


@pytest.fixture
def orphan(rental):
    """A machine whose coordinator has died, which nobody has noticed yet."""
    Coordinator.objects.update(process_start="another process")
    return rental


@pytest.mark.parametrize("command", [["stop"], ["delete", "--yes"]])
def test_stop_and_delete_release_what_a_dead_coordinator_left(vast, orphan, command):
    done = run_command(*command, orphan.experiment_id)
    assert "Released 1 rented machine." in done.stdout and not done.stderr
    assert not vast.instances


def test_stop_warns_of_a_machine_that_it_could_not_release(vast, orphan):
    vast.faults.always(Fault.DESTROY_IGNORED)
    assert f"instance {orphan.instance_id}" in run_command("stop", orphan.experiment_id).stderr


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("post", "/experiments/{}/stop/"),
        ("post", "/experiments/{}/delete/"),
        ("post", "/api/experiments/{}/stop"),
        ("delete", "/api/experiments/{}"),
    ],
)
def test_so_does_a_server_without_a_scheduler(vast, orphan, method, path):
    getattr(with_token(person("staff", "staff")), method)(path.format(orphan.experiment_id))
    assert not vast.instances


def test_only_staff_release_everything(vast, orphan):
    member = with_session(person("member", "member", rent=True))
    assert "Staff can release everything" in member.get("/").text
    assert member.post("/nodes/release/").status_code == 403 and vast.instances


def test_the_browser_releases_everything_when_nothing_can_be_written(vast, orphan, admin_client, monkeypatch):
    assert "may still be billing" in admin_client.get("/nodes/release/").text
    monkeypatch.setattr(actions, "stop", Mock(side_effect=OperationalError("database is locked")))
    page = admin_client.post("/nodes/release/").text
    assert "Confirmed gone: 1 of 1" in page and "could not be recorded (database is locked)" in page
    assert "may still be billing" not in page and not vast.instances


def test_the_panic_button_needs_no_database(vast, rental):
    stranger = vast.rent_by_hand("someone-elses")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"postgresql://127.0.0.1:{deaf.getsockname()[1]}/none"
        done = run_command("nodes", "release", "--all", env={"DATABASE_URL": url})
    assert done.returncode == 0 and "Confirmed gone: 1 of 1" in done.stdout
    assert "could not be recorded" in done.stdout and vast.instances == [stranger]


def test_the_panic_button_works_on_a_full_disk(vast, orphan, on_full_disk):
    looked = on_full_disk("status")
    assert "is full" in looked.stderr and "Traceback" not in looked.stderr
    refused = on_full_disk("stop", orphan.run, has_rented=True)
    assert "nodes release --all` destroys rented machines even now" in refused.stderr
    done = on_full_disk("nodes", "release", "--all")
    assert done.returncode == 0 and "Confirmed gone: 1 of 1" in done.stdout
    assert "(the disk is full)" in done.stdout and not vast.instances


def test_a_cost_goes_on_rising_and_is_marked_while_vast_is_down(vast, rental, admin_client, settings):
    settings.ROUNDHOUSE_VAST_PACE = 1
    Rental.objects.update(hourly=0.06, cost_usd=0.18)
    JobRun.objects.update(cost_usd=0.18)
    assert str(experiment_cost(rental.experiment)) == "$0.18 of $50.00, $0.060/h"

    Rental.objects.update(metered_at=time.time() - 3600)
    cost = "$0.24 of $50.00, $0.060/h, unconfirmed by vast.ai for 1h"
    assert cost in admin_client.get(f"/runs/{rental.run}/").text
    assert "~$0.24" in admin_client.get("/nodes/").text
    assert "~$0.24" in [cell.text for cell in tables.experiments_table(tables.Listing()).rows[0].cells]


def test_a_service_that_hangs_is_blamed_and_not_the_coordinator(vast, rental):
    JobRun.objects.get().let_go("FINISHED")
    Rental.objects.update(metered_at=time.time() - 3600)
    assert "No run is using it. vast.ai has not answered for 1h" in still_billing()[0]
    vast.before = hold = Hold("listing")

    async def while_it_hangs():
        reconciling = asyncio.create_task(reconcile())
        await eventually(hold.reached.is_set)
        warnings = await db(still_billing)
        hold.let_go()
        await reconciling
        return warnings

    [warning] = asyncio.run(while_it_hangs())
    assert "It is being destroyed" in warning and "vast.ai has not answered for 1h" in warning


def test_releasing_everything_answers_at_once_and_no_call_waits_for_one_that_hangs(
    vast, submit, admin_client
):
    attempt = Attempt(submit(nodes=2))

    async def rent_both():
        for position in range(2):
            await attempt.fleet.renter.rent(position, [].append)

    asyncio.run(rent_both())
    holds = [Hold("listing"), Hold("destroy")]
    vast.before = lambda request: [hold(request) for hold in holds]

    address = admin_client.post("/nodes/release/").url
    page = admin_client.get(address).text
    assert "Releasing everything" in page and "Stopped 1 run" in page
    until(lambda: "accepted 1 of 2 so far" in admin_client.get(address).text)
    assert len(vast.instances) == 1

    for hold in holds:
        hold.let_go()
    until(lambda: "Nothing is rented any more" in admin_client.get(address).text)
    assert not vast.instances


def test_a_machine_that_leaves_in_good_order_raises_no_alarm(vast, rental, settings):
    settings.ROUNDHOUSE_VAST_PACE = 100
    JobRun.objects.get().let_go("FINISHED")
    assert still_billing() == []
    Rental.objects.release("no run needs it any more")
    assert still_billing() == []

    for trouble in ({"problem": "It failed."}, {"problem": "", "kept_at": 0}):
        Rental.objects.update(**trouble)
        assert len(still_billing()) == 1


def test_a_demand_for_two_factors_is_named_as_such(vast, rental):
    vast.faults.always(Fault.TWO_FACTOR)
    done = run_command("nodes", "release", "--all")
    assert done.returncode == 1 and "wants two-factor authentication" in done.stderr
    assert "scoped" not in done.stderr
