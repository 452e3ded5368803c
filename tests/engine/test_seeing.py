"""Curves by step, samples, and going back to a kept checkpoint."""

import math
import re
from html import unescape

import numpy as np
import pytest
import torch
from django.core.management import call_command
from safetensors.torch import load, load_file

from scheduler_app import actions
from scheduler_app.errors import BadInput
from scheduler_app.models import JobRun
from scheduler_app.reports.figures import step_store
from scheduler_app.reports.figures.step_curves import step_figure
from scheduler_app.worker.metrics import curves
from scheduler_app.worker.metrics.tally import Tally
from scheduler_app.worker.model.group import Group
from tests.dashboard.people import person, queue, with_session
from tests.scripts.conftest import Scripts
from tests.training import OWN_BATCHES, exported, fresh_model, functions_of, journal, resume, source, tools

TWO_RATES = """
def make_optimizer(model):
    first, *rest = model.parameters()
    optimizer = torch.optim.SGD([{"params": [first], "lr": 0.5}, {"params": rest}], 0.1)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

def before_step(model):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
"""


def lines(run, name):
    spans = step_store.by_rank(step_store.read(run, name))
    return {rank: dict(zip(*step_store.outline(own), strict=True)) for rank, own in spans.items()}


def test_a_jobs_curves_are_those_of_plain_pytorch(train):
    run = train(OWN_BATCHES + TWO_RATES, nodes=2, rounds=2, local_steps=3, overlap="off")

    job, losses, norms = (
        functions_of(OWN_BATCHES + TWO_RATES),
        lines(run, "train/loss"),
        lines(run, "grad_norm"),
    )
    for rank in (0, 1):
        model = fresh_model(job)
        optimizer, scheduler = job["make_optimizer"](model)
        for step, (inputs, targets) in zip((1, 2, 3), job["make_data"](rank), strict=False):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step(), scheduler.step()
            assert losses[rank][step] == pytest.approx(loss.item(), rel=1e-5)
            if step < 3:  # later ones are sampled
                assert norms[rank][step] == pytest.approx(norm.item(), rel=1e-5)
    *_, mean = step_figure(run, "train/loss")["data"]
    assert (mean["name"], mean["x"]) == ("mean", [1, 2, 3, 4, 5, 6])
    assert mean["y"] == pytest.approx(
        [(losses[0][step] + losses[1][step]) / 2 for step in mean["x"]], rel=1e-5
    )
    assert {trace["name"]: trace["y"] for trace in step_figure(run, "lr")["data"]} == {
        f"group {group}": pytest.approx([rate / 2**step for step in range(6)])
        for group, rate in enumerate((0.5, 0.1))
    }


@pytest.mark.parametrize("overlap", ["off", "on"])
def test_what_a_script_logs_after_a_step_has_that_step(transactional_db, tmp_path, overlap):
    loop = """
        import torch, roundhouse
        model = torch.nn.Linear(2, 4096, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.25)
        run = roundhouse.join(model, optimizer)
        for step in range(run.step, 8):
            optimizer.zero_grad()
            (model.weight[0] * torch.tensor([3.0, 4.0])).sum().backward()
            optimizer.step()
            run.log(square=torch.tensor((step + 1.0) ** 2), said=f"after {step + 1}")
    """
    run = Scripts(tmp_path)(loop, local_steps=4, overlap=overlap, keep_every=1)
    squares = {0: {step: step**2 for step in range(1, 9)}}

    assert lines(run, "train/square") == squares
    assert lines(run, "lr/0") == {0: dict.fromkeys(range(1, 9), 0.25)}
    assert set(lines(run, "grad_norm")[0].values()) == {5}

    if overlap == "on":  # going back is then not exact
        return
    final = exported(run)
    actions.resume(JobRun.named(run.label), {"round": 0})
    assert {path.stem for path in run.files_folder.glob("samples/said/*")} == set("1234")
    run = resume(run)
    assert (run.state, lines(run, "train/square")) == ("FINISHED", squares)
    torch.testing.assert_close(exported(run), final)


def test_a_kept_round_is_exported_and_gone_back_to(train, tmp_path):
    job = """
        def after_step(rh_run):
            rh_run.log(life=1 + (SCRATCH / "again").exists())

        def evaluate(model):
            note(weights=next(model.parameters()).tolist())
            return {}
    """
    run = train(source(tools(tmp_path), job), rounds=7, keep_every=2, eval_every=1, overlap="off")
    staff, api = with_session(person("chief", "staff")), f"/api/runs/{run}"

    assert staff.get(f"{api}/checkpoints").json() == {"rounds": [1, 3, 5, 6]}
    call_command("export", run.label, str(tmp_path / "3.safetensors"), "--round", "3")
    downloaded = load(b"".join(staff.get(f"{api}/model?round=1").streaming_content))
    for round, tensors in ((3, load_file(tmp_path / "3.safetensors")), (1, downloaded)):
        assert journal(tmp_path)[round]["weights"] in [tensor.tolist() for tensor in tensors.values()]
    with pytest.raises(BadInput, match=r"no checkpoint of round 2\. It has those of rounds 1, 3, 5, 6"):
        resume(run, round=2)

    (tmp_path / "again").touch()
    staff.post(f"/runs/{run}/resume/", {"round": "1", "rounds": "5"})
    run = resume(run)
    assert (run.state, run.rounds.count(), run.kept_rounds) == ("FINISHED", 5, [1, 3, 4])
    assert journal(tmp_path)[7] == journal(tmp_path)[2]
    assert set(run.folder.glob("attempt-*/*")) == {
        run.folder / checkpoint["file"] for checkpoint in run.checkpoints
    }
    own, *_ = staff.get(f"{api}/curves?name=train/life").json()["lines"]
    assert own == {"rank": 0, "steps": list(range(1, 11)), "values": [1] * 4 + [2] * 6}


