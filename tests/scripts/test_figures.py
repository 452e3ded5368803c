"""Figures are what the script logged."""

import pytest

from scheduler_app import actions
from scheduler_app.management.terminal.screen import text_of
from scheduler_app.management.terminal.summary import ending_lines
from scheduler_app.models import JobRun
from scheduler_app.notify.endings import _ended
from scheduler_app.reports.formats import gist
from tests.engine.test_seeing import lines
from tests.training import resume, warnings

LOOP = """
    import sys, torch, roundhouse
    model = torch.nn.Linear(2, 4096, bias=False)
    run = roundhouse.join(model, optimizer := torch.optim.SGD(model.parameters(), 0.25))
"""


def figures(run, name):
    return run.summaries.values_list("last", "lowest", "highest").get(name=name)


def points(run, name):
    return list(run.metrics.filter(name=name).order_by("round").values_list("value", flat=True))


@pytest.mark.parametrize(("nodes", "overlap"), [(1, "off"), (2, "on")])
def test_every_value_counts_in_the_round_of_its_step(script, nodes, overlap):
    loop = """
        for step in range(run.step, 12):
            optimizer.step()
            run.log(loss=[9, 1, 8, 7, 6, 20, 5, 4, 3, 0.5, 3, 2][step], own=run.rank, twice=0.0)
            if run.step % 4 == 0:
                run.log(edge=run.step)
            if run.step % 2 == 0:
                run.log(eval=True, score=[1, 7, 2, 3, 4, 5][step // 2])
        run.log(once=0.1, twice=0.3)
    """
    run = script(LOOP, loop, nodes=nodes, overlap=overlap, local_steps=4, keep_every=1)

    assert (figures(run, "train/loss"), points(run, "train/loss")) == ((2, 0.5, 20), [7, 4, 2])
    assert list(run.rounds.values_list("loss", flat=True))[:3] == [7, 4, 2]
    assert (figures(run, "train/edge"), points(run, "train/edge")) == ((12, 4, 12), [4, 8, 12])
    assert (figures(run, "train/once"), points(run, "train/once")) == ((0.1, 0.1, 0.1), [0.1])
    assert figures(run, "train/twice") == (0.3, 0, 0.3)
    assert figures(run, "train/own") == ((nodes - 1) / 2, 0, nodes - 1)
    assert figures(run, "eval/score") == (5, 1, 7)
    assert lines(run, "eval/score")[0] == {2: 1, 4: 7, 6: 2, 8: 3, 10: 4, 12: 5}
    if overlap == "off":
        actions.resume(JobRun.named(run.label), {"round": 0})
        run = resume(run)
        assert (figures(run, "train/loss"), points(run, "train/edge")) == ((2, 0.5, 20), [4, 8, 12])


def test_a_sweep_names_the_run_that_ended_lowest_in_every_face(script, admin_client):
    loop = """
        for loss in {"steady": [1.0, 0.98, 0.973], "late": [9.0, 5.0, 0.86]}[sys.argv[1]]:
            optimizer.step()
            run.log(epoch=-loss, train_loss=-loss, val_loss=loss, **{f"class{n}": n for n in range(1200)})
    """
    experiment = script(LOOP, loop, args=["{way}"], sweep={"way": ["steady", "late"]}).experiment
    experiment.refresh_from_db()
    late = experiment.runs.last()

    sentence = f"Best by lowest final train/val_loss: run {late}, 0.86 (round 0), with way=late"
    for text in ("".join(text_of(ending_lines(experiment.runs.all(), None))), _ended(experiment).body):
        assert sentence in text and "val_loss=0.973" in text
    document = admin_client.get(f"/api/experiments/{experiment}").json()
    assert (document["best"]["run"], document["best"]["value"]) == (late.label, 0.86)
    assert document["runs"][1]["result"] == {"val_loss": 0.86}
    assert document["runs"][1]["metrics"]["train/val_loss"] == {"last": 0.86, "lowest": 0.86, "highest": 9}
    assert (late.state, figures(late, "train/class1199")) == ("FINISHED", (1199, 1199, 1199))
    assert "<strong>0.86</strong>" in admin_client.get(f"/experiments/{experiment}/").text
    assert admin_client.get(f"/runs/{late}/").context["curves"][0].name == "train/val_loss"
    assert "train/class999" in admin_client.get(f"/runs/{late}/?curves=5").text


def test_what_argparse_refuses_is_the_runs_message(script):
    run = script("import argparse; argparse.ArgumentParser().parse_args()", args=["--epoch", "3"])
    complaint = "The arguments were refused: unrecognized arguments: --epoch 3"
    assert (run.reason, run.message, gist(run.message)) == ("job_error", complaint, complaint)


def test_a_bare_exit_is_listed_by_the_scripts_last_words(script):
    run = script("import sys; print('Usage: train'); print('Error: No such option: --x'); sys.exit(2)")
    assert gist(run.message) == "Error: No such option: --x (exit status 2)"


def test_a_script_that_evaluates_only_its_share_is_told_and_has_no_loss_that_it_did_not_log(script):
    loop = """
        import torch, roundhouse

        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        run = roundhouse.join(model, optimizer)
        optimizer.step()
        run.log(eval=True, val_loss=sum(run.shard([1, 3])))
    """
    [warning] = warnings(run := script(loop, nodes=2))

    assert "Give run.shard only the training data" in warning
    assert [event.data.get("loss") for event in run.events.filter(kind="round_end")] == [None]
