"""Real training on the stand-in's machines."""

import json
import re
import subprocess

import pytest

from scheduler_app import actions
from scheduler_app.backends.cloud import stragglers, watch
from scheduler_app.backends.cloud.budget import advised_total, headroom
from scheduler_app.backends.cloud.vast.standin import Fault
from scheduler_app.models import Experiment, JobRun, Rental, Round
from scheduler_app.reports.money.costs import experiment_cost
from tests.support import PATIENCE, files_holding, until
from tests.training import errors, in_background, resume, source, tools
from tests.vast import RENTING, lose_one_to_a_higher_bid, paused_job

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.timeout(600)]


def test_rent_three_lose_one_replace_it_and_leave_nothing(vast, spawn, write_job, tmp_path):
    stranger = vast.rent_by_hand("someone-elses")
    flags = "--backend vast --gpu-type RTX_4090 --nodes 3 --max-price $0.40 --budget 20 --interruptible"
    with (tmp_path / "log").open("w") as log:
        job, model = write_job(paused_job(tmp_path)), tmp_path / "model.safetensors"
        train = spawn(
            "train", job, *flags.split(), "--local-steps", 2, "--json", "--output", model, stderr=log
        )
        lose_one_to_a_higher_bid(vast, tmp_path)
        printed, _ = train.communicate(timeout=PATIENCE)
    said = (tmp_path / "log").read_text()

    assert train.returncode == 0, said
    [run] = json.loads(printed)["runs"]
    assert min(merged["survivors"] for merged in run["rounds"]) < run["rounds"][-1]["survivors"] == 3
    assert re.search(
        r"Renting 3 machines.* an hour.*must stay on.*Rented.*was outbid.*Rented", said, re.DOTALL
    )
    assert model.exists() and "still be billing" not in said
    assert vast.instances == [stranger] and len(vast.history) == 5
    assert vast.spent() <= run["cost_usd"] <= 1.5 * vast.spent()
    noted = list(JobRun.objects.get().rounds.values_list("last_step", "cost_usd"))
    assert [step for step, _ in noted] == list(range(2, 2 * len(noted) + 1, 2))
    assert 0 < noted[0][1] < noted[-1][1] <= run["cost_usd"] and "Lost to faults" in said
    assert files_holding(vast.key) == [] and vast.key not in said + printed
    assert vast.key not in repr(list(vast.requests))


def test_a_set_stops_within_its_shared_budget_and_resumes_with_a_higher_one(start_vast, write_job):
    vast = start_vast(price_factor=200)
    given = RENTING | {
        "nodes": 1,
        "rounds": 10**6,
        "local_steps": 1,
        "sweep": {"seed": [0, 1]},
        "budget": 1000,
    }
    with in_background(write_job(), **given) as run:
        # Starting takes as long as it takes, so the budget is set once training is under way.
        until(Round.objects.exists)
        experiment = run.experiment
        assert experiment_cost(experiment).projected > 0
        budget = 1000 - headroom(experiment.pk) + 0.01
        Experiment.objects.update(settings=experiment.settings | {"budget": budget})

    first, second = experiment.runs.all()
    assert (first.reason, second.reason) == ("budget", "budget") and float(advised_total([first])) > budget
    assert first.checkpoints[0]["rounds"] == first.rounds_done > 0 == second.rounds_done
    assert not vast.instances and len(vast.history) == 1
    assert vast.spent() <= first.cost_usd <= budget

    resumed = resume(first, budget="$1000", rounds=first.rounds_done + 2)
    assert (resumed.state, resumed.rounds_done) == ("FINISHED", first.rounds_done + 2)
    assert resumed.cost_usd > first.cost_usd and not vast.instances