def test_a_long_curve_is_bounded_and_keeps_its_spikes(transactional_db, write_job):
    run = queue(write_job(), person("owner", "staff")).runs.get()
    values = np.random.default_rng(0).random((2, 40_000))
    values[1, 12_345], values[0, 30_001], values[0, 20_000] = 50, -50, math.nan
    for first in range(0, 40_000, 1000):
        points = [list(enumerate(own[first : first + 1000].tolist(), first)) for own in values]
        step_store.append(run, [(rank, {"loss": values}) for rank, values in enumerate(points)])

    spans = step_store.read(run, "loss")
    assert len(spans) <= 2 * step_store.MOST_SPANS
    assert run.curve_pieces.count() <= step_store.MOST_PIECES
    np.testing.assert_allclose(step_store.mean(spans)[1], values.reshape(2, -1, 64).mean((0, 2)))
    first, second, _ = (
        dict(zip(trace["x"], trace["y"], strict=True)) for trace in step_figure(run, "loss")["data"]
    )
    assert (first[30_001], second[12_345], list(first.values()).count(None)) == (-50, 50, 1)

    step_store.append(run, [(0, {"loss": [(25_600, 7.0)]})])  # a replacement begins further back
    assert [max(own) for own in lines(run, "loss").values()] == [25_600, pytest.approx(39_968, abs=32)]
    step_store.rewind(run, 12_300)
    assert step_store.read(run, "loss")["high"].max() < 1


def test_no_step_reads_a_value_from_the_device():
    """Tensors on the meta device have no values, so any read of one raises."""
    weight, later = torch.zeros(4, device="meta", requires_grad=True), []
    weight.grad, tally = torch.ones_like(weight), Tally()
    kept = curves.Curves(Group(), weight.device, later.append)
    for step in (1, 2):
        tally.add({"loss": weight.sum()}, 8)
        kept.measure([torch.optim.SGD([weight], 0.1)], 0, step)
        kept.collect(tally, step)
    kept.send()

    assert len(later) == 1


def test_the_norm_is_taken_as_often_as_its_cost_allows(monkeypatch):
    now, parameter = [0.0], torch.zeros(4, requires_grad=True)
    parameter.grad = torch.ones(4)
    monkeypatch.setattr(curves.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(curves, "norm_of", lambda _: now.__setitem__(0, now[0] + 0.0005) or 1)

    for seconds, stride in ((0.01, 16), (1.0, 1)):
        sampler, taken = curves.NormSampler(), []
        for step in range(1, 101):
            now[0] += seconds
            taken += [step] if sampler.sample([{"params": [parameter]}], step) else []
        assert taken[-1] - taken[-2] == stride


def test_only_raster_images_and_plain_text_are_shown(transactional_db, write_job):
    chief = person("chief", "staff")
    run, staff, png = queue(write_job(), chief).runs.get(), with_session(chief), b"\x89PNG\r\n\x1a\n"
    files = {
        "samples/a%2Eb/10.png": png,
        "samples/a%2Eb/9.png": b"<svg onload=alert(1)>",
        "samples/<b>/3.txt": b"<script>\xff",
        "out/epoch_2/grid_0.jpg": png,
        "out/epoch_10/grid_0.jpg": png,
        "drawing.svg": b"<svg/>",
    }
    for name, content in files.items():
        (run.files_folder / name).parent.mkdir(parents=True, exist_ok=True)
        (run.files_folder / name).write_bytes(content)
    (run.folder / "outside.txt").touch()

    page = staff.get(f"/runs/{run}/").text
    series = re.findall(r'<sample-slider [^>]*label="([^"]*)"[^>]* files="([^"]*)"', page)
    assert [(unescape(name), re.findall(r"\[(\d+),", found)) for name, found in series] == [
        ("<b>", ["3"]),
        ("a.b", ["9", "10"]),
        ("out/epoch_*/grid_0.jpg", ["2", "10"]),
    ]
    assert "<b>" not in page

    def served(name):
        response = staff.get(f"/runs/{run}/samples/{name.replace('%', '%25')}")
        return response["Content-Type"] if response.status_code == 200 else None

    text, image = "text/plain; charset=utf-8", "image/png"
    assert list(map(served, [*files, "../outside.txt"])) == [image, None, text, image, image, None, None]
