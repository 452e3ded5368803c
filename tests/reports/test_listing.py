import csv
import math

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from scheduler_app.errors import BadInput
from scheduler_app.models import MetricSummary
from scheduler_app.reports.tables import Listing, experiments_table, metric_names, set_table, to_csv
from scheduler_app.reports.tables.experiments import HUNG_RUNS
from scheduler_app.reports.tables.ranking import Ranking
from tests.reports.figures.stored import add_series
from tests.reports.stored import store, texts

pytestmark = pytest.mark.django_db


def names(**listing):
    return [row["NAME"] for row in texts(experiments_table(Listing.parse(listing))) if row["NAME"]]


def ids(**listing):
    return [row["ID"] for row in texts(experiments_table(Listing.parse(listing), long=True))]


def measure(experiment, *figures):
    """Gives each run a (last, lowest, highest), or no summary for None."""
    for run, values in zip(experiment.runs.all(), figures, strict=True):
        run.summaries.create(name="train/loss", last=99, lowest=99, highest=99)
        if values:
            run.summaries.create(
                name="eval/f1", **dict(zip(("last", "lowest", "highest"), values, strict=True))
            )
    return experiment


def test_filters(django_user_model):
    ada = django_user_model.objects.create(username="ada")
    first = store(
        name="resnet", project="vision", owner=ada, state="RUNNING", params={"lr": 0.1, "act": "gelu"}
    )
    store(name="gpt", project="text", state="FAILED", message="CUDA out of memory", params={"lr": 0.15})
    store({"params": {"lr": 0.2}}, {"params": {"lr": 0.1}}, name="grid", project="vision")
    assert names() == ["grid", "gpt", "resnet"]
    assert names(ended=False) == ["resnet"]
    assert names(ended=False, state="failed") == ["gpt"]
    assert names(project="vision") == ["grid", "resnet"]
    assert names(user="ada") == ["resnet"]
    assert names(text="cuda MEMORY") == ["gpt"]
    assert names(text="lr=0.1") == ["grid", "resnet"]
    assert names(text="act=gelu vision") == ["resnet"]
    assert names(text=f"{first}.1") == ["resnet"]
    assert names(text="%") == []
    assert names(sort="name") == ["gpt", "grid", "resnet"]
    assert names(sort="-age") == ["resnet", "gpt", "grid"]


@pytest.mark.parametrize(
    ("sort", "order"),
    [("last", "513"), ("-last", "315"), ("lowest", "351"), ("-highest", "531"), ("highest", "135")],
)
def test_runs_sort_by_a_metric_with_missing_and_nan_last(sort, order):
    nan = (None, None, None)
    experiment = measure(store(*[{}] * 5), (0.5, 0.4, 0.6), None, (0.7, -1, 0.7), nan, (0.2, 0.1, 0.9))
    table = set_table(experiment, Listing(sort=f"{sort}:f1"))
    assert "".join(row["EXP ID"][-1] for row in texts(table)) == order + "24"
    assert [row["HIGHEST"] for row in texts(table)][3:] == ["-", "-"]


def test_a_set_sorts_by_its_best_run():
    measure(store(name="none"), None)
    measure(store({}, {}, name="set"), (0.1, 0.1, 0.3), (0.9, 0.2, 0.95))
    measure(store(name="single"), (0.5, 0.0, 0.99))
    assert names(sort="-last:eval/f1") == ["set", "single", "none"]
    assert names(sort="last:eval/f1") == ["single", "set", "none"]
    assert names(sort="last:eval/f1", better="lower") == ["set", "single", "none"]
    assert names(sort="-highest:f1") == names(sort="lowest:f1") == ["single", "set", "none"]
    assert metric_names() == ["eval/f1", "train/loss"]


@pytest.mark.parametrize(
    ("metric", "best", "better", "shown"),
    [
        ("accuracy", None, "", 3),
        ("accuracy", None, "lower", 2),
        ("loss", None, "", 2),
        ("latency_ms", None, "", 2),
        ("latency_ms", None, "higher", 3),
        ("step_time", None, "", 2),
        ("tokens_per_second", None, "", 3),
        ("memory_recall", None, "", 3),
        ("drift", "drift:min", "", 2),
        ("loss", "eval/loss:max", "", 3),
        ("drift", "drift:min", "higher", 3),
    ],
)
def test_a_sets_last_is_that_of_its_best_run_however_it_is_sorted(metric, best, better, shown):
    experiment = store({"state": "KILLED"}, {}, {}, {"state": "FAILED"}, settings={"best": best})
    for run in experiment.runs.all():
        figures = dict.fromkeys(("last", "lowest", "highest"), run.number)
        run.summaries.create(name=f"eval/{metric}", **figures | ({"lowest": 9} if run.number == 1 else {}))
    for sort in ("", "name", f"last:{metric}", f"-last:{metric}", f"lowest:{metric}"):
        table = experiments_table(Listing(metric=metric, sort=sort, better=better))
        assert texts(table)[0]["LAST"] == str(shown)
    ranking = Ranking.of(experiment, f"eval/{metric}", better)
    assert ranking.descending == (shown == 3)
    assert ranking.statistic != "last" or ranking.best.value == shown


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("lr=0.1", "plain"),
        ("LR=.10 --batch-size=64", "plain"),
        ("lr=1e-5", "swept"),
        ("lr=0.00001, scale=1", "swept"),
        ("lambda_=2.0 act=GELU bias=True clip=None", "swept"),
        ("seed=5", "swept"),
        ("seed=0 lr=0.01", ""),
        ("lr=0", ""),
        ("lr=nan", ""),
        ("lr=" + "9" * 150, ""),
        ("=1 1=1 lr=", ""),
    ],
)
def test_a_search_compares_numbers_as_numbers_swept_or_not(text, found):
    store(name="plain", settings={"lr": 0.1, "batch_size": 64})
    params = {"lr": 1e-5, "scale": 1.0, "lambda_": 2, "act": "gelu", "bias": True, "clip": None, "seed": 5}
    store(name="swept", params=params)
    assert names(text=text) == found.split()


