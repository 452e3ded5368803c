import csv
import math
from datetime import UTC, datetime

import pytest

from scheduler_app.models import Experiment
from scheduler_app.reports.compare.comparison import Comparison
from scheduler_app.reports.compare.differences import differences
from scheduler_app.reports.compare.reaching import Question
from scheduler_app.reports.exports.html_report import render_html
from scheduler_app.reports.figures import step_store
from scheduler_app.reports.figures.curves import curve_figure
from scheduler_app.reports.figures.step_curves import shown_curves
from tests.commands.conftest import command  # noqa: F401 (a fixture)
from tests.reports.stored import START, add_event, add_round, store_run, texts

pytestmark = pytest.mark.django_db


def trained(nodes, losses, *, round_steps, hourly=0.0, is_old=False):
    """Submitted at 0, and trains from 60 s on at a step a second. Each round ends with an evaluation."""
    renting = {"backend": "vast", "budget": 9} if hourly else {}
    end = 60 + len(losses)
    run = store_run(
        settings={"nodes": nodes} | renting,
        steps_done=len(losses),
        cost_usd=hourly * end / 3600,
        started_at=datetime.fromtimestamp(START, UTC),
        ended_at=datetime.fromtimestamp(START + end, UTC),
    )
    Experiment.objects.filter(runs=run).update(created_at=run.started_at)
    add_event(run, "state", 0, {"state": "RUNNING"})
    for number, step in enumerate(range(round_steps, len(losses) + 1, round_steps)):
        noted = {"last_step": step, "cost_usd": hourly * (60 + step) / 3600, "hourly_usd": hourly}
        span = {"started_at": START + 60 + step - round_steps, "seconds": round_steps}
        add_round(run, steps=nodes * round_steps, survivors=nodes, **span, **({} if is_old else noted))
        for name in ("train/loss", "eval/val_loss"):
            run.metrics.create(
                name=name, round=number, samples=0, time=START + 60 + step, value=losses[step - 1]
            )
            run.summaries.update_or_create(name=name, defaults={"last": losses[step - 1]})
    if not is_old:
        step_store.append(run, [(0, {"train/loss": list(enumerate(losses, 1))})])
    run.refresh_from_db()
    return run


@pytest.fixture
def one():
    return trained(1, [1 / step for step in range(1, 261)], round_steps=130, hourly=1)


@pytest.fixture
def four():
    return trained(4, [1 / (2.6 * step) for step in range(1, 201)], round_steps=10, hourly=3)


def test_every_face_says_how_much_sooner_and_for_how_much_money(one, four, admin_client, command):  # noqa: F811
    verdict = (
        f"{four} (4 workers): 2.6 times sooner, for 1.5 times the money. "
        "Counted from submission, 2.0 times sooner."
    )
    document = admin_client.get(f"/api/compare?runs={four},{one}").json()
    fast, slow = document["runs"]
    assert (document["metric"], document["level"], document["against"]) == (
        "eval/val_loss",
        1 / 260,
        one.label,
    )
    assert fast["reached"] == pytest.approx(
        {"steps": 100, "training_seconds": 100, "seconds_since_submission": 160, "usd": 3 * 160 / 3600}
    )
    assert (fast["verdict"], slow["verdict"], fast["differs"]) == (verdict, "", {"nodes": 4})
    assert command("compare", four, one, "--json").document == document
    assert verdict in command("compare", four, one).out
    assert verdict in admin_client.get(f"/compare/?runs={four},{one}").text

    table = admin_client.get(f"/compare/?runs={four},{one}&csv=level").getvalue().decode()
    assert table == command("compare", four, one, "--csv").out
    assert float(next(csv.DictReader(table.splitlines()))["SOONER"]) == pytest.approx(2.6)


@pytest.mark.parametrize(("asked_at", "money"), [(START + 1, 3 * 160 / 320), (START - 300, 3 * 100 / 260)])
def test_a_start_counts_for_nobody_if_a_run_took_a_kept_machine(one, four, asked_at, money):
    four.rentals.create(experiment=four.experiment, asked_at=asked_at)

    comparison = Comparison([one, four], Question())

    assert comparison.document()["runs"][1]["ratios"]["usd"] == pytest.approx(money)
    assert any("from the first round" in text for text in comparison.caveats) == (asked_at < START)


def test_the_rate_is_drawn_by_step_although_rounds_have_it_too(one):
    one.metrics.create(name="train/lr", round=0, samples=0, time=START + 190, value=0.1)
    step_store.append(one, [(0, {"lr/0": [(1, 0.5), (2, 1.0), (3, 0.1)]})])

    [line] = curve_figure([one], "train/lr", "step")["data"]

    assert (line["x"], line["y"]) == ([1, 2, 3], [0.5, 1, pytest.approx(0.1)])


