import dataclasses

import pytest

from scheduler_app.backends.cloud.vast.offers import Priced
from scheduler_app.backends.cloud.vast.rows import Offer
from scheduler_app.history.runs import unrecorded
from scheduler_app.models import Ending, Experiment, JobRun
from scheduler_app.models.history import Case
from scheduler_app.reports.dry_run import Measured, project
from scheduler_app.spec.settings import Settings
from tests.training import fresh_model, functions_of

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_few_steps_of_the_first_run_are_measured_and_stay_out_of_the_history(command, write_job):
    flags = "--dry-run --json --nodes 3 --rounds 900 --local-steps 400 --sweep hidden=5000,7 --compress int8"
    done = command("train", write_job(), *flags.split())

    count = sum(each.numel() for each in functions_of()["make_model"](hidden=5000).parameters())
    assert count != sum(each.numel() for each in fresh_model(functions_of()).parameters())
    measured, best = done.document["dry_run"]["measured"], done.document["dry_run"]["best"]
    assert (done.status, measured["parameters"], best["cost_usd"]) == (0, count, None)
    assert count < measured["pushed_bytes"] == measured["pulled_bytes"] < 2 * count
    assert measured["peak_memory_bytes"] > 50 << 20
    assert best["seconds"] > 900 * 400 * measured["step_seconds"] > 0
    assert [(each.workers, each.steps) for each in JobRun.objects.get().rounds.all()] == [(1, 5)] * 3
    for words in ("900 rounds on 3 workers", "Transfer share:", "first of the set's 2 runs"):
        assert words in done.err
    assert not (Case.objects.exists() or unrecorded().exists() or Ending.objects.exists())


def test_a_typo_in_evaluate_is_found(command, write_job):
    done = command("train", write_job("def evaluate(model):\n    return modle"), "--dry-run", "--rounds", 999)

    assert done.status == 1
    assert "name 'modle' is not defined" in done.out and "Projected" not in done.out
    again = command("resume", JobRun.objects.get())
    assert again.status == 2 and "is a dry run" in again.err


@pytest.mark.parametrize(
    "flags", ["--detach", "--check", "--output model.safetensors", "--nodes 200 --cpus 9"]
)
def test_what_could_not_work_is_refused(command, write_job, flags):
    assert command("train", write_job(), "--dry-run", *flags.split()).status == 2
    assert not Experiment.objects.exists()


def test_the_projection_by_hand():
    measured = Measured(0, 0, "", 0, 0.5, 2 * 10**8, 10**8, 9.0, 0.25, 30.0, 120.0)
    wanted = Settings(nodes=4, rounds=100, local_steps=100, eval_every=25)
    offer = Offer.model_construct(inet_down_cost=0.01, inet_up_cost=0.02)
    machines = [Priced(offer, 0.36, 0, None, 0)] * 4

    best, worst = (project(measured, wanted, machines, one_link=shared) for shared in (False, True))

    # Each machine: its hours, a 5 GB image, 20 GB down and 10 GB up.
    cost = 4 * (0.624 + 0.05 + 0.2 + 0.2)
    assert dataclasses.astuple(best) == pytest.approx((60, 0.15, 120 + 6000 + 4 * 30, cost))
    assert (worst.round_seconds, worst.transfer_share) == pytest.approx((87, 36 / 87))
