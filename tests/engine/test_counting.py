"""With a constant gradient, every weight must equal the number of steps."""

import pytest
import torch

from scheduler_app import actions
from scheduler_app.engine.storage import checkpoints
from scheduler_app.merging.arithmetic import Nesterov
from scheduler_app.models import JobRun
from tests.support import until
from tests.training import exported, in_background, resume, source, tools

COUNTING = """
    def make_model():
        return nn.ParameterDict({"rows": torch.zeros(8, 4096), "w": torch.zeros(8, 4096)})

    def make_data():
        return torch.utils.data.TensorDataset(torch.arange(160))

    def make_optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=1.0)

    def compute_loss(model, batch, rh_run):
        disturb(rh_run)
        return -model["w"].sum() - model["rows"][:, batch[0]].sum()

    def evaluate(model):
        return {}
"""
SETTINGS = {"overlap": "on", "local_steps": 16, "steps": 160, "batch_size": 1, "cpus": 0.1}


def assert_all_are(steps, weights):
    assert (weights.min().item(), weights.max().item()) == pytest.approx((steps, steps), rel=1e-5)


def test_workers_that_evaluate_or_are_slow_are_passed_over_or_hurried_and_count_once(
    transactional_db, write_job, tmp_path
):
    slow = """
        def disturb(run):
            time.sleep(0.01 * (1 + 2 * (run.rank == 2)))

        def evaluate(model):
            time.sleep(0.4)
            return {}
    """
    job = write_job(source(tools(tmp_path), COUNTING, slow))
    with in_background(job, **SETTINGS, nodes=3, eval_every=2) as run:
        pass

    assert run.state == "FINISHED" and sum(merged.steps for merged in run.rounds.all()) < 3 * 160
    assert_all_are(160, exported(run)["w"])


def test_neither_the_only_workers_death_nor_a_resume_drops_a_step_or_a_row_from_any_fragment(
    transactional_db, write_job, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoints, "INTERVAL", 0)
    faults = """
        def disturb(run):
            if run.step == 43 and once():
                os.kill(os.getpid(), signal.SIGKILL)
            if run.step == 101 and once("held"):
                wait_for("never")
    """
    with in_background(write_job(source(tools(tmp_path), COUNTING, faults)), **SETTINGS, nodes=1) as run:
        until(lambda: (tmp_path / "held").exists() and JobRun.find(run.label).rounds_saved >= 5)
        actions.stop(JobRun.named(run.label))
    run = resume(run)

    assert (run.state, run.workers.count()) == ("FINISHED", 3)
    assert_all_are(160, exported(run)["w"])
    assert_all_are(1, exported(run)["rows"][:, :160])


def test_part_of_a_round_gets_as_much_of_the_outer_momentum():
    outer, change = Nesterov(rate=0.5, momentum=0.9, velocity=torch.tensor([10.0])), torch.tensor([1.0])
    outer.step(whole := change.clone(), slice(None), 1)
    outer.step(quarter := change / 4, slice(None), 0.25)

    # A change of 1 a round keeps the velocity at 10, and the weights then move by 5 a round.
    assert [tensor.item() for tensor in (whole, quarter, outer.velocity)] == pytest.approx([5, 1.25, 10])
