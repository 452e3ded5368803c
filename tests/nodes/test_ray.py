import json
import os
import shutil
import socket
import sys

import psutil
import pytest

from scheduler_app import actions
from scheduler_app.errors import BadInput
from scheduler_app.models import Coordinator, Experiment, State, Worker
from scheduler_app.nodes.ray.machine import Needs
from scheduler_app.spec.plan import make_plan
from tests.ray_cluster import kill_all, ray_cluster, with_descendants
from tests.support import PATIENCE, is_alive, until

# Slow enough to leave the cores to Ray, and with a child that would outlive it.
ADDED_TO_JOB = """
import subprocess, time
subprocess.Popen(["sleep", "600"], start_new_session=True)

def after_step():
    time.sleep(0.01)
"""


@pytest.fixture
def cluster():
    if os.environ["DATABASE_URL"]:
        pytest.skip("PostgreSQL cannot be reached from Ray's network namespace")
    with ray_cluster() as cluster:
        yield cluster


@pytest.fixture
def mnist(tmp_path, settings):
    job = shutil.copytree(settings.ROUNDHOUSE_EXAMPLES, tmp_path / "jobs") / "mnist.py"
    job.write_text(job.read_text() + ADDED_TO_JOB)
    return job


@pytest.mark.timeout(400)
def test_a_cluster_trains_mnist_through_the_loss_of_a_node_and_of_the_coordinator(cluster, spawn, mnist):
    """One story, as a cluster takes long to start."""

    def command(*arguments, **env):
        return spawn(*arguments, "--json", env=cluster.env | env, within=cluster.entry)

    def outcome(process, status):
        output, log = process.communicate(timeout=PATIENCE)
        assert process.returncode == status, log
        return json.loads(output)["runs"][0]

    def worker_on(node_id):
        assert train.poll() is None, train.stderr.read()
        return Worker.objects.filter(node_name__contains=f"(ray {node_id})", state=State.RUNNING).first()

    def await_round(survivors):
        done = run.rounds.count()
        until(lambda: run.rounds.filter(number__gt=done, survivors=survivors).exists())

    def our_processes():
        on_nodes = with_descendants([*kept, *added])
        actors = [each for each in on_nodes if each.name().startswith("ray::Roundhouse")]
        ours = with_descendants(actors)
        assert [each.name() for each in ours].count("sleep") == len(actors) > 0
        return ours

    def await_nothing_left(processes):
        until(lambda: not any(is_alive(each.pid) for each in processes))
        until(lambda: set(cluster.ask("actor_states")) == {"DEAD"})

    cluster.start_head()
    kept, doomed = cluster.add_node("aaaaaaaa", gpu=3), cluster.add_node("bbbbbbbb", gpu=5)
    settings = ["--backend", "ray", "--mem", 1.5, "--rounds", 100_000, "--local-steps", 20]
    train = command("train", mnist, *settings)
    too_large = command("train", mnist, *settings, "--gpus", 3, ROUNDHOUSE_RAY_WAIT="0")
    survivor, lost = until(lambda: worker_on("aaaaaaaa")), until(lambda: worker_on("bbbbbbbb"))
    run = survivor.run
    assert (survivor.gpus, lost.gpus) == (["GPU-number-3"], ["GPU-number-5"])
    assert lost.pid in [process.pid for process in with_descendants(doomed)]
    await_round(survivors=2)
    refusal = outcome(too_large, status=1)["message"]
    assert refusal.startswith("No Ray node has 3 CPU, 1.5 GiB, 3 GPU (the most of each: 1 CPU, 2 GiB, 1 GPU)")

    kill_all(doomed)
    await_round(survivors=1)
    waiting = until(run.workers.filter(state=State.BUILDING).last)
    assert (waiting.rank, waiting.message) == (
        lost.rank,
        "Waiting for Ray to find room for 1 CPU, 1.5 GiB, 1 GPU",
    )
    lost.refresh_from_db()
    assert lost.state == State.FAILED
    assert "its Ray node or actor is gone" in lost.message

    added = cluster.add_node("cccccccc", gpu=7)
    assert until(lambda: worker_on("cccccccc")).rank == lost.rank
    await_round(survivors=2)
    assert worker_on("aaaaaaaa") == survivor

    ours = our_processes() + with_descendants([psutil.Process(train.pid)])
    assert survivor.pid in [each.pid for each in ours]
    train.kill()
    await_nothing_left(ours)

    rounds = max(run.rounds.count() + 2, 20)
    resumed = outcome(command("resume", run.label, "--rounds", rounds, "--nodes", 1), status=0)
    assert resumed["result"]["accuracy"] > 0.85
    await_nothing_left([])

    cluster.ask("claim_version", version="2.0.0")
    assert (
        "it runs Ray 2.0.0 on Python 3." in outcome(command("train", mnist, *settings), status=1)["message"]
    )


@pytest.mark.parametrize(
    ("given", "cpus", "gpus"),
    [
        ({}, 1, None),
        ({"gpus": 4}, 4, 4),
        ({"procs": 3}, 3, 0),  # one GPU would not do for three
        ({"gpus": 2, "procs": 1}, 1, 2),
        ({"gpus": 2, "cpus": 12}, 12, 2),
        ({"procs": 2, "cpus": 0.5}, 0.5, 0),
    ],
)
def test_an_actor_reserves_what_all_its_processes_need(db, write_job, given, cpus, gpus):
    (run,) = make_plan(actions.snapshot(write_job()).outline, given | {"backend": "ray", "mem": 2}).runs
    assert Needs.of(run.settings) == Needs(cpus, 2**31, gpus)


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.mark.parametrize(
    ("address", "refusal"),
    [
        (" ", "RAY_ADDRESS is not set"),
        ("local", "RAY_ADDRESS cannot be local"),  # with which Ray would start a cluster
        ("http://127.0.0.1:{port}", "RAY_ADDRESS cannot be http"),
        ("127.0.0.1:port", "RAY_ADDRESS cannot be"),
        ("127.0.0.1:{port}", "Nothing answers at 127.0.0.1:.*refused"),
        ("ray://127.0.0.1:{port}/", "Nothing answers at ray://"),
    ],
)
def test_an_address_without_a_cluster_is_refused(db, write_job, monkeypatch, closed_port, address, refusal):
    monkeypatch.setenv("RAY_ADDRESS", address.format(port=closed_port))
    with pytest.raises(BadInput, match=refusal):
        submit_as_command(write_job())
    assert not Experiment.objects.exists()


def test_a_missing_extra_is_named(db, write_job, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(BadInput, match="needs the extra `ray`"):
        submit_as_command(write_job())


def submit_as_command(job):
    coordinator = Coordinator.for_this_process(takes_queue=False)
    actions.submit(actions.snapshot(job), {"backend": "ray"}, coordinator=coordinator)
