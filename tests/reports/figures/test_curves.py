import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler_app.models import Worker
from scheduler_app.reports.figures.curves import curve_figure
from scheduler_app.reports.figures.resources import resource_figure
from scheduler_app.reports.figures.style import figure
from scheduler_app.reports.figures.thinning import thin
from scheduler_app.runner.batch import Batch
from tests.reports.figures.stored import add_series
from tests.reports.stored import START, add_event, store_run


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(), min_size=1, max_size=200), st.integers(5, 30))
def test_thinning_keeps_the_ends_the_extremes_and_a_gap(values, most):
    places = thin(np.array(values), most)
    kept = [values[place] for place in places]
    assert places == sorted(set(places)) and len(places) <= most
    assert (places[0], places[-1]) == (0, len(values) - 1)
    for extreme in (min, max):
        assert extreme(filter(math.isfinite, kept), default=0) == extreme(
            filter(math.isfinite, values), default=0
        )
    assert all(map(math.isfinite, kept)) == all(map(math.isfinite, values))


def test_of_a_million_points_two_thousand_are_sent_and_the_spike_is_among_them(db):
    run, values = store_run(), [0.5 + number % 7 / 100 for number in range(1_000_000)]
    values[654_321], values[123_456] = 40.0, -3.0
    add_series(run, "train/loss", values)
    [trace] = curve_figure([run], "train/loss")["data"]
    points = dict(zip(trace["x"], trace["y"], strict=True))
    assert len(points) <= 2000
    assert (points[654_321], points[123_456]) == (40, -3)


@pytest.mark.parametrize(
    ("x", "places"), [("round", [0, 1, 2, 3]), ("samples", [100, 200, 300, 400]), ("time", [2, 3, 4, 5])]
)
def test_a_curve_is_strict_json_with_gaps_on_any_axis(db, x, places):
    run = store_run()
    add_event(run, "state", at=-2)
    add_series(run, "train/loss", [1, math.nan, -math.inf, 2])
    figure = curve_figure([run, store_run()], "train/loss", x)
    drawn, missing = json.loads(json.dumps(figure, allow_nan=False))["data"]
    assert (drawn["x"], drawn["y"], missing["y"]) == (places, [1, None, None, 2], [])


def test_resources_over_time_keep_their_peak_and_skip_what_is_unknown(db):
    run = store_run()
    add_event(run, "state", at=0)
    worker = Worker.objects.create(run=run, rank=1)
    run.samples.bulk_create(
        run.samples.model(
            run=run,
            worker=worker,
            time=START + second,
            usage={"cpu": 10.5 if second == 2777 else 9, "rss": None, "gpus": [{"utilization": 80}]},
        )
        for second in range(5000)
    )
    [cpu] = resource_figure(run, "cpu")["data"]
    assert cpu["name"] == "worker 1" and len(cpu["y"]) < 2000
    assert cpu["x"][cpu["y"].index(10.5)] == pytest.approx(2777, abs=10)
    assert set(resource_figure(run, "gpu")["data"][0]["y"]) == {80}
    assert resource_figure(run, "memory")["data"] == resource_figure(run, "gpu-power")["data"] == []


def record(run, name, values, **more):
    rows = [{"name": name, "round": n, "samples": 10 * n, "time": n, "value": v} for n, v in values.items()]
    Batch(metrics=rows, **more).write(run)


def drawn(run, name, x="round"):
    [trace] = curve_figure([run], name, x)["data"]
    assert trace["x"] == sorted(set(trace["x"]))
    return dict(zip(trace["x"], trace["y"], strict=True))


@pytest.mark.parametrize("every", [4, 1500])
def test_a_long_curve_is_drawn_from_its_sketches_also_after_a_rewind(db, every):
    run, rounds = store_run(), range(0, 15_000, every)
    values = {number: math.sin(number) for number in rounds} | {3000: 40, 4500: math.nan, 12_000: 50}
    for first in range(0, len(rounds), 700):
        record(run, "train/loss", {number: values[number] for number in rounds[first : first + 700]})
    points = drawn(run, "train/loss")
    assert (points[3000], points.pop(4500), points[12_000], max(points)) == (40, None, 50, rounds[-1])
    assert points.items() <= values.items()
    assert drawn(run, "train/loss", "samples")[30_000] == 40

    record(run, "train/loss", {11_999: -7, 14_000: 0.5}, rewind=(11_999, 11_999, 0))
    run.metrics.filter(round__lt=13_000).delete()  # so what is drawn of them can only come from sketches
    points = drawn(run, "train/loss")
    assert (points[3000], {n: points[n] for n in points if n >= 11_999}) == (40, {11_999: -7, 14_000: 0.5})

    record(run, "train/loss", {0: 1, 9000: 2}, rewind=(0, 0, 0))
    assert drawn(run, "train/loss") == {0: 1, 9000: 2} and run.sketches.count() == 1


def test_a_change_is_marked_where_it_was_made_on_a_curve_with_few_points(db):
    run = store_run()
    add_series(run, "train/loss", [1.0] * 20)
    add_series(run, "eval/accuracy", [0.5] * 8)
    add_event(run, "note", 12, {"text": "Changed lr.", "changes": {"lr": 0.02}, "after_rounds": 12})

    [mark] = curve_figure([run], "eval/accuracy", "samples")["layout"]["shapes"]
    assert mark["x0"] == 1200


def test_plotly_checks_a_trace_without_copying_its_points():
    trace = {"type": "scatter", "x": [1, 2, 3], "y": [0.5, None, 0.1]}
    [drawn] = figure([trace])["data"]
    assert drawn == trace
    assert drawn["y"] is trace["y"]
    with pytest.raises(ValueError, match="mode"):
        figure([trace | {"mode": "dotted"}])
