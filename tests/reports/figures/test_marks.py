import pytest

from scheduler_app import actions
from scheduler_app.models import JobRun
from scheduler_app.reports.figures.curves import curve_figure
from scheduler_app.reports.figures.step_curves import step_figure
from tests.engine.test_seeing import lines
from tests.support import until
from tests.training import in_background, resume


def marks(figure):
    return [(mark["x0"], mark["label"]["text"]) for mark in figure["layout"]["shapes"]]


def first_step_at(run, lr):
    return min(step for step, rate in lines(run, "lr/0")[0].items() if rate == lr)


@pytest.mark.parametrize("overlap", ["off", "on"])
def test_a_mark_stands_at_the_last_step_with_the_old_rate(transactional_db, write_job, overlap):
    settings = {"nodes": 1, "rounds": 10**6, "local_steps": 8, "lr": 0.5, "keep_every": 1}
    with in_background(write_job(), overlap=overlap, params={"hidden": 2048}, **settings) as run:
        until(lambda: run.rounds.count() > 1)
        actions.steer(runs := JobRun.named(run.label), {"lr": 0.25})
        until(run.metrics.filter(name="train/lr", value=0.25).exists)
        actions.stop(runs)

    last_old = first_step_at(run, 0.25) - 1
    assert marks(step_figure(run, "train/loss")) == [(last_old, "lr=0.25")]
    assert marks(curve_figure([run], "train/loss")) == [(last_old // 8 - 1, "lr=0.25")]

    if overlap == "off":
        actions.resume(runs, {"round": 0, "rounds": 3})
        run = resume(run)
        assert marks(step_figure(run, "train/loss")) == [(8, "lr=0.25")]
        assert first_step_at(run, 0.25) == 9
