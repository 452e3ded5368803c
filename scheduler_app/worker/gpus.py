"""Reads nvidia-smi, which may be missing, print [N/A], or hang."""

from __future__ import annotations

import csv
import math
import os
import re
import subprocess
import sys
from collections.abc import Collection
from typing import Any

PATIENCE = 5.0  # for a sample, when a trainer keeps the driver loaded
FIRST_PATIENCE = 90.0  # Without persistence mode the driver loads anew, which can take over 25 s.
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
MIG = re.compile(r"MIG +(\S+) +Device +\d+: +\(UUID: (MIG-[^\s)]+)\)")
# This prints the UUIDs of the GPUs that CUDA sees, in its own order. It has a process of its own, since
# one that has started CUDA cannot fork.
ASK_CUDA = """
import ctypes, uuid
cuda, count, found = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
if cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0:
    for index in range(count.value):
        if cuda.cuDeviceGetUuid(found, index) == 0:
            print(f"GPU-{uuid.UUID(bytes=found.raw)}")
"""
_hung: list[subprocess.Popen[str]] = []


def read_gpus(pids: Collection[int] = (), seconds: float | None = None) -> list[dict[str, Any]]:
    """Every GPU, with the memory that the processes `pids` hold on it."""
    columns = ["index", "uuid", "name", "pci.bus_id", *(column for _, column, _ in FIGURES)]
    gpus: list[dict[str, Any]] = [
        {"index": int(index), "uuid": uuid, "name": name, "bus_id": bus_id}
        | {key: _number(text, factor) for (key, _, factor), text in zip(FIGURES, figures, strict=True)}
        for index, uuid, name, bus_id, *figures in _query("gpu", columns, seconds)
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
    names = [name.strip() for name in (visible or "").split(",") if name.strip()]
    if visible is not None and not names:
        return []
    gpus = read_gpus(seconds=FIRST_PATIENCE)
    if visible is None:
        return gpus
    if any(name.startswith("MIG-") for name in names):
        gpus = _mig_slices(gpus)
    # nvidia-smi counts in the order of the PCI bus, and CUDA from the fastest GPU.
    is_mixed = len({gpu["name"] for gpu in gpus}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    if is_mixed and any(map(str.isdigit, names)):
        names = _output([sys.executable, "-c", ASK_CUDA], FIRST_PATIENCE).split() or names
    return [gpu for gpu in gpus if str(gpu["index"]) in names or gpu["uuid"].startswith(tuple(names))]


def visible_devices(uuids: list[str]) -> dict[str, str]:
    """The variables that show a process only these GPUs.

    They go by number where they have one, since vLLM and others read CUDA_VISIBLE_DEVICES with int().
    """
    numbers = {gpu["uuid"]: str(gpu["index"]) for gpu in read_gpus(seconds=FIRST_PATIENCE)} if uuids else {}
    if not (uuids and numbers.keys() >= set(uuids)):  # a MIG slice has none
        return {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}
    visible = ",".join(numbers[uuid] for uuid in uuids)
    return {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # as nvidia-smi counts


def driver_and_capability() -> tuple[float | None, float | None]:
    """The driver's major version, and the compute capability of the oldest GPU."""
    # They are asked for apart, as an old nvidia-smi refuses the second.
    drivers = [text for [text] in _query("gpu", ["driver_version"], FIRST_PATIENCE)]
    capabilities = [text for [text] in _query("gpu", ["compute_cap"], FIRST_PATIENCE)]
    driver = _number(drivers[0].partition(".")[0], 1) if drivers else None
    return driver, min(filter(None, (_number(text, 1.0) for text in capabilities)), default=None)


def _mig_slices(gpus: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """No query lists the slices of a partitioned GPU, and their figures are not known."""
    slices = []
    for lines in re.split(r"^(?=GPU \d)", _output(["nvidia-smi", "-L"], FIRST_PATIENCE), flags=re.MULTILINE):
        for gpu in (gpu for gpu in gpus if f"(UUID: {gpu['uuid']})" in lines):
            for profile, uuid in MIG.findall(lines):
                name = f"{gpu['name']} MIG {profile}"
                slices.append(gpu | {"uuid": uuid, "name": name} | {key: None for key, _, _ in FIGURES})
    return slices


def _query(subject: str, columns: list[str], seconds: float | None = None) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-{subject}={','.join(columns)}", "--format=csv,noheader,nounits"]
    rows = csv.reader(_output(command, seconds or PATIENCE).splitlines(), skipinitialspace=True)
    return [row for row in rows if len(row) == len(columns)]


def _output(command: list[str], seconds: float) -> str:
    # One stuck in the driver survives SIGKILL, so wait for none and do not pile them up.
    _hung[:] = [process for process in _hung if process.poll() is None]
    if _hung:
        return ""
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            errors="replace",
        )
        return process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        process.kill()
        _hung.append(process)
        return ""
    except OSError:
        return ""


def _number(text: str, factor: float) -> float | None:
    try:
        value = float(text) * factor
    except ValueError:
        return None
    if not math.isfinite(value) or value < 0:
        return None
    return round(value) if isinstance(factor, int) else value
