import json
import os
import shutil
import socket
import sys
from contextlib import nullcontext

import psutil
import pytest
from django.utils import timezone

from scheduler_app import actions
from scheduler_app.backends.ray.machine import Cluster, Needs
from scheduler_app.errors import BadInput, NodeError
from scheduler_app.models import Coordinator, Experiment, State, Worker
from scheduler_app.spec.plan import make_plan
from tests.ray_cluster import kill_all, ray_cluster, with_descendants
from tests.runner.test_recovery import freeze_outside_a_transaction
from tests.support import PATIENCE, ROOT, is_alive, until

# Slow enough to leave the cores to Ray, and with a child that would outlive it.
ADDED_TO_JOB = """
import subprocess, time
subprocess.Popen(["sleep", "600"], start_new_session=True)

def after_step():
    time.sleep(0.01)
"""
# All of Ray that a driver uses until it has connected. A real head cannot be made to fail on cue.
FAILING_RAY = """
import pathlib, sys, types

remote = lambda **options: lambda actor: actor
cluster_resources = dict
util = types.SimpleNamespace(list_named_actors=list)
GetTimeoutError = RayActorError = RayTaskError = TimeoutError
sys.modules["ray.exceptions"] = sys.modules[__name__]

def init(address, **options):
    if failure := min(pathlib.Path(__file__).parent.glob("failure-*"), default=None):
        text = failure.read_text()
        failure.unlink()
        raise ConnectionAbortedError(text)
"""
SERVER_DIED = """Initialization failure from server:
Traceback (most recent call last):
  File "ray/util/client/server/proxier.py", in Datapath
RuntimeError: Starting Ray client server failed."""


@pytest.fixture
def cluster():
    if os.environ["DATABASE_URL"]:
        pytest.skip("PostgreSQL cannot be reached from Ray's network namespace")
    with ray_cluster() as cluster:
        yield cluster


@pytest.fixture
def mnist(tmp_path):
    job = shutil.copytree(ROOT / "jobs", tmp_path / "jobs") / "mnist.py"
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
        actors = [process for process in on_nodes if process.name().startswith("ray::Roundhouse")]
        ours = with_descendants(actors)
        assert [process.name() for process in ours].count("sleep") == len(actors) > 0
        return ours

    def await_nothing_left(processes):
        until(lambda: not any(is_alive(process.pid) for process in processes))
        until(lambda: set(cluster.ask("actor_states")) == {"DEAD"})

    cluster.start_head()
    kept, doomed = cluster.add_node("aaaaaaaa", gpu=3), cluster.add_node("bbbbbbbb", gpu=5)
    settings = ["--backend", "ray", "--mem", 1.5, "--rounds", 100_000, "--local-steps", 20]
    train = command("train", mnist, *settings, ROUNDHOUSE_LINK_TIMEOUT=str(10 * PATIENCE))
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

    # Frozen, it fills the cluster, and its successor must make room.
    in_the_way, newest = our_processes(), run.workers.latest("pk")
    assert survivor.pid in [process.pid for process in in_the_way]
    freeze_outside_a_transaction(train)
    Coordinator.objects.update(lease_until=timezone.now())
    heir = command("resume", run.label, "--nodes", 1)
    until(run.workers.filter(pk__gt=newest.pk, state=State.RUNNING).exists)
    until(lambda: not any(is_alive(process.pid) for process in in_the_way))

    ours = our_processes() + with_descendants([psutil.Process(command.pid) for command in (train, heir)])
    train.kill()
    heir.kill()
    await_nothing_left(ours)

    rounds = max(run.rounds.count() + 2, 20)
    resumed = outcome(command("resume", run.label, "--rounds", rounds), status=0)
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


@pytest.mark.parametrize(
    ("failures", "left", "refusal"),
    [
        ([SERVER_DIED] * 2, 0, None),
        ([SERVER_DIED] * 4, 1, "from server: Starting Ray client server failed"),
        (["The token is wrong"] * 2, 1, "The token is wrong"),
    ],
)
async def test_only_a_client_server_that_died_is_tried_again(tmp_path, monkeypatch, failures, left, refusal):
    (tmp_path / "ray.py").write_text(FAILING_RAY)
    for number, failure in enumerate(failures):
        (tmp_path / f"failure-{number}").write_text(failure)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    cluster = Cluster("tests", attempt=1)
    with socket.create_server(("127.0.0.1", 0)) as head:
        monkeypatch.setenv("RAY_ADDRESS", f"ray://127.0.0.1:{head.getsockname()[1]}")
        with pytest.raises(NodeError, match=refusal) if refusal else nullcontext():
            (await cluster.open_stream()).abandon()
        await cluster.close()
    assert (cluster.was_reached, len(list(tmp_path.glob("failure-*")))) == (not refusal, left)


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
