"""Renting on the pages and in the tables."""

import asyncio
import csv
import io
import time

import pytest
from django.contrib.auth.models import User
from django.core.management import call_command

from dashboard.accounts import rules
from scheduler_app.models import Experiment, Rental
from scheduler_app.reports import tables
from tests.backends.cloud.conftest import Attempt
from tests.vast import sent

pytestmark = pytest.mark.django_db(transaction=True)


def test_offers_need_the_permission_to_rent(vast, client):
    rules.assign(user := User(username="member"), rules.Role.MEMBER)
    client.force_login(user)
    assert client.post("/submit/offers/").status_code == 403
    assert not sent(vast, "search")

    rules.assign(user, rules.Role.MEMBER, rent=True)
    vast.offers[7033]["gpu_name"] = "<b>RTX</b>"
    assert "&lt;b&gt;RTX" in client.post("/submit/offers/", {"nodes": "1"}).text
    assert "nodes cannot be many" in client.post("/submit/offers/", {"nodes": "many"}).text


def test_the_csv_of_offers_keeps_its_first_columns_in_place(vast):
    call_command("offers", "--csv", "--gpu-type", "4090", stdout=(printed := io.StringIO()))
    names, best, *_ = csv.reader(printed.getvalue().splitlines())
    assert ",".join(names) == "OFFER,GPU,VRAM,$/H,ALL-IN,$/TB ↓↑,MBIT/S ↓↑,RELIAB,CUDA,IN,SPEED,SPEED/$"
    assert float(best[-2]) == vast.offers[int(best[0])]["dlperf"]


def test_a_rental_shows_with_its_cost_and_can_be_released_in_the_admin(vast, submit, admin_client):
    asyncio.run(Attempt(submit(sweep={"seed": [0, 1]})).fleet.renter.rent(0, [].append))
    rental, experiment = Rental.objects.get(), Experiment.objects.get()
    Rental.objects.update(listed={"id": 1, "actual_status": "loading", "status_msg": "<i>Pulling</i>"})
    Rental.objects.update(metered_at=time.time() + 3600)  # No listing is overdue, however long pages take.
    rental.charge(1.5)

    for page in ("/nodes/", f"/experiments/{experiment}/", f"/runs/{rental.run}/"):
        text = admin_client.get(page).text
        assert "loading: &lt;i&gt;Pulling" in text and "$1.50" in text and "still be billing" not in text
    for table in (
        tables.experiments_table(tables.Listing.parse({})),
        tables.set_table(experiment, tables.Listing.parse({})),
    ):
        assert "$1.50" in [cell.text for cell in table.rows[0].cells]
    assert tables.set_heading(experiment)["Budget"].text.startswith("$1.50 of $50.00")
    node_page = f"/admin/scheduler_app/node/{rental.node_id}/"
    assert admin_client.get(f"{node_page}change/").status_code == 200
    assert admin_client.post(f"{node_page}delete/", {"post": "yes"}).status_code == 403

    admin_client.post("/admin/scheduler_app/rental/", {"action": "release", "_selected_action": rental.pk})
    assert Rental.objects.get().phase == "RELEASING"
