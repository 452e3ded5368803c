"""Pages of stored runs, whose every figure the test has chosen."""

import math
import re

import pytest
from django.db import transaction
from playwright.sync_api import expect

from scheduler_app.models import Node, Worker
from scheduler_app.reports.exports.html_report import render_html
from tests.browser.looking import curve, drawn, logged
from tests.reports.figures.stored import add_series
from tests.reports.stored import add_round, add_round_events, store, store_run

MARKUP = '<a href="/x">a</a><b>b</b><img src=/x onerror=alert(1)></script>'
INJECTED = "img[src='/x'], a[*|href='/x'], main b"


@transaction.atomic
def add_rounds(run, numbers):
    for number in numbers:
        add_round_events(run, number, at=number, seconds=1)
        add_round(run)


@pytest.fixture
def hostile(transactional_db):
    """A set in which all that a user or a node can name is markup."""
    runs = [{"params": {MARKUP: value}, "result": {MARKUP: 1}} for value in (MARKUP, "tame")]
    sweep = {"sweep": {MARKUP: [MARKUP, "tame"]}}
    experiment = store(*runs, name=MARKUP, project=MARKUP, settings=sweep, state="FAILED", message=MARKUP)
    Node.objects.create(name=MARKUP, problem=MARKUP)
    for run in experiment.runs.all():
        add_round_events(run, 0, at=0, seconds=1, error=MARKUP)
        add_round(run, survivors=1)
        add_series(run, f"eval/{MARKUP}", [1, run.number])
        worker = Worker.objects.create(run=run, rank=1, node_name=MARKUP, state="FAILED", message=MARKUP)
        run.output.create(worker=worker, time=0, text=f"{MARKUP}\n")
    return experiment


def test_a_page_that_loses_its_server_shows_every_event_once(page, sign_in, serve, seen):
    run = store_run(state="RUNNING")
    add_rounds(run, range(3))
    server = sign_in("--no-scheduler")
    page.goto(f"{server.url}/runs/{run}/")
    logged(page, run)

    seen.outage = True
    server.process.kill()
    expect(page.locator("#connection")).to_be_visible()
    add_rounds(run, range(3, 6))
    serve("--no-scheduler", "--port", server.port)
    expect(page.locator("#connection")).to_be_hidden()
    add_rounds(run, range(6, 9))
    assert logged(page, run) == list(range(1, run.last_seq + 1))
    expect(page.locator("#tiles dd").first).to_have_text("9/10")

    add_rounds(run, range(9, 130))
    page.reload()
    assert len(logged(page, run)) == 1000
    page.get_by_role("button", name="Show earlier").click()
    expect(page.locator("[data-seq='1']")).to_be_attached()
    assert logged(page, run) == list(range(1, run.last_seq + 1))


def test_the_timeline_follows_until_the_user_goes_back_or_zooms(page, sign_in):
    run = store_run()
    add_rounds(run, range(20))
    page.goto(f"{sign_in('--no-scheduler').url}/runs/{run}/")
    timeline, follow = page.locator("#timeline"), page.get_by_role("button", name="Follow newest")
    expect(timeline).to_contain_text("round 19 [2/2] 1.00s")
    add_rounds(run, [20])
    expect(timeline).to_contain_text("Rounds 14–20")

    page.get_by_role("button", name="Older rounds").click()
    expect(timeline).to_contain_text("Rounds 7–13")
    add_rounds(run, [21])
    expect(page.get_by_label("First round shown")).to_have_attribute("max", "15")
    expect(timeline).to_contain_text("Rounds 7–13")
    follow.click()
    expect(timeline).to_contain_text("Rounds 15–21")

    area = timeline.locator(".nsewdrag").bounding_box()
    x, y = area["x"] + area["width"] / 2, area["y"] + area["height"] * 0.875
    page.mouse.move(x, y)
    expect(timeline.locator(".hovertext")).to_contain_text("round 18 · worker 1")
    page.mouse.down()
    page.mouse.move(x + 150, y, steps=3)
    page.mouse.up()
    expect(follow).to_have_attribute("aria-pressed", "false")
    add_rounds(run, [22])
    expect(page.get_by_label("First round shown")).to_have_attribute("max", "16")
    start, end = timeline.locator(".js-plotly-plot").evaluate("plot => plot.layout.xaxis.range")
    assert 18 < start < end < 20


