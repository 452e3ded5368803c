import os

import pytest

from scheduler_app.backends.local import local_facts
from scheduler_app.reports.ray_train import train_runs
from scheduler_app.worker import gpus, resources
from tests.support import until
from tests.training import in_background, journal, source, tools, warnings

NVIDIA_SMI = """#!/bin/sh
case "$1" in
--query-gpu=index,uuid,name,pci.bus_id,utilization.gpu,memory.used,memory.total,power.draw,power.limit,temperature.gpu)
  echo "0, GPU-aaaa, NVIDIA GeForce RTX 4090, 00000000:01:00.0, 97, 20480, 24564, 412.53, 450.00, 71"
  echo "1, GPU-bbbb, NVIDIA H100 80GB HBM3, 00000000:02:00.0, [N/A], 0, 81559, [N/A], [Not Supported], 30";;
--query-compute-apps=gpu_uuid,pid,used_memory)
  echo "GPU-aaaa, 4242, 20000"
  echo "GPU-aaaa, 7, [N/A]";;
*) echo "Field is not a valid field to query."; exit 2;;
esac
"""


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    path = tmp_path / "bin" / "nvidia-smi"
    path.parent.mkdir()
    path.write_text(NVIDIA_SMI)
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    local_facts.cache_clear()
    yield path
    local_facts.cache_clear()


def test_nvidia_smi_is_read_with_its_gaps(nvidia_smi, monkeypatch):
    busy, odd = gpus.read_gpus([4242, 7])

    assert (busy["name"], busy["bus_id"], busy["utilization"]) == (
        "NVIDIA GeForce RTX 4090",
        "00000000:01:00.0",
        97,
    )
    assert (busy["memory_total"], busy["process_memory"], busy["power"]) == (24564 << 20, 20000 << 20, 412.53)
    assert [odd[key] for key in ("utilization", "power", "power_limit", "process_memory")] == [None] * 4
    for visible, expected in (("1", ["GPU-bbbb"]), ("GPU-aa", ["GPU-aaaa"]), ("", [])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert [gpu["uuid"] for gpu in gpus.usable_gpus()] == expected


@pytest.mark.parametrize(
    "script", ["exec sleep 600", "echo 'NVIDIA-SMI has failed because, well, no driver'; exit 9"]
)
def test_an_nvidia_smi_that_hangs_or_fails_means_no_figures(nvidia_smi, monkeypatch, script):
    nvidia_smi.write_text(f"#!/bin/sh\n{script}")
    monkeypatch.setattr(gpus, "PATIENCE", 0.2)

    assert gpus.read_gpus() == []
    until(lambda: all(process.poll() is not None for process in gpus._hung))


@pytest.mark.parametrize(
    "files",
    [
        {
            "cpu.max": "50000 100000",
            "memory.max": "1000",
            "memory.current": "700",
            "memory.stat": "inactive_file 100",
        },
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000",
            "memory/memory.usage_in_bytes": "600",
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_containers_limits_count_instead_of_the_hosts(tmp_path, monkeypatch, files):
    monkeypatch.setattr(resources, "CGROUP", tmp_path)
    assert resources.cpus() >= 1
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)

    assert (resources.cpus(), resources.memory()) == (0.5, (1000, 400))


def test_a_worker_gets_one_gpu_and_samples_only_that(nvidia_smi, transactional_db, write_job, tmp_path):
    code = """
        def lr_scale(progress):
            note(visible=os.environ["CUDA_VISIBLE_DEVICES"])
            while not (SCRATCH / "go").exists():
                pass
            return 1
    """
    with in_background(write_job(source(tools(tmp_path), code)), nodes=1, rounds=1, local_steps=1) as run:
        until(lambda: journal(tmp_path))
        usage = until(lambda: run.samples.filter(usage__cpu__gt=0, usage__rss__gt=100 << 20).last()).usage
        (tmp_path / "go").touch()

    assert journal(tmp_path) == [{"visible": "GPU-aaaa"}]
    assert [(gpu["uuid"], gpu["temperature"]) for gpu in usage["gpus"]] == [("GPU-aaaa", 71)]
    assert len(usage["per_core"]) == os.cpu_count()
    assert "cannot use this node's GPU" in warnings(run)[0]


def test_a_worker_with_two_gpus_has_a_sampled_process_on_each(
    nvidia_smi, transactional_db, write_job, tmp_path
):
    code = """
        def lr_scale(progress, rank):
            note(rank=rank, pid=os.getpid(), visible=os.environ["CUDA_VISIBLE_DEVICES"])
            wait_for("go")
            return 1
    """
    job = write_job(source(tools(tmp_path), code))
    with in_background(job, nodes=1, gpus=2, rounds=1, local_steps=1) as run:
        until(
            lambda: (
                len(journal(tmp_path)) == 2
                and run.workers.filter(usage__processes__1__rss__gt=0).exclude(pid=None)
            )
        )
        described = train_runs()["train_runs"][0]["workers"]
        usage = run.workers.get().usage
        (tmp_path / "go").touch()

    assert {entry["visible"] for entry in journal(tmp_path)} == {"GPU-aaaa,GPU-bbbb"}
    pids = {entry["rank"]: entry["pid"] for entry in journal(tmp_path)}
    assert {each["local_rank"]: each["pid"] for each in described} == pids
    assert [(each["gpu_ids"], each["gpus"][0]["uuid"]) for each in described] == [
        ([0], "GPU-aaaa"),
        ([1], "GPU-bbbb"),
    ]
    assert usage["rss"] == sum(each["rss"] for each in usage["processes"])


def test_a_systemd_units_memory_limit_is_seen(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/system.slice/roundhouse.service\n")
    (tmp_path / "system.slice/roundhouse.service").mkdir(parents=True)
    (tmp_path / "system.slice/memory.max").write_text("3000000\n")
    (tmp_path / "system.slice/roundhouse.service/memory.max").write_text("max\n")
    monkeypatch.setattr(resources, "CGROUP", tmp_path)
    monkeypatch.setattr(resources, "OWN_GROUPS", tmp_path / "own")

    assert resources.memory()[0] == 3_000_000
