import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from scheduler_app import actions
from scheduler_app.backends.cloud.reconciler import poll_instances
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.models import Experiment
from scheduler_app.models.rentals import new_label
from tests.vast import lose_one_to_a_higher_bid, paused_job


@pytest.mark.timeout(600)
def test_rent_three_lose_one_and_finish_from_the_form(vast, sign_in, page, write_job, tmp_path):
    stranger = vast.rent_by_hand("someone-elses")
    server = sign_in()
    page.goto(f"{server.url}/submit/")
    page.locator("input[name=job]").set_input_files(write_job(paused_job(tmp_path)))
    page.select_option("[name=backend]", "vast")
    page.select_option("[name=interruptible]", "true")
    fields = {
        "nodes": 3,
        "local_steps": 2,
        "gpus": 0,
        "gpu_type": "RTX 4090",
        "budget": 20,
        "max_price": "$0.10",
    }
    for name, value in fields.items():
        page.fill(f"[name={name}]", str(value))
    page.keyboard.press("Tab")
    expect(page.locator("#offers")).to_contain_text("Raise max-price to 0.17")
    page.fill("[name=max_price]", "$0.40")
    page.keyboard.press("Tab")
    expect(page.locator("#offers")).to_contain_text(re.compile("3 machines with RTX 4090.*must stay on"))
    assert len(vast.history) == 1
    page.get_by_role("button", name="Rent for $0.56/h and start").click()

    expect(page.locator("#cost")).to_contain_text(re.compile(r"of \$20\.00, \$0\.\d+/h, about .* in all"))
    lose_one_to_a_higher_bid(vast, tmp_path)
    expect(page.locator("#state")).to_contain_text("FINISHED")
    expect(page.locator("#rentals")).to_contain_text("it was outbid")
    expect(page.locator("#rentals").get_by_text("GONE")).to_have_count(4)
    expect(page.locator("#still-billing")).to_have_count(0)
    assert vast.instances == [stranger]
    assert vast.key not in page.content()


def test_the_banner_leads_to_releasing_everything(vast, sign_in, page):
    stranger = vast.rent_by_hand("someone-elses")
    vast.rent_by_hand(new_label())
    with ThreadPoolExecutor() as thread:  # Playwright's loop is running in this one
        thread.submit(asyncio.run, poll_instances(get_provider())).result()
    sign_in("--no-scheduler")
    expect(page.locator("#still-billing")).to_contain_text("may still be billing. No scheduler is running.")
    page.locator("#still-billing").get_by_role("link", name="Release everything").click()
    page.get_by_role("button", name="Destroy all rented machines").click()
    expect(page.locator("#release")).to_contain_text("Confirmed gone: 1 of 1 machine.")
    expect(page.locator("#still-billing")).to_have_count(0)
    assert vast.instances == [stranger]


@pytest.mark.parametrize("how", ["Enter", "slow click"])
def test_starting_straight_from_a_changed_field_asks_again(vast, sign_in, page, write_job, how):
    server = sign_in("--no-scheduler")
    page.goto(f"{server.url}/submit/?job={actions.snapshot(write_job()).pk}")
    page.select_option("[name=backend]", "vast")
    for name, value in {"nodes": "1", "budget": "20", "gpu_type": "RTX_3060"}.items():
        page.fill(f"[name={name}]", value)
    page.keyboard.press("Tab")
    expect(page.locator("#quote")).to_contain_text("1 machine with RTX 3060")
    page.fill("[name=gpu_type]", "H100_SXM")
    if how == "Enter":
        page.keyboard.press("Enter")
    else:
        page.get_by_role("button", name="Rent for $0.07/h and start").hover()
        page.mouse.down()
        expect(page.locator("#quote")).to_contain_text("H100")
        page.mouse.up()

    expect(page.locator("#price-changed")).to_contain_text("$1.65 an hour, not the $0.07 that was shown")
    assert not Experiment.objects.exists()
    page.get_by_role("button", name="Rent for $1.65/h and start").click()
    expect(page.locator("#state")).to_contain_text("PENDING")
    assert Experiment.objects.get().shown_hourly == 1.65
