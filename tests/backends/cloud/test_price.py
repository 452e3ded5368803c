"""Nothing is rented for clearly more than the price that was shown."""

import asyncio
import json
import re

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from scheduler_app import actions
from scheduler_app.backends.cloud.vast import offers
from scheduler_app.backends.cloud.vast.standin import Fault
from scheduler_app.errors import RunFailed
from scheduler_app.models import Coordinator, Experiment, JobRun, Rental
from tests.backends.cloud.conftest import Attempt
from tests.conftest import TINY_JOB
from tests.dashboard.people import person, with_token
from tests.support import eventually

pytestmark = pytest.mark.django_db(transaction=True)
H100 = {"backend": "vast", "budget": "50", "nodes": "1", "gpu_type": "H100_SXM"}


@pytest.fixture
def query(vast, write_job):
    return f"?job={actions.snapshot(write_job()).pk}"


def claimed():
    return Attempt(Coordinator.for_this_process(takes_queue=True))


def raise_prices(vast):
    for offer in vast.offers.values():
        offer["dph_base"] *= 2
    offers._cache.clear()


@pytest.mark.parametrize(
    ("fields", "machines", "hourly"),
    [
        ({"gpus": "2"}, "1 machine with 2 × H100", "4.36"),
        ({"concurrency": "2"}, "1 machine with H100", "1.65"),
        ({"sweep": "seed = 1, 2, 3", "concurrency": "2"}, "2 machines", "3.36"),
        ({"sweep": "nodes = 1, 2, 3", "concurrency": "2"}, "5 machines", "9.38"),
    ],
)
def test_the_quote_is_for_all_that_would_be_rented_at_once(admin_client, query, fields, machines, hourly):
    shown = admin_client.post(f"/submit/offers/{query}", H100 | fields).text
    assert machines in shown and re.findall('data-hourly="(.*?)"', shown) == [hourly]

    for price in ("", "0.07"):
        again = admin_client.post(f"/submit/{query}", H100 | fields | {"shown_hourly": price})
        assert f"Rent for ${hourly}/h and start" in again.text and not Experiment.objects.exists()
    admin_client.post(f"/submit/{query}", H100 | fields | {"shown_hourly": hourly})
    assert Experiment.objects.get().shown_hourly == float(hourly)


def test_starting_at_once_does_not_rent_by_a_jobs_header(vast, admin_client):
    header = '# /// script\n# [tool.roundhouse]\n# backend = "vast"\n# budget = 50\n# ///\n'
    upload = SimpleUploadedFile("tiny.py", (header + TINY_JOB).encode())
    assert "?job=" in admin_client.post("/submit/", {"job": upload, "start": ""}).url
    assert not Experiment.objects.exists()


def test_a_price_that_rose_in_the_queue_is_not_paid_until_a_resume_has_shown_it(vast, admin_client, query):
    admin_client.post(f"/submit/{query}", H100 | {"shown_hourly": "1.65"})
    raise_prices(vast)
    with pytest.raises(RunFailed, match=re.escape("$3.30 an hour, not the $1.65 that was shown")):
        asyncio.run((first := claimed()).fleet.renter.rent(0, [].append))
    assert not vast.history
    first.abandon()
    actions.stop(JobRun.objects.all())

    resume = f"/runs/{first.run}/resume/"
    asked = admin_client.post(resume, {"rounds": "30"}).text
    assert "Rent for $3.30/h and resume" in asked and 'name="rounds" value="30"' in asked
    assert JobRun.objects.get().state == "KILLED"
    admin_client.post(resume, {"rounds": "30", "shown_hourly": "3.30"})
    assert asyncio.run(claimed().fleet.renter.rent(0, [].append)).hourly == pytest.approx(3.30, abs=0.01)


def test_a_host_that_charges_more_than_it_offered_is_given_up(vast, admin_client, query):
    admin_client.post(f"/submit/{query}", H100 | {"shown_hourly": "1.65"})
    vast.faults.arm(Fault.PRICE_RISES)

    async def rent(attempt):
        async with attempt:
            await attempt.fleet.renter.rent(0, [].append)
            await eventually(Rental.objects.filter(reason__endswith="above the price that was shown").exists)

    asyncio.run(rent(claimed()))


def test_the_api_holds_to_a_price_only_when_it_is_given_one(vast):
    client = with_token(person("staff", "staff"))

    def submit(**parts):
        job = SimpleUploadedFile("tiny.py", TINY_JOB.encode())
        return client.post("/api/experiments", {"job": job, "settings": json.dumps(H100), **parts})

    assert "$1.65 an hour, not the $0.07" in submit(shown_hourly="0.07").json()["detail"]
    assert submit(shown_hourly="nan").json()["field"] == "shown_hourly"
    resume = f"/api/experiments/{submit().json()['id']}/resume"
    actions.stop(JobRun.objects.all())
    assert client.post(resume, {"shown_hourly": 0.07}, "application/json").status_code == 400
    assert client.post(resume, {}, "application/json").json()["state"] == "PENDING"
