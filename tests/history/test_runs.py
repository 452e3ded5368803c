import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection

from scheduler_app import actions
from scheduler_app.history.runs import MIB, record_finished, unrecorded
from scheduler_app.history.wording import changed_before
from scheduler_app.models import Case, JobRun, Result, State
from tests.dashboard.people import queue
from tests.history.logs import finish, stored_run
from tests.support import need, run_command, run_python, until

pytestmark = pytest.mark.django_db(transaction=True)

STEP = """
import time

def after_step(model):
    time.sleep({seconds})
"""


def results_of(run):
    record_finished(unrecorded())
    return {result.series.metric: result for result in Result.objects.filter(case__run=run)}


def test_a_real_run_records_its_results_with_where_they_came_from(train, tmp_path):
    git = [need("git"), "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run([*git, "init", "-q", "-b", "topic"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "First"], check=True)
    run = train(STEP.format(seconds=0.5), nodes=1)

    results = {result.series.metric: result for result in Result.objects.all()}
    described = {name: (result.series.unit, result.series.better) for name, result in results.items()}
    assert described == {
        "speed": ("samples/s", "higher"),
        "memory": ("MiB", "lower"),
        "cpu_use": ("%", "higher"),
        "eval/accuracy": ("", "higher"),
    }
    assert 0 < results["speed"].value < 32 / 0.5
    assert results["eval/accuracy"].value == run.result["accuracy"]
    case, series = results["speed"].case, results["speed"].series
    assert (case.branch, len(case.environment["commit"])) == ("topic", 40)
    assert case.environment["torch"] == run.environment["torch"]
    assert (series.machine_type, series.device_type) == ("1 node", run.environment["device_name"])


def test_a_job_made_slower_raises_one_alert_and_fails_its_check(write_job, mail_server):
    env = {"ROUNDHOUSE_EMAIL_URL": f"smtp://127.0.0.1:{mail_server.port}", "ROUNDHOUSE_NOTIFY_ON": "FAILED"}
    env["ROUNDHOUSE_NOTIFY_EMAIL"] = "team@example.org"
    flags = ("--nodes", 1, "--rounds", 8, "--local-steps", 1, "--check", "--json")
    # Its steps wait instead of computing, so that other work on this machine hardly changes their length.
    before, after = (
        run_command("train", write_job(STEP.format(seconds=seconds)), *flags, env=env)
        for seconds in (0.7, 1.0)
    )
    assert (before.returncode, json.loads(before.stdout)["regressions"]) == (0, [])
    assert after.returncode == 1
    (regression,) = json.loads(after.stdout)["regressions"]
    assert regression["metric"] == "speed" and "Regression: tiny speed" in after.stderr
    assert Result.objects.alerts().count() == 1
    (mail,) = mail_server.mails
    assert (
        mail["Subject"].endswith(": 1 regression")
        and "<td>speed</td>" in mail.get_body(["html"]).get_content()
    )


def test_check_needs_someone_to_wait(write_job):
    done = run_command("train", write_job(), "--check", "--detach")
    assert done.returncode == 2 and "--check" in done.stderr and not JobRun.objects.exists()


KILLED_AT_THE_FINISH = """
import os, signal, sys
from dashboard.manage import main
import django
django.setup()
from django.db import transaction
from scheduler_app.models import JobRun

let_go = JobRun.let_go
def let_go_and_die(*arguments):
    let_go(*arguments)
    transaction.on_commit(lambda: os.kill(os.getpid(), signal.SIGKILL))
JobRun.let_go = let_go_and_die
from scheduler_app.history import runs
runs.record_finished = lambda runs: None  # so that no chore slips in before the signal
main()
"""


def test_results_are_recorded_once_after_a_coordinator_is_killed_at_the_finish(write_job, spawn):
    killed = run_python("-c", KILLED_AT_THE_FINISH, "train", write_job(), "--nodes=1", "--rounds=2")
    assert killed.returncode == -signal.SIGKILL
    assert JobRun.objects.get().state == State.FINISHED and not Case.objects.exists()
    spawn("scheduler")
    until(Case.objects.exists)
    record_finished(JobRun.objects.all())
    assert Result.objects.filter(series__metric="speed").count() == 1


def test_rivals_record_each_run_once(write_job):
    for _ in range(5):
        stored_run(write_job())

    def record(_):
        record_finished(unrecorded())
        connection.close()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(record, range(4)))
    assert (Case.objects.count(), Result.objects.count()) == (5, 5)


