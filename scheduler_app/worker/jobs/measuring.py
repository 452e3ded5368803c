"""Measurements that a run makes on request: the largest batch that fits, and a profiler trace."""

from __future__ import annotations

import gc
import re
import resource
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from scheduler_app.worker.errors import JobError
from scheduler_app.worker.jobs.data import Batch, sample_count
from scheduler_app.worker.jobs.steps import Stepper
from scheduler_app.worker.metrics.tally import Tally
from scheduler_app.worker.resources import memory

LARGEST_TRIED = (1 << 16) - 1  # CUDA's attention kernels take no more.
# cuDNN says NOT_SUPPORTED when it finds no room for a workspace.
TOO_LARGE = re.compile(
    r"out of memory|(can't|cannot|failed to) allocate|not enough memory|bad_alloc|_STATUS_ALLOC_FAILED"
    r"|CUDNN_STATUS_NOT_SUPPORTED|unable to find (a valid cuDNN algorithm|an engine)",
    re.IGNORECASE,
)
TRACED_STEPS = 5
TRACE_FILE = "profiler-trace.json"


def largest_batch(stepper: Stepper, batch: Batch | None, mem: float | None, processes: int = 1) -> int:
    """Trains `stepper`'s model, which is spoiled by it, on `batch` repeated to ever larger sizes."""
    count = sample_count(batch.content) if batch else None
    if not (batch and count):
        raise JobError("there is no batch of tensors to enlarge")
    fitting = 0
    failing = LARGEST_TRIED + 1
    with _memory_capped(stepper.device, mem):
        # Several processes each keep a second copy of the gradients, to average them.
        copies = [
            torch.zeros_like(weight)
            for weight in stepper.model.parameters()
            if processes > 1 and weight.requires_grad
        ]
        size = min(count, LARGEST_TRIED)
        while failing - fitting > 1:
            if _fits(stepper, batch.content, count, size):
                fitting = size
            else:
                failing = size
            # The size doubles until one fails, and then the gap is halved.
            size = min(2 * size, LARGEST_TRIED) if failing > LARGEST_TRIED else (fitting + failing) // 2
        copies.clear()
    return fitting


def _fits(stepper: Stepper, batch: Any, count: int, size: int) -> bool:
    try:
        # The optimizer's state appears in the first step, so only the second meets the peak.
        tally = Tally()
        for _ in range(2):
            stepper.step([Batch(_resized(batch, count, size), size)], tally)
        tally.totals()
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not TOO_LARGE.search(str(error)):
            raise
    else:
        return True
    stepper.optimizers.zero_grad()
    release_memory()
    return False


def bf16_warning(device: torch.device) -> str | None:
    """Raises JobError where bf16 would fail, or be fp32 in silence."""
    if device.type == "mps" and tuple(map(int, torch.__version__.split(".")[:2])) < (2, 6):
        raise JobError(
            f"bf16 on Apple's GPU needs torch 2.6, not {torch.__version__}. Upgrade, or use precision fp32."
        )
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device)
        return f"{name} only emulates bf16, which is slower than fp32. Use precision fp32, or a newer GPU."
    return None


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _resized(batch: Any, count: int, size: int) -> Any:
    if isinstance(batch, torch.Tensor):
        if batch.shape[:1] != (count,):  # it has no row for each sample
            return batch
        return batch[torch.arange(size, device=batch.device) % count]
    if isinstance(batch, Mapping):
        return {key: _resized(value, count, size) for key, value in batch.items()}
    return [_resized(item, count, size) for item in batch] if isinstance(batch, list | tuple) else batch


@contextmanager
def _memory_capped(device: torch.device, mem: float | None) -> Iterator[None]:
    """A GPU refuses what does not fit. A host would rather kill something, so it is given a limit."""
    if device.type != "cpu":
        yield
        return
    if sys.platform != "linux":
        raise JobError("on a CPU it needs Linux")
    total, free = memory()
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    held = data_pages * resource.getpagesize()
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    # Half of the total, where that is free, gives the same figure from one run to the next.
    allowed = int(mem * 2**30) if mem else min(total // 2, free or total)
    resource.setrlimit(resource.RLIMIT_DATA, (held + allowed, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))


class Trace:
    """Profiles the next few steps."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.steps_left = TRACED_STEPS
        self.profiler = torch.profiler.profile(record_shapes=True)
        self.profiler.start()

    def count_step(self) -> None:
        if self.steps_left == 1:
            self.stop()
        self.steps_left -= 1

    def stop(self) -> None:
        if self.steps_left > 0:
            self.steps_left = 0
            self.profiler.stop()
            self.profiler.export_chrome_trace(str(self.folder / TRACE_FILE))
