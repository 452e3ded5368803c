"""A run stopped after round 14, which was last evaluated in round 11."""

import pytest

from scheduler_app.management.targets import save_model
from scheduler_app.management.terminal.screen import text_of
from scheduler_app.management.terminal.summary import summary_lines
from scheduler_app.reports.exports.html_report import render_html
from scheduler_app.reports.exports.json_document import experiment_document
from scheduler_app.reports.run.results import result_round, result_text
from scheduler_app.reports.tables import run_heading
from scheduler_app.runner.batch import Batch
from tests.reports.stored import add_round, store_run

CAVEAT = "The result is from round 11, but the latest checkpoint is from round 14 and may score differently."


@pytest.fixture
def stopped(db):
    run = store_run(
        state="KILLED",
        result={"accuracy": 0.631},
        checkpoints=[{"rounds": 15, "best": None}],
        settings={"lr": 0.125},
        message="3 workers left.",
    )
    evaluations = [(5, 0.7), (11, 0.631)]
    point = {"name": "eval/accuracy", "samples": 0, "time": 0}
    Batch(metrics=[point | {"round": round, "value": value} for round, value in evaluations]).write(run)
    for _ in range(15):
        add_round(run, train_seconds=0.4, transfer_seconds=0.3)
    return run


def test_every_face_says_which_round_the_result_and_the_model_are_from(stopped, admin_client):
    assert run_heading(stopped)["Result"].text == "accuracy=0.631 (round 11)"
    [document] = experiment_document(stopped.experiment)["runs"]
    assert (document["result_round"], document["model_round"]) == (11, 14)
    page = admin_client.get(f"/runs/{stopped}/").text
    assert "Download model (round 14)" in page
    for text in (page, render_html(stopped), "".join(text_of(summary_lines(stopped, None)))):
        assert "accuracy=0.631 (round 11)" in text and CAVEAT in text


def test_compare_names_the_round_too(stopped, admin_client):
    assert "accuracy=0.631 (round 11)" in admin_client.get("/compare/").text
    heading, row = admin_client.get(f"/compare/?runs={stopped}&csv=table").getvalue().decode().splitlines()
    assert heading.endswith("eval/accuracy,RESULT ROUND") and row.endswith("0.631,11")


def test_a_rewind_takes_the_round_back_with_the_result(stopped):
    Batch(rewind=(8, 6, 0), run={"result": {"accuracy": 0.7}}).write(stopped)
    assert result_round(stopped) == 5


def test_an_export_says_which_round_it_is_from(train, tmp_path):
    scores = "SCORES = [1, 3, 2]\ndef evaluate(model, device):\n    return {'score': SCORES.pop(0)}"
    run, target = train(scores, nodes=1, best="score:max"), tmp_path / "model.safetensors"
    assert save_model(run, target).endswith("The latest checkpoint is from round 2.")
    assert save_model(run, target, best=True).endswith("The best model has score=3 (round 1).")
    run.metrics.filter(name="eval/score", round=2).delete()
    assert "result is from round 1, but the latest checkpoint is from round 2" in save_model(run, target)


@pytest.mark.parametrize("width", [None, 20, 31, 47, 80])
def test_only_round_rows_of_the_summary_begin_with_a_digit(stopped, width):
    lines = "".join(text_of(summary_lines(stopped, width))).splitlines()
    assert [line.split()[0] for line in lines if line.lstrip()[:1].isdigit()] == list(map(str, range(15)))


def test_the_report_has_the_settings(stopped):
    assert "<dt>lr</dt><dd>0.125</dd>" in render_html(stopped)


def test_a_result_of_many_values_names_those_that_say_most(db):
    details = {f"completions/length_{number}": 1 for number in range(9)}
    run = store_run(result=details | {"loss": 0.5, "reward": 2, "rewards/format/mean": 1, "reward_std": 3})
    assert result_text(run) == "loss=0.5, reward=2, reward_std=3, rewards/format/mean=1 and 9 more"