def test_speed_leaves_out_the_warm_up_and_a_hiccup(write_job):
    def speed(rounds, **settings):
        return results_of(finish(queue(write_job(), **settings).runs.get(), rounds=rounds))["speed"].value

    assert speed([50, 2]) == speed([2]) == speed([50, 2, 40, 2]) == speed([50, 9, 2], profile=True) == 500


def test_a_run_too_short_to_time_raises_no_alert(write_job):
    for seconds in (0.002, 0.008):
        result = results_of(finish(queue(write_job()).runs.get(), rounds=[seconds] * 3))["speed"]
    assert result.comparisons["mean"]["change"] == -0.75 and not result.verdict


def test_a_run_without_samples_from_its_training_records_no_memory(write_job):
    run = finish(queue(write_job()).runs.get(), samples=[(-5, {"rss": MIB, "cpu": 1.0})])
    assert results_of(run).keys() == {"speed"}


def test_a_gpu_run_records_both_memories_its_cost_and_its_largest_batch(write_job):
    def usage(mib, percent):
        return {"rss": 10 * MIB, "cpu": 1.5, "gpus": [{"process_memory": mib * MIB, "utilization": percent}]}

    run = queue(write_job()).runs.get()
    run.cost_usd = 0.25
    gpu = {"device": "cuda", "device_name": "RTX 4090", "cuda": "12.8", "cudnn": "91002", "max_batch": 96}
    samples = [(1, usage(700, 80)), (2, usage(500, 90))]
    results = results_of(finish(run, samples=samples, result={"loss": "NaN", "size": 3.0}, **gpu))
    assert {name: result.value for name, result in results.items()} == {
        **{"speed": 100, "memory": 700, "host_memory": 10, "cpu_use": 150, "gpu_use": 85},
        **{"max_batch": 96, "cost": 0.25, "eval/loss": None, "eval/size": 3},
    }
    assert results["eval/loss"].verdict == "failed"
    assert results["speed"].series.hardware == "2 nodes, 2 GPUs, RTX 4090"
    assert results["speed"].case.environment.items() >= {"cuda": "12.8", "cudnn": "91002"}.items()


@pytest.mark.parametrize(
    ("settings", "shared"),
    [
        (
            {"name": "renamed", "profile": True, "find_max_batch": True, "outer_lr": 0.1},
            {"speed", "eval/accuracy"},
        ),
        ({"lr": 0.5}, {"speed"}),
        ({"rounds": 20}, {"speed"}),
        ({"loader_workers": 2}, {"eval/accuracy"}),
        ({"batch_size": 8}, set()),
        ({"params": {"hidden": 64}}, set()),
        ({"nodes": 1}, set()),
        ({"project": "other"}, set()),
    ],
)
def test_a_series_is_split_only_by_what_affects_its_metric(write_job, settings, shared):
    first, second = (
        results_of(finish(queue(write_job(), **given).runs.get(), result={"accuracy": 0.9}))
        for given in ({}, settings)
    )
    assert {name for name in first if first[name].series == second[name].series} == shared


def test_new_code_and_a_new_torch_stay_in_the_series_and_are_named(write_job):
    stored_run(write_job(), 100)
    speed = results_of(finish(queue(write_job("# edited")).runs.get(), 70, torch="2.9.0"))["speed"]
    assert speed.verdict == "regression"
    code, torch = changed_before(speed)
    assert code.startswith("code ") and torch == "torch 2.8.0 → 2.9.0"


def test_an_extended_run_is_recorded_again_and_results_outlive_their_run(write_job):
    run = stored_run(write_job())
    results_of(run)
    results_of(finish(run))
    actions.delete(run.experiment)
    assert [(result.case.name, result.case.get_absolute_url()) for result in Result.objects.all()] == [
        (run.label, "")
    ] * 2