def test_figures_are_drawn_once_with_gaps_and_keep_a_logarithmic_scale(page, sign_in):
    run = store_run()
    add_rounds(run, range(3))
    add_series(run, "train/lr", [0.01] * 3)
    add_series(run, "train/loss", [1, 2, math.nan, 3, 4, math.inf, -math.inf, 5, 6])
    page.goto(f"{sign_in('--no-scheduler').url}/runs/{run}/")
    curve(page, "train/loss")
    loss, lr = (page.locator(f"figure[data-key='train/{name}']") for name in ("loss", "lr"))
    expect(loss.locator(".js-line")).to_have_count(3)
    expect(loss).to_contain_text("gaps are NaN or infinite")

    drawn(page, "#timeline")
    for plot in page.locator("#timeline").or_(loss).locator(".js-plotly-plot").all():
        asked, used = plot.evaluate("plot => [plot.layout.margin, plot._fullLayout._size]")
        assert asked.items() <= used.items(), "Plotly draws twice to widen a margin"

    lr.hover()
    lr.get_by_label("Logarithmic scale").click()
    run.metrics.create(name="train/lr", round=3, samples=30, time=3, value=0.01)
    add_rounds(run, [3])
    expect(lr.locator(".point")).to_have_count(4)
    low, high = lr.locator(".js-plotly-plot").evaluate("plot => plot._fullLayout.yaxis.range")
    assert low < math.log10(0.01) < high < 0


def test_names_stay_text_and_pages_fit_a_phone(page, sign_in, hostile, tmp_path):
    url = sign_in("--no-scheduler").url
    page.set_viewport_size({"width": 375, "height": 800})
    report = tmp_path / "report.html"
    report.write_text(render_html(hostile.runs.first()))
    figures = {
        f"{url}/": None,
        f"{url}/nodes/": None,
        f"{url}/experiments/{hostile}/": "#ranking",
        f"{url}/compare/?runs={hostile}": "#ranking",
        f"{url}/runs/{hostile}.1/": "#timeline",
        report.as_uri(): "section:has-text('Timeline')",
    }
    for address, figure in figures.items():
        page.goto(address)
        expect(page.locator("main")).to_contain_text(MARKUP)
        if figure:
            drawn(page, figure)
            plot = page.locator(figure).locator(".js-plotly-plot")
            last = "{curveNumber: plot.data.length - 1, pointNumber: 0}"
            plot.evaluate(f"plot => Plotly.Fx.hover(plot, [{last}])")
            expect(plot.locator(".hovertext")).to_contain_text('<a href="/x">a</a>')
        assert page.evaluate("selector => document.querySelector(selector)", INJECTED) is None, address
        assert page.evaluate("document.documentElement.scrollWidth") == 375, address
    assert page.title() == "Training Run Report"


def test_the_list_is_live_and_keeps_what_the_user_has_ticked_and_typed(page, sign_in):
    first, other = store(name="apple pie"), store(name="plum")
    sign_in("--no-scheduler")
    page.get_by_label(f"Compare {first}").check()
    page.keyboard.press("Tab")
    page.keyboard.press("/")
    page.keyboard.type("apple")
    expect(page.get_by_label(f"Compare {other}")).to_have_count(0)
    expect(page).to_have_url(re.compile(r"\?text=apple$"))

    newer = store({}, {}, name="apple tart")
    expect(page.locator("tbody tr")).to_have_count(4)
    expect(page.get_by_label("Search")).to_be_focused()
    expect(page.get_by_label("Search")).to_have_value("apple")
    assert page.locator("[name=runs]:checked").evaluate_all("all => all.map(box => box.value)") == [
        str(first)
    ]
    page.get_by_label(f"Show the rows under {newer}").press("Space")
    expect(page.locator("tbody tr:visible")).to_have_count(2)

    page.locator("summary", has_text="admin").press("Enter")
    expect(page.get_by_role("link", name="Admin")).to_be_visible()
    page.keyboard.press("Shift+Tab")
    expect(page.get_by_role("link", name="Admin")).to_be_hidden()
    page.set_viewport_size({"width": 375, "height": 800})
    expect(page.get_by_role("link", name="apple pie")).to_be_in_viewport()


def test_the_theme_follows_the_system_until_one_is_chosen(page, sign_in):
    url = sign_in("--no-scheduler").url
    page.emulate_media(color_scheme="dark")
    page.goto(f"{url}/admin/")  # which stores a theme of its own
    page.goto(url)
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 23, 42)")
    page.get_by_label("Switch between light and dark").press("Enter")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 248, 251)")
