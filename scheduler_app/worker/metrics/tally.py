"""An interval's figures: counted on the device, and only fetched when it ends."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scheduler_app.worker.errors import JobError


@dataclass(frozen=True)
class Totals:
    """Of one process."""

    steps: int
    batches: int
    samples: int
    skipped: int
    lr: float
    sums: dict[str, tuple[float, float]]  # of each figure times its samples, and of those samples


class Tally:
    def __init__(self) -> None:
        self.steps = self.batches = self.skipped = 0
        self.has_diverged = False  # its last step was not finite, even on a batch that had been
        self.lr = 0.0
        self.counts: list[Any] = []
        self.values: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        self.fresh: list[tuple[str, Any, Any]] = []  # the same, until curves.py gives them their step

    def add(self, figures: Mapping[str, Any], count: Any) -> None:
        count = for_later(count)
        self.counts.append(count)
        for name, value in figures.items():
            # At once: a round of logits, kept until its end, would fill the device first.
            if isinstance(value, Tensor) and value.numel() != 1:
                raise _not_one_number(name)
            if name != "samples":
                self._keep(str(name), for_later(value), count)

    def count(self, samples: int) -> None:
        self.counts.append(samples)

    def note(self, figures: Mapping[str, Any]) -> None:
        """Those of `run.log`, which all weigh the same."""
        for name, value in figures.items():
            self._keep(name, value, 1)

    def _keep(self, name: str, value: Any, count: Any) -> None:
        self.values[name].append((value, count))
        self.fresh.append((name, value, count))

    def absorb(self, other: Tally) -> None:
        self.counts += other.counts
        self.fresh += other.fresh
        for name, pairs in other.values.items():
            self.values[name] += pairs

    def totals(self) -> Totals:
        sums = {}
        for name, pairs in self.values.items():
            values, counts = (numbers(name, column) for column in zip(*pairs, strict=True))
            weighed = list(zip(values, counts, strict=True))
            if name == "loss":  # the job may have skipped those steps itself
                finite = [(value, count) for value, count in weighed if math.isfinite(value)]
                weighed = finite or weighed
            sums[name] = (sum(value * count for value, count in weighed), sum(count for _, count in weighed))
        samples = int(sum(numbers("samples", self.counts)))
        if self.has_diverged:
            sums["loss"] = (math.nan, 1)
        return Totals(self.steps, self.batches, samples, self.skipped, float(self.lr), sums)


def summarize(totals: Sequence[Totals]) -> dict[str, Any]:
    """Of a worker, from those of its processes."""
    metrics = {"lr": totals[0].lr}
    for name in dict.fromkeys(name for process in totals for name in process.sums):
        sums = [process.sums[name] for process in totals if name in process.sums]
        weighed = sum(weighed for weighed, _ in sums)
        samples = sum(samples for _, samples in sums)
        metrics[name] = weighed / samples if samples else math.nan
    return {
        "steps": totals[0].steps,
        "batches": sum(process.batches for process in totals),
        "samples": sum(process.samples for process in totals),
        "skipped": totals[0].skipped,
        "metrics": metrics,
    }


def for_later(value: Any) -> Any:
    """One number as it is now, without a wait for the device.

    On the CPU it is read at once. Small tensors that are kept there fragment the heap, which then grows with
    every step.
    """
    if not isinstance(value, Tensor) or value.numel() != 1:
        return value
    return value.item() if value.is_cpu else value.detach().reshape(()).clone()


def numbers(name: str, column: Sequence[Any]) -> list[float]:
    try:
        if column and all(isinstance(value, Tensor) for value in column):
            column = torch.stack(list(column)).reshape(len(column)).tolist()
        return [float(value) for value in column]
    except (TypeError, ValueError, RuntimeError):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # a failed kernel shows only now, and is the real cause
        raise _not_one_number(name) from None


def _not_one_number(name: str) -> JobError:
    return JobError(
        f"{name} in compute_loss's dict is not one number. Leave it out, or reduce it with .mean()."
    )
