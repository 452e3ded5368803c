"""Reads nvidia-smi, which may be missing, print [N/A], or hang."""

from __future__ import annotations

import csv
import math
import os
import subprocess
from collections.abc import Collection
from typing import Any

PATIENCE = 5.0
MIB = 1 << 20
# Our name, nvidia-smi's, and the factor between them.
FIGURES = (
    ("utilization", "utilization.gpu", 1.0),
    ("memory_used", "memory.used", MIB),
    ("memory_total", "memory.total", MIB),
    ("power", "power.draw", 1.0),
    ("power_limit", "power.limit", 1.0),
    ("temperature", "temperature.gpu", 1.0),
)
_hung: list[subprocess.Popen[str]] = []


def read_gpus(pids: Collection[int] = ()) -> list[dict[str, Any]]:
    """Every GPU, with the memory that the processes `pids` hold on it."""
    columns = ["index", "uuid", "name", "pci.bus_id", *(column for _, column, _ in FIGURES)]
    gpus: list[dict[str, Any]] = [
        {"index": int(index), "uuid": uuid, "name": name, "bus_id": bus_id}
        | {key: _number(text, factor) for (key, _, factor), text in zip(FIGURES, figures, strict=True)}
        for index, uuid, name, bus_id, *figures in _query("gpu", columns)
        if index.isdigit()
    ]
    holders = _query("compute-apps", ["gpu_uuid", "pid", "used_memory"]) if gpus and pids else []
    for gpu in gpus:
        held = [
            _number(size, MIB)
            for uuid, pid, size in holders
            if uuid == gpu["uuid"] and _number(pid, 1) in pids
        ]
        gpu["process_memory"] = sum(size or 0 for size in held) or None
    return gpus


def usable_gpus() -> list[dict[str, Any]]:
    """Those that the owner of this shell has not hidden with CUDA_VISIBLE_DEVICES."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return read_gpus()
    names = [name.strip() for name in visible.split(",") if name.strip()]
    return [gpu for gpu in read_gpus() if str(gpu["index"]) in names or gpu["uuid"].startswith(tuple(names))]


def _query(subject: str, columns: list[str]) -> list[list[str]]:
    # One stuck in the driver survives SIGKILL, so wait for none and do not pile them up.
    _hung[:] = [process for process in _hung if process.poll() is None]
    if _hung:
        return []
    command = ["nvidia-smi", f"--query-{subject}={','.join(columns)}", "--format=csv,noheader,nounits"]
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            errors="replace",
        )
        text, _ = process.communicate(timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        process.kill()
        _hung.append(process)
        return []
    except OSError:
        return []
    return [row for row in csv.reader(text.splitlines(), skipinitialspace=True) if len(row) == len(columns)]


def _number(text: str, factor: float) -> float | None:
    try:
        value = float(text) * factor
    except ValueError:
        return None
    if not math.isfinite(value) or value < 0:
        return None
    return round(value) if isinstance(factor, int) else value
