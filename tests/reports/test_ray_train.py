import pytest

from scheduler_app.engine.machines import Gpu, Usage
from scheduler_app.models import Node, Reason, State
from scheduler_app.reports.exports.ray_train import train_runs
from tests.dashboard.people import queue

pytestmark = pytest.mark.django_db
MB = 1 << 20


@pytest.mark.parametrize(
    ("state", "reason", "status"),
    [
        (State.PENDING, "", "RUNNING"),
        (State.RUNNING, "", "RUNNING"),
        (State.FINISHED, "", "FINISHED"),
        (State.FAILED, Reason.JOB_ERROR, "ERRORED"),
        (State.FAILED, Reason.DIVERGED, "ERRORED"),
        (State.FAILED, Reason.NODES_LOST, "ABORTED"),
        (State.KILLED, "", "ABORTED"),
    ],
)
def test_states_become_rays_statuses(write_job, state, reason, status):
    queue(write_job()).runs.get().change_state(state, "x" * 60_000 + "ValueError", reason)
    (run,) = train_runs()["train_runs"]
    assert run["run_status"] == status
    assert (run["end_time_ms"] is None) == (status == "RUNNING")
    assert len(run["status_detail"]) == 50_000 and run["status_detail"].endswith("ValueError")


def test_each_rank_is_its_latest_worker_with_its_own_gpu(write_job):
    run = queue(write_job(), cpus=0.25).runs.get()
    run.change_state(State.RUNNING)
    box = Node.objects.create(name="box", ssh="ssh -p 2222 root@127.0.0.2")
    gpu = Gpu(index=3, uuid="GPU-3", name="A100", memory_used=512 * MB, process_memory=256 * MB)
    usage = Usage(cpu=1.5, rss=10, vms=20, cpus=4, memory_total=1000, memory_free=250, gpus=[gpu])
    run.workers.create(rank=1, node=box, node_name="box", pid=11, state=State.FAILED)
    run.workers.create(rank=2, node_name="gone", state=State.FAILED, usage=usage.model_dump())
    run.workers.create(rank=0, node=box, node_name="box", pid=10)
    run.workers.create(rank=1, node=box, node_name="box", pid=12, gpus=["GPU-3"], usage=usage.model_dump())

    workers = train_runs()["train_runs"][0]["workers"]
    keys = ("world_rank", "local_rank", "node_rank", "pid", "status", "gpu_ids", "node_ip")
    assert [tuple(worker[key] for key in keys) for worker in workers] == [
        (0, 0, 0, 10, "ALIVE", [], "127.0.0.2"),
        (1, 1, 0, 12, "ALIVE", [3], "127.0.0.2"),
        (2, 0, 1, 0, "DEAD", [], ""),
    ]
    assert workers[1]["resources"] == {"CPU": 0.25, "GPU": 1}
    assert workers[1]["processStats"]["cpuPercent"] == 150
    assert workers[1]["processStats"]["mem"] == [1000, 250, 75]
    assert workers[1]["gpus"][0]["memoryUsed"] == 512
    assert workers[1]["gpus"][0]["processInfo"] == {"pid": 12, "gpuMemoryUsage": 256}
    assert (workers[2]["processStats"], workers[2]["gpus"]) == (None, [])


def test_runs_come_newest_first_in_two_queries(write_job, django_assert_num_queries):
    experiment = queue(write_job(), sweep={"seed": [1, 2, 3, 4]})
    with django_assert_num_queries(2):
        runs = train_runs(offset=1, limit=2)["train_runs"]
    assert [run["id"] for run in runs] == [f"{experiment}.3", f"{experiment}.2"]