def test_a_dry_run_rents_one_machine_releases_it_and_prices_them_all(vast, spawn, write_job, tmp_path):
    (tokens := tmp_path / "tokens.bin").write_bytes(bytes(10**7))
    job = write_job("import os; assert os.path.getsize('tokens.bin') == 10**7")
    flags = "--backend vast --gpu-type RTX_4090 --nodes 3 --budget 20 --rounds 100000000 --dry-run --json"
    train = spawn("train", job, "--data", tokens, *flags.split(), stderr=subprocess.PIPE)
    printed, said = train.communicate(timeout=PATIENCE)

    assert train.returncode == 0, said
    print(said)
    assert (len(vast.history), vast.instances) == (1, [])
    figures = json.loads(printed)["dry_run"]
    assert figures["best"]["cost_usd"] > 20
    assert figures["measured"]["data_bytes"] == 10**7 and "Sending data:" in said
    assert "Goes as data: tokens.bin (9.5MB)" in said
    assert figures["worst"]["data_seconds"] == figures["measured"]["data_seconds"] > 0  # it goes up once
    assert "The budget is too low" in said and "The same loss on other machines" in said
    [pair] = [
        option for option in figures["options"] if (option["gpu_name"], option["nodes"]) == ("RTX 5090", 2)
    ]
    assert "--backend vast" in pair["command"] and "--rounds" not in pair["command"]
    assert re.search(r"--gpu-type RTX_5090 .*--nodes 2 .*--steps \d+", pair["command"])


def test_a_scripts_dry_run_prices_its_epochs_on_other_machines(vast, spawn):
    flags = "--backend vast --gpu-type RTX_4090 --nodes 2 --budget 20 --dry-run --json -- --epochs 10000"
    run = spawn("run", "plain_loop", *flags.split(), stderr=subprocess.PIPE)
    printed, said = run.communicate(timeout=PATIENCE)

    assert run.returncode == 0, said
    print(said)
    assert (len(vast.history), vast.instances) == (1, [])
    figures = json.loads(printed)["dry_run"]
    assert figures["steps_on_one_worker"] == 640_000 and "320,000 steps on 2 workers" in said
    options = {
        option["nodes"]: option
        for option in figures["options"]
        if option["gpu_name"] == "RTX 4090" and option["machines"] == option["nodes"]
    }
    assert options[2]["seconds"] < options[1]["seconds"]
    assert re.search(r" run plain_loop .*--nodes 1 .*-- --epochs 10000$", options[1]["command"])
    assert options[2]["script_length"].endswith("× its epochs") and not options[1]["script_length"]
    assert not any("--steps" in option["command"] for option in figures["options"])


def test_a_machine_whose_gpu_fails_and_one_that_is_slow_are_replaced_and_avoided(
    vast, write_job, tmp_path, monkeypatch
):
    code = """
        def after_step():
            if once():
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
            time.sleep(0.6 / float(os.environ["STANDIN_GPU_SPEED"]))
    """
    monkeypatch.setattr(stragglers, "WINDOW_SECONDS", 0)
    monkeypatch.setattr(watch, "STRAGGLER_SECONDS", 5)
    given = RENTING | {"nodes": 2, "rounds": 10**6, "local_steps": 2, "overlap": "off"}
    vast.before = lambda request: len(vast.history) == 2 and vast.faults.arm(Fault.SLOW_GPU)
    with in_background(write_job(source(tools(tmp_path), code)), **given) as run:
        until(lambda: len(vast.history) == 4, timeout=2 * PATIENCE)
        actions.stop(run.experiment.runs.all())

    failed, slow = Rental.objects.filter(blamed=True)
    assert "its GPU failed" in failed.reason and "uncorrectable ECC" in failed.reason
    assert slow.instance_id == vast.history[2].id and "far slower than its like: its steps" in slow.reason
    assert len({instance.offer["machine_id"] for instance in vast.history}) == 4 and not vast.instances


def test_a_live_run_grows_and_shrinks_and_gives_up_only_the_machine_that_it_lost(vast, write_job):
    job = write_job("import time\ndef after_step(): time.sleep(0.2)")
    with in_background(job, **RENTING | {"nodes": 1, "rounds": 10**6, "local_steps": 1}) as run:
        runs = run.experiment.runs.all()
        until(run.rounds.exists)
        actions.steer(runs, {"nodes": 2})
        until(run.rounds.filter(survivors=2).exists)
        actions.steer(runs, {"nodes": 1})
        until(Rental.objects.filter(phase="GONE").exists)
        until(run.rounds.filter(number__gt=run.rounds.count(), workers=1).exists)

        first, second = Rental.objects.all()
        assert (first.phase, second.reason) == ("READY", "the run has fewer workers now")
        assert [instance.id for instance in vast.instances] == [first.instance_id] and not second.blamed
        actions.stop(runs)

    assert (len(vast.history), vast.instances, run.workers.count(), errors(run)) == (2, [], 2, [])
