"""A job's optimizers and schedulers, which step as one."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from scheduler_app.worker.errors import JobError
from scheduler_app.worker.jobs.job import Job


class Optimizers:
    """A schedule-free optimizer has two sets of weights: one for its gradients, and one that is its result.

    The model holds the first only between `train` and `eval`, so the run merges and saves the second.
    """

    def __init__(self, job: Job, model: nn.Module, lr: float) -> None:
        self.job = job
        self.model = model
        self.all: list[Any] = []
        self.scale = 1.0  # of every rate, once the user has changed lr
        self._make(lr)

    def _make(self, lr: float) -> None:
        job = self.job
        model = self.model
        self._made_with = lr
        if job.has("make_optimizer"):
            made = job.call("make_optimizer", model=model)
        else:  # With the frozen ones, which the job may unfreeze. A group may be empty, unlike a list.
            made = torch.optim.SGD([{"params": list(model.parameters())}], lr)
        things = list(_flattened(made))
        self.all[:] = [thing for thing in things if hasattr(thing, "param_groups")]
        self.schedulers = [thing for thing in things if not hasattr(thing, "param_groups")]
        if not (self.all and all(hasattr(scheduler, "step") for scheduler in self.schedulers)):
            kind = type(next((thing for thing in things if not hasattr(thing, "step")), made)).__name__
            raise JobError(
                f"make_optimizer returned {kind}. Return optimizers, and any schedulers with them."
            )
        if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in self.schedulers):
            raise JobError("Schedulers step after each step, and ReduceLROnPlateau cannot. Use lr_scale.")
        if self.schedulers and job.has("lr_scale"):
            raise JobError("Both lr_scale and a scheduler would set the learning rate. Keep one.")
        self._first_states = [copy.deepcopy(optimizer.state_dict()["state"]) for optimizer in self.all]
        self._rates: dict[int, float] = {}  # by group, before lr_scale
        self._first_schedules = [copy.deepcopy(scheduler.state_dict()) for scheduler in self.schedulers]
        self._first_rates = [group.get("lr") for group in self.groups]
        self._wound = 0
        self._is_training = False

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.all for group in optimizer.param_groups]

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.groups for parameter in group["params"]]

    def steer(self, lr: float) -> None:
        """Follows the run's `lr`, which the job's context must hold already."""
        if lr and not self._made_with:  # no factor brings rates of 0 back
            before = list(self.all)
            self._make(lr)
            for optimizer, old in zip(self.all, before, strict=True):
                optimizer.state.update(old.state)
        self.scale = lr / self._made_with if self._made_with else 1.0

    def train(self) -> None:
        if not self._is_training:
            self._switch_to("train")

    def eval(self) -> None:
        if self._is_training:
            self._switch_to("eval")

    def _switch_to(self, mode: str) -> None:
        self._is_training = mode == "train"
        for optimizer in self.all:
            switch = getattr(optimizer, mode, None)
            if callable(switch):
                switch()

    def zero_grad(self) -> None:
        for optimizer in self.all:
            optimizer.zero_grad()

    def set_rates(self, step: int, progress: float) -> None:
        """For the coming step, wherever this worker's last one was."""
        if self.schedulers and step < self._wound:  # the run went back to its checkpoint
            for scheduler, first in zip(self.schedulers, self._first_schedules, strict=True):
                scheduler.load_state_dict(copy.deepcopy(first))
            for group, rate in zip(self.groups, self._first_rates, strict=False):
                group["lr"] = rate
            self._wound = 0
        if self.schedulers and step > self._wound:
            wind_on(self.schedulers, step - self._wound)
            self._wound = step
        if self.job.has("lr_scale"):
            factor = float(self.job.call("lr_scale", progress=progress))
            for index, group in enumerate(self.groups):
                group["lr"] = self._rates.setdefault(index, float(group["lr"])) * factor

    def step(self) -> None:
        """The scale is taken off again, since a scheduler may work from the rate that it last set."""
        rates = [group["lr"] for group in self.groups] if self.scale != 1 else []
        for group, rate in zip(self.groups, rates, strict=False):
            group["lr"] = rate * self.scale
        for optimizer in self.all:
            optimizer.step()
        for group, rate in zip(self.groups, rates, strict=False):
            group["lr"] = rate

    def forget(self) -> None:
        """Drops the moments and the like, and keeps the rates."""
        for optimizer, first in zip(self.all, self._first_states, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(first)})


def wind_on(schedulers: list[Any], steps: int) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch would say that the optimizer should step first
        for _ in range(steps if schedulers else 0):
            for scheduler in schedulers:
                scheduler.step()


def _flattened(made: Any) -> Iterator[Any]:
    if isinstance(made, Mapping | list | tuple):
        for thing in made.values() if isinstance(made, Mapping) else made:
            yield from _flattened(thing)
    else:
        yield made
