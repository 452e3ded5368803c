"""What this machine has and what a worker uses of it, within a container's limits."""

from __future__ import annotations

import os
import platform
import sys
import time
from contextlib import suppress
from importlib import metadata
from itertools import accumulate
from pathlib import Path
from typing import Any

from scheduler_app.worker.gpus import read_gpus, usable_gpus

try:
    import psutil
except ImportError:
    psutil = None  # type: ignore[assignment]

CGROUP = Path("/sys/fs/cgroup")
OWN_GROUPS = Path("/proc/self/cgroup")


def machine_facts() -> dict[str, Any]:
    total_memory, _ = memory()
    return {
        "hostname": platform.node(),
        "python": platform.python_version(),
        "python_path": sys.executable,
        "torch": installed_version("torch"),
        "cpus": cpus(),
        "memory": total_memory,
        "gpus": usable_gpus(),
    }


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def cpus() -> float:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = _cgroup("cpu.max") or _cgroup("cpu/cpu.cfs_quota_us") + _cgroup("cpu/cpu.cfs_period_us")
    if len(limit) != 2:
        return cores
    quota, period = limit
    return min(cores, int(quota) / int(period)) if quota.isdigit() else cores


def memory() -> tuple[int, int | None]:
    """Total and free bytes."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = psutil.virtual_memory().available if psutil else None
    for group in _memory_groups():
        limit = _cgroup(f"{group}memory.max") or _cgroup(f"memory/{group}memory.limit_in_bytes")
        if limit and limit[0].isdigit() and int(limit[0]) < total:
            total = int(limit[0])
            used = _cgroup(f"{group}memory.current") or _cgroup(f"memory/{group}memory.usage_in_bytes")
            words = _cgroup(f"{group}memory.stat") or _cgroup(f"memory/{group}memory.stat")
            droppable = int(dict(zip(words[::2], words[1::2], strict=False)).get("inactive_file", 0))
            free = min(total, max(0, total - int(used[0]) + droppable)) if used else None
    return total, free


def _memory_groups() -> list[str]:
    """A container's limit is at the root.

    A systemd unit's is at this process's own group, or one above it.
    """
    groups = [""]
    with suppress(OSError):
        for line in OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                groups += accumulate(f"{name}/" for name in path.split("/") if name)
    return groups


def _cgroup(name: str) -> list[str]:
    try:
        return (CGROUP / name).read_text().split()
    except OSError:
        return []


class Sampler:
    """Samples a worker's processes, each with its children, and the GPUs given to them."""

    def __init__(self, pids: list[int], gpus: list[str]) -> None:
        self.trees = [ProcessTree(pid) for pid in pids]
        self.gpus = gpus

    def sample(self) -> dict[str, Any]:
        total, free = memory()
        usage = {"cpus": cpus(), "memory_total": total, "memory_free": free, **self._processes()}
        pids = [pid for tree in self.trees for pid in (tree.pid, *tree.cpu_seconds)]
        gpus = read_gpus(pids) if self.gpus else []
        return usage | {"gpus": [gpu for gpu in gpus if gpu["uuid"] in self.gpus]}

    def _processes(self) -> dict[str, Any]:
        if not psutil:
            return {}
        samples = [tree.sample() for tree in self.trees]
        known = [key for key, value in samples[0].items() if value is not None]
        summed = {key: sum(sample[key] for sample in samples) for key in known}
        apart = {"processes": samples} if len(samples) > 1 else {}
        return summed | apart | {"per_core": psutil.cpu_percent(percpu=True)}


class ProcessTree:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.cpu_seconds: dict[int, float] = {}
        self.sampled_at: float | None = None

    def sample(self) -> dict[str, Any]:
        before = self.cpu_seconds
        since = self.sampled_at
        self.cpu_seconds = {}
        self.sampled_at = time.monotonic()
        rss = vms = 0
        with suppress(psutil.Error):
            root = psutil.Process(self.pid)
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.Error):
                    held = process.memory_info()
                    times = process.cpu_times()
                    self.cpu_seconds[process.pid] = times.user + times.system
                    rss += held.rss
                    vms += held.vms
        spent = sum(max(0, seconds - before.get(pid, 0)) for pid, seconds in self.cpu_seconds.items())
        return {"cpu": None if since is None else spent / (self.sampled_at - since), "rss": rss, "vms": vms}
