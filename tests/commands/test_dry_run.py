import dataclasses

import pytest

from scheduler_app.backends.cloud.provider import Offer
from scheduler_app.history.runs import unrecorded
from scheduler_app.models import Ending, Experiment, JobRun
from scheduler_app.models.history import Case
from scheduler_app.reports.money.projection import Measured, measure, project, recommend, saved_by_downloading
from scheduler_app.spec.settings import Settings
from tests.training import fresh_model, functions_of

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_few_steps_of_the_first_run_are_measured_and_stay_out_of_the_history(command, write_job):
    flags = "--dry-run --json --nodes 3 --rounds 900 --local-steps 400 --sweep hidden=5000,7 --compress int8"
    done = command("train", write_job(), *flags.split())

    count = sum(weight.numel() for weight in functions_of()["make_model"](hidden=5000).parameters())
    assert count != sum(weight.numel() for weight in fresh_model(functions_of()).parameters())
    measured, best = done.document["dry_run"]["measured"], done.document["dry_run"]["best"]
    assert (done.status, measured["parameters"], best["cost_usd"]) == (0, count, None)
    assert count < measured["pushed_bytes"] == measured["pulled_bytes"] < 2 * count
    assert measured["peak_memory_bytes"] > 50 << 20
    assert best["seconds"] > 900 * 400 * measured["step_seconds"] > 0
    assert [(merged.workers, merged.steps) for merged in JobRun.objects.get().rounds.all()] == [(1, 5)] * 3
    for words in ("900 rounds on 3 workers", "Transfer share:", "first of the set's 2 runs"):
        assert words in done.err
    assert not (Case.objects.exists() or unrecorded().exists() or Ending.objects.exists())

    # As if each update had arrived together with the word that its weights had landed.
    run = JobRun.objects.get()
    run.rounds.update(train_seconds=0, transfer_seconds=3)
    run.events.filter(kind="train").update(data={"seconds": 1})
    assert (measure(run).step_seconds, measure(run).transfer_seconds) == (0.2, 2)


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


MEASURED = Measured(0, 8 * 10**8, "", 0, 0.5, 2 * 10**8, 10**8, 9.0, 0.25, 30.0, 120.0, push_share=2 / 3)
WANTED = {"nodes": 4, "rounds": 100, "local_steps": 100, "eval_every": 25, "compress": "int8"}


def test_the_projection_by_hand():
    blank = dict.fromkeys(field.name for field in dataclasses.fields(Offer))
    machines = [Offer(**blank | {"hourly": 0.36, "down_price": 0.01, "up_price": 0.02})] * 4

    best, worst = (project(MEASURED, Settings(**WANTED), machines, one_link=flag) for flag in (False, True))

    # Each of 4 evaluations takes 30 s, after 24 s for the exact weights.
    assert best.spent == pytest.approx({"train": 5000, "evaluate": 216, "transfer": 900, "merge": 100})
    assert (best.round_seconds, best.transfer_share, best.seconds) == pytest.approx((60, 0.15, 6336))
    # Each machine: its hours, a 5 GB image, 20 GB down and 10 GB up.
    assert best.cost_usd == pytest.approx(4 * (0.6336 + 0.05 + 0.2 + 0.2))
    assert (worst.round_seconds, worst.transfer_share) == pytest.approx((87, 36 / 87))


def test_data_is_counted_for_each_machine_and_a_download_advised_where_it_is_faster():
    blank = dict.fromkeys(field.name for field in dataclasses.fields(Offer))
    prices = {"hourly": 0.36, "down_price": 0.01, "up_price": 0.02}
    fast, slow = ([Offer(**blank | prices | {"down_speed": speed})] * 4 for speed in (1000, 50))
    measured = dataclasses.replace(MEASURED, data_bytes=20 * 10**9, data_seconds=1600.0)

    without, with_data = (
        project(measurement, Settings(**WANTED), fast, one_link=True) for measurement in (MEASURED, measured)
    )

    assert with_data.seconds - without.seconds == pytest.approx(4 * 1600)
    assert with_data.cost_usd - without.cost_usd == pytest.approx(4 * (0.64 + 0.2))
    assert saved_by_downloading(measured, with_data, fast) == pytest.approx(6400 - 320)
    assert saved_by_downloading(measured, with_data, slow) == 0


def test_overlap_hides_all_but_the_last_exchange_unless_a_direction_is_slower_than_the_round():
    hidden, short = (
        project(MEASURED, Settings(**WANTED | {"local_steps": steps}, overlap="on"), [], one_link=True)
        for steps in (100, 40)
    )

    # Three evaluations stop one worker of four, and the last stops all.
    assert hidden.spent == pytest.approx({"train": 5000, "evaluate": 22.5 + 54, "transfer": 12, "merge": 1})
    assert (short.round_seconds, short.spent["transfer"]) == pytest.approx((24, 99 * 4 + 12))


@pytest.mark.parametrize(
    ("given", "changes"),
    [
        ({"overlap": "on"}, None),
        ({"overlap": "off"}, {"overlap": "on"}),
        ({"overlap": "on", "local_steps": 10}, {"steps": 1000, "local_steps": None}),
    ],
)
def test_the_fewest_changes_that_help_are_recommended(given, changes):
    assert (recommend(MEASURED, Settings(**WANTED | given)) or [None])[0] == changes
