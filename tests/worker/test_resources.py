import os
from contextlib import nullcontext

import pytest

from scheduler_app.backends.local import local_facts
from scheduler_app.reports.exports.ray_train import train_runs
from scheduler_app.worker import gpus, resources
from scheduler_app.worker.node import torch_limits
from scheduler_app.worker.node.environment import BuildFailed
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
--query-gpu=driver_version) echo "$DRIVER";;
--query-gpu=compute_cap) printf '%s\\n' $CAPABILITIES;;
-L)
  echo "GPU 0: NVIDIA GeForce RTX 4090 (UUID: GPU-aaaa)"
  echo "GPU 1: NVIDIA H100 80GB HBM3 (UUID: GPU-bbbb)"
  echo "  MIG 1g.10gb     Device  0: (UUID: MIG-cccc)"
  echo "  MIG 3g.40gb     Device  1: (UUID: MIG-dddd)";;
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
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    for visible, expected in (("1", ["GPU-bbbb"]), ("GPU-aa", ["GPU-aaaa"]), ("", [])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert [gpu["uuid"] for gpu in gpus.usable_gpus()] == expected


def test_a_slow_nvidia_smi_is_waited_for_when_the_gpus_are_counted(nvidia_smi, monkeypatch):
    nvidia_smi.write_text(NVIDIA_SMI.replace("case", "sleep 0.1; case", 1))
    monkeypatch.setattr(gpus, "PATIENCE", 0.01)
    assert len(resources.machine_facts()["gpus"]) == 2


def test_a_mig_slice_is_a_gpu(nvidia_smi, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-dddd")
    [gpu] = gpus.usable_gpus()
    assert (gpu["uuid"], gpu["name"]) == ("MIG-dddd", "NVIDIA H100 80GB HBM3 MIG 3g.40gb")


def test_gpus_are_shown_by_nvidia_smis_numbers_where_they_have_one(nvidia_smi):
    by_number = {"CUDA_VISIBLE_DEVICES": "1,0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert gpus.visible_devices(["GPU-bbbb", "GPU-aaaa"]) == by_number
    assert gpus.visible_devices(["MIG-dddd"]) == {"CUDA_VISIBLE_DEVICES": "MIG-dddd"}
    assert gpus.visible_devices([]) == {"CUDA_VISIBLE_DEVICES": ""}


def test_a_visible_index_means_cudas_order_where_gpus_differ(nvidia_smi, monkeypatch, tmp_path):
    h100 = f"GPU-{'b' * 8}-bbbb-bbbb-bbbb-{'b' * 12}"
    nvidia_smi.write_text(NVIDIA_SMI.replace("GPU-bbbb", h100))
    (tmp_path / "sitecustomize.py").write_text("""
import ctypes
class Driver:
    def __init__(self, name): pass
    def cuInit(self, flags): return 0
    def cuDeviceGetCount(self, count): count._obj.value = 1; return 0
    def cuDeviceGetUuid(self, uuid, device): uuid.raw = bytes([0xBB] * 16); return 0
ctypes.CDLL = Driver
""")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    assert [gpu["uuid"] for gpu in gpus.usable_gpus()] == [h100]


@pytest.mark.parametrize(
    ("has", "driver", "capabilities", "limits"),
    [
        (None, "580.65.06", "8.9", []),
        (None, "570.133.20", "8.9", ["torch<2.11"]),
        (None, "580.65.06", "8.9 7.0", ["torch<2.11"]),
        (None, "550.54", "6.1", ["torch<2.8"]),
        ("2.8.0", "570.133.20", "8.9", ["torch<2.11"]),  # or else the dependency may upgrade it
        ("2.12.0+cu126", "570.133.20", "8.9", []),
        ("2.6.0", "580.65.06", "12.0", ["torch>=2.8"]),
        ("2.7.1+cu128", "570.133.20", "12.0", ["torch>=2.7", "torch<2.11"]),
        (None, "470.57", "", None),
    ],
)
def test_the_torch_that_is_installed_suits_the_driver_and_gpu(
    nvidia_smi, monkeypatch, has, driver, capabilities, limits
):
    monkeypatch.setenv("DRIVER", driver)
    monkeypatch.setenv("CAPABILITIES", capabilities)
    monkeypatch.setattr(torch_limits, "installed_version", {"torch": has}.get)
    with nullcontext() if limits is not None else pytest.raises(BuildFailed, match="driver 525"):
        assert torch_limits.torch_limits(["torchvision"]) == limits


def test_a_torch_from_the_jobs_own_index_is_not_held_to_pypis_limits(nvidia_smi, monkeypatch):
    monkeypatch.setenv("DRIVER", "570.133.20")
    monkeypatch.setenv("CAPABILITIES", "12.0")
    monkeypatch.setattr(torch_limits, "installed_version", {"torch": "2.6.0"}.get)
    assert torch_limits.torch_limits(["torch==2.7.1"], has_index=True) == []
    assert "torch>=2.8" in torch_limits.torch_limits(["torch"], has_index=True)  # The node's would stay.


@pytest.mark.parametrize(
    ("has", "pin", "driver", "capability", "needs"),
    [
        ("2.8.0", "torch==2.6.0", "580.65.06", "12.0", "torch>=2.8"),
        ("2.6.0", "torch<2.7", "580.65.06", "12.0", "torch>=2.8"),
        ("2.11.0+cu128", "torch>=2.12", "570.133.20", "8.9", "torch<2.11"),
    ],
)
def test_a_pinned_torch_that_cannot_use_the_gpu_is_refused_as_the_machines_lack(
    nvidia_smi, monkeypatch, has, pin, driver, capability, needs
):
    monkeypatch.setenv("DRIVER", driver)
    monkeypatch.setenv("CAPABILITIES", capability)
    monkeypatch.setattr(torch_limits, "installed_version", {"torch": has}.get)
    with pytest.raises(BuildFailed, match=f"need {needs}, but the job asks for {pin}") as refusal:
        torch_limits.torch_limits([pin])
    assert not refusal.value.job_at_fault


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

    assert journal(tmp_path) == [{"visible": "0"}]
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

    assert {entry["visible"] for entry in journal(tmp_path)} == {"0,1"}
    pids = {entry["rank"]: entry["pid"] for entry in journal(tmp_path)}
    assert {entry["local_rank"]: entry["pid"] for entry in described} == pids
    assert [(entry["gpu_ids"], entry["gpus"][0]["uuid"]) for entry in described] == [
        ([0], "GPU-aaaa"),
        ([1], "GPU-bbbb"),
    ]
    assert usage["rss"] == sum(process["rss"] for process in usage["processes"])


def test_a_systemd_units_memory_limit_is_seen(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/system.slice/roundhouse.service\n")
    (tmp_path / "system.slice/roundhouse.service").mkdir(parents=True)
    (tmp_path / "system.slice/memory.max").write_text("3000000\n")
    (tmp_path / "system.slice/roundhouse.service/memory.max").write_text("max\n")
    monkeypatch.setattr(resources, "CGROUP", tmp_path)
    monkeypatch.setattr(resources, "OWN_GROUPS", tmp_path / "own")

    assert resources.memory()[0] == 3_000_000
