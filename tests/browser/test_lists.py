"""Filtering, ticking and ranking stored runs, and what must fit on a screen."""

from playwright.sync_api import expect

from scheduler_app.reports.exports.html_report import render_html
from tests.browser.looking import curve, drawn
from tests.reports.figures.stored import add_series
from tests.reports.stored import add_event, add_round_events, store, store_run
from tests.support import until


def test_a_set_is_filtered_ticked_ranked_and_compared(page, sign_in, django_user_model):
    params = {"activation": "gelu", "dropout": 0.1, "hidden": 128}
    grid = store(
        *({"params": params | {"lr": number / 10}} for number in range(1, 25)),
        name="char_gpt learning rates",
        project="language-models",
        owner=django_user_model.objects.create(username="bob.builder"),
        result={"latency": 0.91234, "latency_spread": 0.23456},
    )
    for run in grid.runs.all():
        add_series(run, "eval/latency", [0.00012345, run.number / 31])
    url = sign_in("--no-scheduler").url
    page.goto(f"{url}/?metric=latency")
    expect(page.get_by_role("link", name="HIGHEST")).to_be_in_viewport(ratio=1)

    page.get_by_label(f"Compare {grid}.2", exact=True).check()
    page.get_by_label("Search").fill("lr=2")
    page.get_by_label(f"Compare {grid}.20").check()
    expect(page.locator("#compare label")).to_have_text([f"{grid}.2"])
    page.get_by_role("link", name="HIGHEST").click()
    expect(page.get_by_label(f"Compare {grid}.20")).to_be_checked()
    page.get_by_label("Search").fill("")
    expect(page.get_by_label(f"Compare {grid}.2", exact=True)).to_be_checked()
    expect(page.locator("#compare label")).to_have_text([f"{grid}.20"])
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("#differences td:first-child")).to_have_text([f"{grid}.20", f"{grid}.2"])

    page.goto(f"{url}/?text=gelu")
    expect(page.locator("[name=runs]:checked")).to_have_count(0)
    page.get_by_role("link", name="16 more").click()
    expect(page.get_by_label("Search")).to_have_value("gelu")
    expect(page.locator("#best")).to_contain_text(f"lowest final eval/latency: {grid}.1 0.032258 (round 1)")
    page.get_by_role("link", name="Take higher as better").click()
    expect(page.locator("#best")).to_contain_text(f"highest final eval/latency: {grid}.24 ")
    assert drawn(page, "#ranking")[-1]["customdata"][0] == f"{grid}.24"

    page.get_by_role("link", name="Compare all").click()
    assert len({trace["line"]["color"] for trace in curve(page, "eval/latency")}) == 24


WIDE_WITH_LEGEND_ABOVE = """section => {
  const box = (part) => section.querySelector(part)?.getBoundingClientRect();
  const legend = box(".legend"), bars = box(".nsewdrag");
  return bars?.width > 1000 && legend?.bottom <= bars.top + 1;
}"""


def test_a_timeline_is_legible_on_a_phone(page, sign_in, tmp_path):
    run = store_run()
    add_event(run, "state", 0, {"state": "RUNNING"})
    add_round_events(run, 0, at=0, seconds=1)
    add_round_events(run, 1, at=1, seconds=1)
    add_event(run, "state", 2, {"state": "KILLED"})
    add_event(run, "state", 3602, {"state": "RUNNING"})
    add_round_events(run, 2, at=3602, seconds=0.15)
    report = tmp_path / "report.html"
    report.write_text(render_html(run))
    url = sign_in("--no-scheduler").url
    page.set_viewport_size({"width": 375, "height": 800})
    for address in (f"{url}/runs/{run}/", report.as_uri()):
        page.goto(address)
        timeline = page.locator("section:has(h2:text('Timeline'))")
        timeline.scroll_into_view_if_needed()
        heading = timeline.locator(".bartext").last
        expect(heading).to_have_text("2")
        expect(heading).to_be_visible()
        legend, pause = (timeline.locator(part).bounding_box() for part in (".legend", ".annotation"))
        assert pause["y"] > legend["y"] + legend["height"]

    page.set_viewport_size({"width": 1300, "height": 800})
    until(lambda: timeline.evaluate(WIDE_WITH_LEGEND_ABOVE))
