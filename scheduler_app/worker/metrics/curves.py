"""Values by step, on their way from the training loop to the coordinator.

A step only appends to lists, and its tensors stay on the device. They are read and sent when an interval
ends. A worker of one process does that in the background, and so can afford it every few seconds too.

A value's step is the number of optimizer steps behind it, so the first step's loss is at 1.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from scheduler_app.protocol import messages as m
from scheduler_app.worker.metrics.tally import Tally, for_later, numbers
from scheduler_app.worker.model.group import Group

SEND_SECONDS = 2.0
NORM_SHARE = 0.004  # of the training's time
LONGEST_STRIDE = 256
DEVICE_BYTES_PER_SECOND = 300e9  # a modest GPU's; the host's clock does not see its work
# Plain tuples, since each step makes several.
Moment = tuple[int, int]  # a step, and how often the name was logged in that step before
Entry = tuple[Moment, Any, Any]  # with a value and its weight
Columns = tuple[list[Moment], list[float], list[float]]


class Curves:
    def __init__(
        self, group: Group, device: torch.device, send_later: Callable[[Callable[[], m.Curves]], None] | None
    ) -> None:
        self.group = group
        self.send_later = send_later
        # Several processes must meet to share their values, and Metal is not for two threads.
        self._reads_in_background = group.size == 1 and device.type != "mps"
        self._entries: dict[str, list[Entry]] = defaultdict(list)
        self._norms: dict[int, NormSampler] = defaultdict(NormSampler)
        self._due_at = time.monotonic() + SEND_SECONDS

    def collect(self, tally: Tally, step: int) -> None:
        """What the tally has got since the last call belongs to `step`, and gives one point for each name."""
        moments = {name: _next_moment(self._entries[f"train/{name}"], step) for name, _, _ in tally.fresh}
        for name, value, weight in tally.fresh:
            self._entries[f"train/{name}"].append((moments[name], value, weight))
        tally.fresh.clear()

    def measure(self, optimizers: Sequence[Any], index: int, step: int, scale: float = 1.0) -> None:
        """Notes the rates of one of the optimizers, times `scale`, and now and then its gradients' norm."""
        if not self.group.leads:  # the others have the same
            return
        groups = optimizers[index].param_groups
        is_only = len(optimizers) == 1
        for number, group in enumerate(groups):
            rate = group.get("lr")
            if isinstance(rate, Tensor) and rate.numel() == 1:
                rate = for_later(rate)
            elif not isinstance(rate, int | float):
                continue
            name = f"lr/{number}" if is_only else f"lr/{index}.{number}"
            self._entries[name].append(((step, 0), rate if scale == 1 else rate * scale, 1))
        norm = self._norms[index].sample(groups, step)
        if norm is not None:
            name = "grad_norm" if is_only else f"grad_norm/{index}"
            self._entries[name].append(((step, 0), for_later(norm), 1))

    def hasten(self) -> None:
        self._due_at = 0.0

    def send_if_due(self) -> None:
        if self._reads_in_background and time.monotonic() > self._due_at:
            self.send()

    def send(self) -> None:
        """Every process of a worker must call this at the same point."""
        entries = self._entries
        self._entries = defaultdict(list)
        self._due_at = time.monotonic() + SEND_SECONDS
        if self._reads_in_background:
            count = sum(map(len, entries.values()))
            if count <= m.MAX_CURVE_POINTS:
                if count and self.send_later:
                    self.send_later(lambda: m.Curves(_means([_read(entries)])))
                return
        everyones = self.group.all_gather(_read(entries))
        if self.send_later:
            for part in _parts(_means(everyones)):
                self.send_later(partial(m.Curves, part))


class NormSampler:
    """Takes the gradient's norm as often as NORM_SHARE allows.

    The stride is a power of two, so that workers of unequal speed still have steps in common.
    """

    def __init__(self) -> None:
        self._stride = 1
        self._least_seconds = math.inf  # the first norm also loads its kernels
        self._last_step: int | None = None  # at which it was taken
        self._last_ended = 0.0

    def sample(self, groups: Iterable[dict[str, Any]], step: int) -> Tensor | None:
        if step % self._stride:
            return None
        began = time.perf_counter()
        gradients = [weight.grad for group in groups for weight in group["params"] if weight.grad is not None]
        if not gradients:
            return None
        norm = norm_of(gradients)
        on_device = sum(gradient.numel() * gradient.itemsize for gradient in gradients if not gradient.is_cpu)
        ended = time.perf_counter()
        self._least_seconds = min(self._least_seconds, ended - began + on_device / DEVICE_BYTES_PER_SECOND)
        if self._last_step is not None and step > self._last_step:
            allowed = NORM_SHARE * (began - self._last_ended) / (step - self._last_step)  # seconds a step
            self._stride = 1
            while self._stride < LONGEST_STRIDE and self._least_seconds > allowed * self._stride:
                self._stride *= 2
        self._last_step = step
        self._last_ended = ended
        return norm


@torch.no_grad()
def norm_of(gradients: list[Tensor]) -> Tensor:
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for gradient in gradients:
        dense = gradient.coalesce().values() if gradient.is_sparse else gradient
        alike[dense.device, dense.dtype].append(dense)
    norms = [
        torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)).float())
        for tensors in alike.values()
    ]
    # A copy to the CPU would wait, so the sum is made on a GPU if there is one.
    device = next((norm.device for norm in norms if not norm.is_cpu), norms[0].device)
    return torch.linalg.vector_norm(torch.stack([norm.to(device, non_blocking=True) for norm in norms]))


def _next_moment(entries: list[Entry], step: int) -> Moment:
    if not entries:
        return step, 0
    (last_step, turn), _, _ = entries[-1]
    return step, turn + 1 if last_step == step else 0


def _read(entries: dict[str, list[Entry]]) -> dict[str, Columns]:
    """Waits for the device."""
    columns = {}
    for name, rows in entries.items():
        moments, values, weights = zip(*rows, strict=True)
        columns[name] = (
            list(moments),
            numbers(name.removeprefix("train/"), values),
            numbers("samples", weights),
        )
    return columns


def _means(everyones: Sequence[dict[str, Columns]]) -> dict[str, list[tuple[int, float]]]:
    """One value for each moment, from its batches in all processes."""
    batches: dict[str, dict[Moment, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for columns in everyones:
        for name, (moments, values, weights) in columns.items():
            for moment, value, weight in zip(moments, values, weights, strict=True):
                if weight:
                    batches[name][moment].append((value, weight))
    return {
        name: [(step, _mean(weighed)) for (step, _), weighed in sorted(by_moment.items())]
        for name, by_moment in batches.items()
    }


def _mean(weighed: list[tuple[float, float]]) -> float:
    total = sum(weight for _, weight in weighed)
    return sum(value * (weight / total) for value, weight in weighed) if total else math.nan


def _parts(points: dict[str, list[tuple[int, float]]]) -> list[dict[str, list[tuple[int, float]]]]:
    """Each fits into a message."""
    most = max(1, m.MAX_CURVE_POINTS // max(1, len(points)))
    return [
        {name: curve[first : first + most] for name, curve in points.items()}
        for first in range(0, max(map(len, points.values()), default=0), most)
    ]
