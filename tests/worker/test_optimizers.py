"""Optimizers with weights of their own, and rates that start at 0."""

from types import SimpleNamespace

import pytest
import torch

from scheduler_app.worker.jobs.optimizers import Optimizers
from tests.training import OWN_BATCHES, assert_same_weights, fresh_model, functions_of, source, warnings

SCHEDULE_FREE = """
    import schedulefree

    def make_model():
        return nn.Sequential(nn.Linear(4, 2048), nn.Tanh(), nn.Linear(2048, 3))

    def make_optimizer(model):
        return schedulefree.SGDScheduleFree(model.parameters(), 0.002)

    def evaluate(model):
        return {"bias": model[2].bias[0]}
"""


@pytest.mark.parametrize("overlap", ["off", "on"])
def test_a_schedule_free_optimizers_eval_mode_weights_are_evaluated_and_exported(train, overlap):
    code = source(OWN_BATCHES, SCHEDULE_FREE)
    run = train(code, nodes=1, rounds=3, local_steps=8, overlap=overlap)

    job = functions_of(code)
    model, batches = fresh_model(job), job["make_data"](0)
    optimizer = job["make_optimizer"](model)
    optimizer.train()
    for _ in range(24):
        inputs, targets = next(batches)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    optimizer.eval()
    assert_same_weights(run, model)
    assert (run.result["bias"], warnings(run)) == (pytest.approx(model[2].bias[0].item(), abs=2e-6), [])


def test_a_worker_that_starts_at_a_rate_of_0_follows_later_rates_with_its_schedule_and_moments():
    model, context = torch.nn.ParameterList([torch.zeros(())]), {"lr": 0}

    def make_optimizer(name, model):
        optimizer = torch.optim.SGD(model.parameters(), context["lr"], momentum=0.5)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    job = SimpleNamespace(has=lambda name: name == "make_optimizer", call=make_optimizer)
    optimizers, weights = Optimizers(job, model, 0), []
    for step, lr in enumerate([0, 4, 0, 16]):
        context["lr"] = lr
        optimizers.steer(lr)
        optimizers.set_rates(step, 0)
        model[0].grad = torch.tensor(-1.0)
        optimizers.step()
        weights.append(model[0].item())

    assert weights == [0, 2 * 1.5, 3, 3 + 2 * 1.875]
