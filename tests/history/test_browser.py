from playwright.sync_api import expect

from scheduler_app.models import Series
from tests.browser.conftest import browser, page, seen, sign_in
from tests.history.logs import third

__all__ = ["browser", "page", "seen", "sign_in"]


def test_filter_pin_and_follow_a_point_to_its_log(load, sign_in, page):
    for speed in (100, 101, 70):
        load({"a": third(speed), "b": third(5, model_name="other")})
    sign_in("--no-scheduler")
    page.get_by_role("link", name="History").click()
    expect(page.locator("live-figure .point")).to_have_count(6)
    page.get_by_label("Job").select_option("toynet")
    expect(page.locator("live-figure")).to_have_count(1)

    page.get_by_role("button", name="Pin as baseline").click()
    expect(page.locator("live-figure")).to_contain_text("pinned")
    expect(page.locator("#alerts")).to_have_count(0)
    assert Series.objects.get(job="toynet").baseline.value == 70

    point = page.locator("live-figure .point").last
    point.hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text("framework 1.2 → 1.3")
    point.click(force=True)
    expect(page.locator("pre")).to_contain_text('"FINAL_RESULT": 70')
