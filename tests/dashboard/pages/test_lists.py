import csv
import math
import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from scheduler_app.models import Experiment, JobRun
from scheduler_app.reports.tables.ranking import Ranking
from tests.reports.figures.stored import add_series
from tests.reports.stored import store, store_run


def listed(reply):
    return re.findall(r'<tr data-key="([^"]+)"', reply.text)


def queries(client, url):
    with CaptureQueriesContext(connection) as captured:
        assert client.get(url).status_code == 200
    return [query["sql"] for query in captured]


def test_five_thousand_runs_are_paged_in_as_few_queries_as_three_and_no_history_is_read(staff):
    store({}, {})
    add_series(store_run(), "eval/accuracy", [0.5])
    urls = ["/", "/?sort=-highest:eval/accuracy&text=job"]
    few = [len(queries(staff, url)) for url in urls]

    large = store(*[{}] * 2500)
    shared = {"project": large.project, "job": large.job, "name": "job", "settings": large.settings}
    singles = Experiment.objects.bulk_create(Experiment(**shared) for _ in range(2500))
    JobRun.objects.bulk_create(
        JobRun(experiment=single, number=1, settings=single.settings) for single in singles
    )
    store({}, {})
    many = [queries(staff, url) for url in urls]
    assert list(map(len, many)) == few
    assert not any('"scheduler_app_metric"' in sql for queries in many for sql in queries)
    assert len(listed(staff.get("/?page=2"))) == 25
    assert listed(staff.get(f"/experiments/{large}/?page=50"))[-1] == f"{large}.2500"
    assert len(staff.get(f"/experiments/{large}/?csv=1").getvalue().decode().splitlines()) == 2501


def test_sorting_by_a_metric_puts_runs_without_a_finite_value_last(staff):
    runs = [store_run() for _ in range(4)]
    for run, values in zip(runs, ([0.2], [math.nan], [0.9, math.inf]), strict=False):
        add_series(run, "eval/accuracy", values)
    low, _, high, _ = (str(run.experiment) for run in runs)
    page = staff.get("/?metric=eval/accuracy")
    link = re.search(r'href="([^"]+)">HIGHEST', page.text)[1].replace("&amp;", "&")
    assert listed(staff.get("/" + link))[:2] == [high, low]
    assert listed(staff.get("/?sort=highest:eval/accuracy"))[:2] == [low, high]


def test_the_csv_has_the_filtered_rows_and_no_formula(staff):
    store(name="=1+1", project="kept")
    store(project="other")
    rows = list(csv.DictReader(staff.get("/?project=kept&csv=1").getvalue().decode().splitlines()))
    assert [row["NAME"] for row in rows] == ["'=1+1"]


@pytest.mark.parametrize(
    ("best", "metric", "winner"),
    [
        (None, "", 2),
        ("accuracy:max", "", 1),
        ("eval/accuracy:max", "", 1),
        ("accuracy:min", "", 2),
        (None, "train/loss", 1),
    ],
)
def test_the_best_run_goes_by_the_kept_model_or_else_the_last_value(db, best, metric, winner):
    experiment = store({}, {}, {}, settings={"best": best})
    for run, values in zip(experiment.runs.all(), ([0.9, 0.5], [0.1, 0.8], [math.nan]), strict=True):
        add_series(run, "eval/accuracy", values)
        add_series(run, "train/loss", values)
    assert Ranking.of(experiment, metric).best[0].number == winner


def test_a_sets_page_draws_the_metric_that_it_ranks_by(staff):
    experiment = store({}, {})
    for run in experiment.runs.all():
        for name in ("eval/a", "eval/b", "eval/c", "eval/latency", "train/loss"):
            add_series(run, name, [run.number])
    page = staff.get(f"/experiments/{experiment}/?metric=latency").text
    assert re.findall(r'<figure[^>]*data-key="([^"]+)"', page) == ["train/loss", "eval/a", "eval/latency"]


def test_a_filtered_set_has_the_figures_of_its_matching_runs_and_its_link_keeps_the_view(staff):
    experiment = store(*[{}] * 10, {"state": "KILLED"})
    other = store_run()
    add_series(other, "eval/loss", [0.75])
    for run in experiment.runs.all():
        add_series(run, "eval/loss", [0.5 if run.state == "KILLED" else run.number])
    view = "state=FINISHED&metric=loss&sort=lowest%3Aeval%2Floss"
    rows = list(csv.DictReader(staff.get(f"/?{view}&csv=1").getvalue().decode().splitlines()))
    assert [(row["ID"], row["LOWEST"]) for row in rows[:2]] == [
        (str(other.experiment), "0.75"),
        (str(experiment), "1.0"),
    ]
    assert f'?{view.replace("&", "&amp;")}">2 more' in staff.get(f"/?{view}").text
    assert '/">3 more' in staff.get("/?sort=name").text
    assert "1 run that stopped or failed is left out." in staff.get(f"/experiments/{experiment}/").text


def test_compare_shows_only_what_differs_and_takes_the_best_of_a_large_set(staff):
    one = store_run(params={"hidden": 8, "depth": 2})
    other = store_run(params={"hidden": 9, "depth": 2}, settings={"seed": 1})
    table = staff.get(f"/compare/?runs={one}&runs={other}&csv=table").getvalue().decode()
    assert table.splitlines()[0] == "RUN,NAME,STATE,seed,hidden"

    large = store(*[{}] * 40)
    add_series(large.runs.last(), "eval/accuracy", [1])
    reply = staff.get(f"/compare/?runs={large}")
    assert len(set(listed(reply))) == 30 and listed(reply)[0] == f"{large}.40"
    assert "At most 30 runs" in reply.text


@pytest.mark.parametrize(
    ("url", "status", "words"),
    [
        ("/runs/999999.1/", 404, "no experiment or run 999999.1"),
        ("/experiments/x/", 404, "no experiment or run x"),
        ("/nowhere/", 404, "no page at this address"),
        ("/submit/?job=999999", 404, "not stored"),
        ("/?page=x", 400, "page cannot be"),
        ("/?sort=colour", 400, "Cannot sort by colour"),
        ("/compare/?runs=999999", 400, "no experiment or run 999999"),
        ("/runs/{}/timeline/?first=-1", 400, "whole number"),
        ("/runs/{}/model/", 400, "has no model"),
    ],
)
def test_a_bad_address_gets_a_page_that_says_why(staff, url, status, words):
    reply = staff.get(url.format(store_run()))
    assert reply.status_code == status and words in reply.text


def test_a_fault_of_the_server_gets_a_page_too(staff):
    run = store_run()
    JobRun.objects.update(settings={})
    staff.raise_request_exception = False
    reply = staff.get(f"/runs/{run}/")
    assert reply.status_code == 500 and "Something broke" in reply.text


@pytest.mark.parametrize(("state", "seconds"), [("PENDING", 2), ("FINISHED", 5)])
def test_lists_refresh_less_often_once_every_run_has_ended(staff, state, seconds):
    experiment = store(state=state)
    for url in ("/", "/nodes/", f"/compare/?runs={experiment}"):
        assert f'data-refresh="{seconds}"' in staff.get(url).text