def test_a_level_and_a_baseline_can_be_chosen(one, four):
    against_four = Comparison([one, four], Question(against=four.label))
    assert against_four.verdicts[0].startswith(
        f"{one} (1 worker): 2.6 times later, for 0.67 times the money."
    )

    beyond_one = Comparison([one, four], Question(level="0.002"))
    assert beyond_one.verdicts == [f"{one}: did not reach it.", f"{four} (4 workers): reached it."]
    assert [(row["STEPS"], row["SOONER"]) for row in texts(beyond_one.race_table())] == [
        ("-", "-"),
        ("192", "-"),
    ]


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("level=low", "takes a number"),
        ("level=nan", "takes a number"),
        ("metric=val_los", "eval/val_loss?"),
        ("better=more", "higher or lower"),
        ("against={four}", "not among those compared"),
    ],
)
def test_a_bad_question_is_refused_and_the_page_stays(one, four, admin_client, query, words):
    query = f"runs={one}&{query.format(four=four)}"
    reply = admin_client.get(f"/api/compare?{query}")
    assert reply.status_code == 400 and words in reply.json()["detail"]
    page = admin_client.get(f"/compare/?{query}").text
    assert words in page and 'id="race"' in page


def test_a_lucky_batch_reaches_no_level_and_a_spike_spoils_none():
    losses = [1e30] + [1.0] * 149 + [0.5] * 50
    losses[99] = 0.0
    losses[120] = math.nan
    run = trained(1, losses, round_steps=200)
    [reach] = Comparison([run], Question(metric="loss")).race.reaches
    assert (reach.best, reach.effort.steps, reach.effort.usd) == (0.5, 167, None)


@pytest.mark.parametrize(
    ("x", "ends"),
    [("step", [1, 260]), ("time", [1, 260]), ("submitted", [61, 320]), ("dollars", [61 / 3600, 320 / 3600])],
)
def test_a_curve_has_every_step_on_each_axis_and_an_old_run_its_rounds(one, x, ends):
    old = trained(1, [1.0] * 260, round_steps=130, hourly=1, is_old=True)
    new, stored = (trace["x"] for trace in curve_figure([one, old], "train/loss", x)["data"])
    assert len(new) == 260 and [new[0], new[-1]] == pytest.approx(ends, abs=1e-6)
    assert stored == pytest.approx([new[129], new[259]], abs=1e-6)


def test_a_run_that_has_no_place_on_the_axis_is_named_and_not_drawn(one):
    local = trained(1, [1.0] * 4, round_steps=2)
    local.metrics.update(samples=5)
    for x, unplaced in (("samples", one), ("dollars", local)):
        figure = curve_figure([one, local], "train/loss", x)
        assert [trace["name"] for trace in figure["data"] if not trace["x"]] == [unplaced.label]
        assert figure["layout"]["annotations"][0]["text"].endswith(f": {unplaced}")


def test_a_setting_differs_only_among_the_runs_that_use_it():
    script = store_run(settings={"args": ["--fast"], "lr": 0.1})
    job = store_run(settings={"lr": 0.5, "strategy": "average", "outer_lr": 0.3})
    other = store_run(settings={"lr": 0.25, "strategy": "average", "outer_lr": 0.4})
    assert not {"lr", "rounds", "batch_size", "args"} & differences([script, job]).keys()
    assert differences([job, other]) == {"lr": [0.5, 0.25]}


def test_every_export_has_the_curves_by_step(four, admin_client, command):  # noqa: F811
    text = admin_client.get(f"/runs/{four}/metrics.csv?by=step").getvalue().decode()
    assert text == command("report", four, "--format", "csv").out
    rows = [row for row in csv.DictReader(text.splitlines()) if row["worker"] == "all"]
    for name, steps in (("train/loss", range(1, 201)), ("eval/val_loss", range(10, 201, 10))):
        assert [int(row["step"]) for row in rows if row["name"] == name] == list(steps)
        assert admin_client.get(f"/api/runs/{four}/curves?name={name}").json()["lines"][-1]["steps"] == list(
            steps
        )
    assert render_html(four).count('"title":{"font":{"size":11},"standoff":6,"text":"step"}') == 2


def test_a_trainers_own_norm_takes_the_place_of_ours(one):
    step_store.append(one, [(0, {"grad_norm": [(1, 1.0)]})])
    assert "grad_norm" in [curve.name for curve in shown_curves(one)]
    step_store.append(one, [(0, {"train/grad_norm": [(1, 3.0)]})])
    assert [curve.name for curve in shown_curves(one) if "norm" in curve.name] == ["train/grad_norm"]


def test_marks_that_are_near_share_a_label(one):
    for rounds, lr in ((1, 0.1), (2, 0.2), (3, 0.3)):
        add_event(one, "note", 0, {"changes": {"lr": lr}, "after_rounds": rounds})
        step = {1: 100, 2: 104, 3: 200}[rounds]
        add_event(one, "note", 0, {"applied": ["lr"], "after_rounds": rounds, "after_steps": step})
    marks = curve_figure([one], "train/loss", "step")["layout"]["shapes"]
    labels = {mark["x0"]: mark["label"]["text"] for mark in marks}
    assert labels == {100: "lr=0.1 → lr=0.2", 104: "", 200: "lr=0.3"}
