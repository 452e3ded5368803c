import math

import pytest

from scheduler_app.engine.records import timeline
from scheduler_app.engine.records.timeline import Timeline
from scheduler_app.errors import BadInput
from scheduler_app.reports.run.headline_metric import headline_metric
from scheduler_app.reports.tables import Listing, experiments_table
from scheduler_app.reports.tables.ranking import Ranking
from scheduler_app.runner import logbook
from scheduler_app.runner.batch import Batch
from scheduler_app.runner.logbook import Logbook
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.plan import make_plan
from tests.reports.stored import store, store_run, texts

SPELLINGS = "val_loss valid_loss validation_loss val/loss Loss/val valLoss eval_loss test_loss val_loss_epoch"


@pytest.mark.parametrize("name", SPELLINGS.split())
@pytest.mark.parametrize("group", ["train", "eval"])
def test_a_validation_loss_ranks_however_it_is_spelled(group, name):
    others = ["train/loss", "train/lr", "eval/epoch", "eval/global_step", f"{group}/train_loss"]
    assert headline_metric([*others, f"{group}/{name}", f"{group}/elapsed"]) == f"{group}/{name}"


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("eval/accuracy eval/loss train/loss", "eval/accuracy"),
        ("eval/val_acc eval/val_loss", "eval/val_loss"),
        ("eval/distance train/loss", "eval/distance"),
        ("eval/epoch eval/steps eval/lr train/loss", "train/loss"),
        ("train/acc train/train_loss train/lr", "train/train_loss"),
        ("eval/epoch train/epoch train/lr", None),
    ],
)
def test_other_names_rank_by_what_they_suggest(names, chosen):
    assert headline_metric(names.split()) == chosen


@pytest.mark.parametrize(
    ("best", "outcome"),
    [
        ("drift:min", ".2, 1 "),
        ("train/drift:max", ".1, 9 "),
        ("drif:min", "none, since no run has that metric. Did you mean train/drift?"),
    ],
)
def test_a_scripts_best_names_any_metric_that_it_logs(db, best, outcome):
    settings = make_plan(Outline(is_script=True), {"best": best}).settings
    experiment = store({}, {}, settings=settings.model_dump())
    for run, (last, lowest, highest) in zip(experiment.runs.all(), [(2, 2, 9), (3, 1, 3)], strict=True):
        run.summaries.create(name="train/drift", last=last, lowest=lowest, highest=highest)
    assert outcome in Ranking.of(experiment).outcome
    if "none" not in outcome:
        [row] = texts(experiments_table(Listing(metric="drift")))
        assert row["LAST"] == ("2" if "min" in best else "3")
    with pytest.raises(BadInput, match="patience cannot apply"):
        make_plan(Outline(is_script=True), {"best": best, "patience": 2})


def stored_figures(run, book, **more):
    Batch(metrics=book.take_rows(), **more).write(run)
    return run.summaries.values_list("last", "lowest", "highest").get()


def test_a_jobs_curve_has_its_means_and_its_figures_its_steps_also_after_going_back(db):
    run, book = store_run(), Logbook(of_script=False)
    run.metrics.create(name="train/loss", round=0, samples=0, time=0, value=6)  # of an earlier release
    book.log(0, {"train/loss": [(3, 9.0), (4, 7.0), (5, 0.01), (6, 99.0)]})
    book.log(0, {"train/loss": [(5, 1.0), (6, math.nan)]})  # a replacement takes these again
    for round, mean in ((1, 8.0), (2, 1.0)):
        book.close_round(round, 0, {"train/loss": mean})
        book.reach(2 * round + 2)

    assert stored_figures(run, book) == (None, 1, 9)
    assert list(run.metrics.order_by("round").values_list("value", flat=True)) == [6, 8, 1]
    assert stored_figures(run, book, rewind=(2, 0, 4)) == (7, 6, 9)
    assert stored_figures(run, book, rewind=(1, 0, 2)) == (6, 6, 6)


def test_a_script_that_fails_in_a_long_first_round_keeps_its_figures(db, monkeypatch):
    monkeypatch.setattr(logbook, "MOST_WAITING", 10)
    book = Logbook(of_script=True)
    for step in range(100):
        book.log(0, {"train/loss": [(step, {20: -1.0, 40: 500.0}.get(step, float(step)))]})
    book.end()
    assert stored_figures(store_run(), book) == (99, -1, 500)


def test_past_the_limit_of_names_the_known_ones_go_on(monkeypatch):
    class Notes(list):
        def event(self, kind, text, warning):
            self.append(text)

    monkeypatch.setattr(timeline, "MAX_METRIC_NAMES", 2)
    named = Timeline(notes := Notes()).named
    assert named("train", {"loss": 1, "a": 2, "b": 3}) == {"train/loss": 1, "train/a": 2}
    assert named("train", {"c": 4, "loss": 5}) == {"train/loss": 5}
    assert named("eval", {"score": 6}) == {"eval/score": 6} and len(notes) == 1


@pytest.mark.parametrize("name", ["vloss", "avg_vloss", "vali_loss", "val_ce"])
def test_rarer_spellings_of_a_validation_loss_rank_and_rarer_counters_do_not(name):
    counters = ["eval/cur_epoch", "eval/epoch_id", "eval/ep", "eval/grad_norm"]

    assert headline_metric([*counters, "train/loss", f"train/{name}"]) == f"train/{name}"
