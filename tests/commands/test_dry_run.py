import dataclasses

import pytest

from scheduler_app.backends.cloud.provider import Offer
from scheduler_app.history.runs import unrecorded
from scheduler_app.models import Ending, Experiment, JobRun, Rental
from scheduler_app.models.history import Case
from scheduler_app.reports.money.projection import (
    Measured,
    downloaded_bytes,
    measure,
    project,
    recommend,
    saved_by_downloading,
)
from scheduler_app.spec.settings import Settings
from tests.reports.stored import store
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
        ({"overlap": "on", "nodes": 1}, None),
        ({"overlap": "off", "nodes": 1}, {"overlap": "on"}),
        ({"overlap": "on", "local_steps": 10, "compress": "int4"}, {"steps": 1000, "local_steps": None}),
        # These rounds hide the link already, but shorter ones train better, and int4 halves them again.
        ({"overlap": "on"}, {"steps": 10_000, "local_steps": None, "compress": "int4"}),
    ],
)
def test_the_fewest_changes_that_help_are_recommended(given, changes):
    assert (recommend(MEASURED, Settings(**WANTED | given), []) or [None])[0] == changes


def test_merging_on_a_node_by_hand():
    # Of 714 Mbit/s, 500 are reached within a country. The home line has 100 down and 20 up.
    facts = {"country": "US", "down_speed": 500 / 0.7, "up_speed": 500 / 0.7, "hourly": 0.36}
    machines = [
        dataclasses.replace(Offer.unknown(id, ""), **facts, down_price=price, up_price=price)
        for id, price in enumerate((0.001, 0.01, 0.01, 0.01))
    ]
    update = 63 * 10**6
    measured = Measured(0, 496 * 10**6, "", 0, 0.3, update, update, 30.24, 0.0, 0.0, 0.0, push_share=5 / 6)
    given = {"backend": "vast", "budget": 9, "nodes": 4, "steps": 12_000, "local_steps": None}
    wanted = Settings(**given, compress="int4", overlap="on", strategy="diloco")

    on_node, at_home = (
        project(measured, wanted.model_copy(update={"merge_on": place}), machines, one_link=True)
        for place in ("auto", "coordinator")
    )

    assert (on_node.merges_on_node, on_node.round_steps) == (True, 16)
    assert (at_home.merges_on_node, at_home.round_steps) == (False, 370)
    assert on_node.speed_up > 1.5 * at_home.speed_up
    # An hour, the last update, and 992 MB of checkpoint.
    assert on_node.seconds == pytest.approx(3600 + 3.024 + 79.36)
    # 47.25 GB each way for each of three, at both ends. A fifth of the home line's hour is 9 GB.
    assert on_node.traffic_usd == pytest.approx(6 * 47.25 * 0.011 + (9 + 0.992) * 0.001)


def test_a_machine_that_waited_is_not_charged_with_what_earlier_runs_downloaded():
    earlier, tried = store({}), store({})
    machine = {"instance_id": 5, "fed_at": 1, "phase": "GONE", "reason_code": "passed_on"}
    for experiment, gigabytes in ((earlier, 40), (tried, 43), (store({}), 90)):
        run = experiment.runs.get()
        Rental.objects.create(**machine, experiment=experiment, run=run, bytes_down=gigabytes * 10**9)

    assert downloaded_bytes(tried.runs.get()) == 3 * 10**9