def test_a_search_finds_no_script_by_a_setting_of_the_built_in_loop():
    store(name="job")
    store(name="script", settings={"args": []})
    store(name="filled", settings={"args": ["{lr}"]}, params={"lr": 0.01})
    assert names(text="lr=0.01") == ["filled", "job"]
    assert names(text="rounds=10") == ["job"]
    assert names(text="seed=0") == ["filled", "script", "job"]


def test_a_filter_shows_the_runs_of_a_set_that_match():
    runs = [{"params": {"a": number % 2, "b": number}} for number in range(1, 25)]
    grid = store(*runs[:-1], runs[-1] | {"state": "KILLED"}, name="grid")
    assert ids(state="killed") == ids(text="grid b=24") == [f"{grid}", f"{grid}.24"]
    assert ids(text="a=0") == [f"{grid}", *(f"{grid}.{number}" for number in range(2, 17, 2)), "4 more"]
    assert experiments_table(Listing(text="a=0")).rows[-1].cells[0].query == "text=a%3D0"
    assert ids(text="a=1 b=24") == ids(state="killed", text="a=1") == []


def test_the_csv_has_every_run_with_its_total_its_metric_and_its_results_round():
    stopped = {"state": "KILLED", "rounds_done": 4, "result": {"f1": 0.5}}
    grid = store(*[{}] * 11, stopped, name="grid", settings={"rounds": 8})
    add_series(grid.runs.last(), "eval/f1", [0.1, 0.2, 0.5])
    table = experiments_table(Listing(metric="f1"), long=True, whole=True)
    whole, *runs = csv.DictReader(to_csv(table).splitlines())
    assert [run["ID"] for run in runs] == [f"{grid}.{number}" for number in range(1, 13)]
    columns = ("NAME", "PROGRESS", "PROGRESS TOTAL", "PROGRESS UNIT", "METRIC", "RESULT", "RESULT ROUND")
    assert [whole[name] for name in columns] == ["grid", "12", "12", "runs", "eval/f1", "", ""]
    assert [runs[-1][name] for name in columns] == ["grid", "4", "8", "rounds", "eval/f1", "f1=0.5", "2"]
    assert texts(table)[-1]["RESULT"] == "round 2: f1=0.5"


def test_the_tree_hangs_a_sets_runs_under_it():
    result = {"f1": 0.123456, "loss": "NaN"}
    small = store(
        {"params": {"b": 1, "a": 0.5}, "result": result},
        {"state": "PENDING"},
        settings={"sweep": {"b": [1, 2]}},
    )
    large = store(*[{}] * (HUNG_RUNS + 5))
    table = experiments_table(Listing(), long=True)
    ids = [row.branch + row.cells[0].text for row in table.rows]
    assert ids[:2] == [f"{large}", f"├╴{large}.1"]
    assert ids[-4:] == ["╰╴5 more", f"{small}", f"├╴{small}.1", f"╰╴{small}.2"]
    whole, run, _ = texts(table)[-3:]
    assert (whole["TYPE"], whole["PROGRESS"], whole["PARAMS"]) == ("Set", "1/2 runs", "b=[1, 2]")
    assert (run["PARAMS"], run["RESULT"]) == ("a=0.5, b=1", "f1=0.12346, loss=NaN")


def test_pages_cover_every_row_once_and_a_page_past_the_end_is_the_last():
    experiment = store(*[{}] * 7)
    pages = [set_table(experiment, Listing(per_page=3, page=page, sort="state")) for page in (1, 2, 10**30)]
    assert [row["EXP ID"] for page in pages for row in texts(page)] == [
        f"{experiment}.{n}" for n in range(1, 8)
    ]
    assert (pages[2].paging.number, pages[2].paging.pages, pages[2].paging.total) == (3, math.ceil(7 / 3), 7)


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ({"state": "done"}, "state cannot be 'DONE'"),
        ({"page": "0"}, "page cannot be '0'"),
        ({"sort": "owner__password"}, "Cannot sort by owner__password"),
        ({"sort": "last:f2"}, "Did you mean eval/f1"),
    ],
)
def test_a_bad_listing_is_refused(listing, message):
    measure(store(), (1, 1, 1))
    with pytest.raises(BadInput, match=message):
        names(**listing)


def test_the_number_of_queries_does_not_grow_and_no_history_is_read():
    def queries(experiment):
        listing = Listing(sort="-highest:eval/f1", text="job")
        with CaptureQueriesContext(connection) as captured:
            assert experiments_table(listing, long=True, users=True).rows
            assert set_table(experiment, Listing(sort=listing.sort)).rows
        assert not any('"scheduler_app_metric"' in query["sql"] for query in captured)
        return len(captured)

    few = queries(measure(store({}, {}), (1, 1, 1), None))
    for _ in range(30):
        store(), store({}, {})
    large = store(*[{}] * 1000)
    MetricSummary.objects.bulk_create(
        MetricSummary(run=run, name="eval/f1", highest=run.pk) for run in large.runs.all()
    )
    assert queries(large) == few


def test_a_failed_run_is_found_inside_a_finished_set_and_runs_by_id_or_any_letters():
    grid = store({"params": {"word": "größe"}}, {"state": "FAILED"}, name="grid")

    assert names(state="FAILED") == names(text="größe") == names(text="word=größe") == ["grid"]
    found = texts(set_table(grid, Listing.parse({"text": f"{grid}.2"})))
    assert [row["EXP ID"] for row in found] == [f"{grid}.2"]
