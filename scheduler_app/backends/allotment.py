"""Which GPUs and how many threads a worker gets. Every backend asks here, and the worker only applies it."""

import math
from typing import TypeVar

from scheduler_app.spec.settings import Settings

Gpu = TypeVar("Gpu")


def gpus(wanted: Settings, free: list[Gpu], slot: int = 0) -> list[Gpu]:
    """Without the setting `gpus`, a worker takes one if there is one. Each earlier slot takes as many."""
    per_worker = 1 if wanted.gpus is None else wanted.gpus
    return free[slot * per_worker : (slot + 1) * per_worker]


def threads(wanted: Settings, *, cores: float, workers: int) -> int | None:
    """For each process of a worker, where `workers` share `cores` out instead of fighting over them.

    None leaves a process that has the machine to itself with torch's own choice, which skips hyperthreads.
    """
    if not wanted.cpus and workers == wanted.processes == 1:
        return None
    share = math.ceil(wanted.cpus) if wanted.cpus else int(cores // workers)
    return max(1, share // wanted.processes)


def reserved_cores(wanted: Settings) -> float:
    """For a cluster that must be told how many cores a worker needs."""
    return wanted.cpus or wanted.processes
