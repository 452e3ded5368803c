"""The inner loop: ordinary PyTorch training, with no wait for the device until the round ends."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from scheduler_app.worker.data import sample_count, to_device
from scheduler_app.worker.job import Job, JobError


class Tally:
    """A round's figures. They stay on the device until `summary`."""

    def __init__(self) -> None:
        self.steps = self.batches = 0
        self.lr = 0.0
        self.counts: list[Any] = []
        self.values: dict[str, list[tuple[Any, Any]]] = defaultdict(list)

    def add(self, figures: Mapping[str, Any], count: Any) -> None:
        self.batches += 1
        self.counts.append(count)
        for name, value in figures.items():
            if name != "samples":
                self.values[str(name)].append((value.detach() if isinstance(value, Tensor) else value, count))

    def summary(self) -> dict[str, Any]:
        metrics = {"lr": float(self.lr)}
        for name, pairs in self.values.items():
            values, counts = (_numbers(name, column) for column in zip(*pairs, strict=True))
            if name == "loss" and values.isfinite().any():  # the job may have skipped those steps itself
                values, counts = values[values.isfinite()], counts[values.isfinite()]
            metrics[name] = float((values * counts).sum() / counts.sum())
        samples = int(_numbers("samples", self.counts).sum()) if self.counts else 0
        return {"steps": self.steps, "batches": self.batches, "samples": samples, "metrics": metrics}


def _numbers(name: str, column: Any) -> Tensor:
    try:
        if all(isinstance(value, Tensor) for value in column):
            return torch.stack(list(column)).reshape(len(column)).cpu().double()
        return torch.tensor([float(value) for value in column], dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # a failed kernel shows only now, and is the real cause
        raise JobError(
            f"{name} in compute_loss's dict is not one number. Reduce it, as with .mean()."
        ) from None


class Stepper:
    def __init__(self, job: Job, model: nn.Module, settings: dict[str, Any]) -> None:
        self.job, self.model, self.settings = job, model, settings
        self.device: torch.device = job.context["device"]
        self.forward: Any = torch.compile(model) if settings["compile"] else model
        self.reset_optimizer()

    def reset_optimizer(self) -> None:
        if self.job.has("make_optimizer"):
            self.optimizer = self.job.call("make_optimizer", model=self.model)
        else:
            trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            self.optimizer = torch.optim.SGD(trainable, lr=self.settings["lr"])
        if not hasattr(self.optimizer, "param_groups"):
            kind = type(self.optimizer).__name__
            raise JobError(f"make_optimizer returned {kind}. Return one optimizer; schedules go in lr_scale.")
        self.rates = [float(group["lr"]) for group in self.optimizer.param_groups]

    def train_round(self, number: int, batches: Iterator[Any], on_progress: Callable[[], None]) -> Tally:
        self.model.train()
        tally, began, share = Tally(), time.monotonic(), 0.0
        while share < 1 and self._step(batches, (number + share) / self.settings["rounds"], tally):
            on_progress()
            if seconds := self.settings["round_seconds"]:
                share = (time.monotonic() - began) / seconds
                # Stop at the step that ends nearest to the time allowed.
                share = 1 if share * (1 + 0.5 / tally.steps) >= 1 else share
            else:
                share = tally.steps / self.settings["local_steps"]
        return tally

    def _step(self, batches: Iterator[Any], progress: float, tally: Tally) -> bool:
        self.optimizer.zero_grad()
        counts = []
        for batch in islice(batches, self.settings["accumulate"]):
            loss, count = self._loss(to_device(batch, self.device), tally)
            counts.append(count)
            # Batches weigh by their samples, as they would inside one larger batch.
            (loss if len(counts) == 1 else loss * (count / _at_least_one(counts[0]))).backward()
        if not counts:
            return False
        if len(counts) > 1:
            scale = _at_least_one(counts[0]) / _at_least_one(sum(counts))
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameter.grad.mul_(scale)

        if self.job.has("lr_scale"):
            factor = float(self.job.call("lr_scale", progress=progress))
            for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
                group["lr"] = rate * factor
        if self.job.has("before_step"):
            self.job.call("before_step", model=self.model)
        self.optimizer.step()
        if self.job.has("after_step"):
            self.job.call("after_step", model=self.model)
        tally.steps += 1
        tally.lr = self.optimizer.param_groups[0]["lr"]
        return True

    def _loss(self, batch: Any, tally: Tally) -> tuple[Tensor, Any]:
        bf16 = self.settings["precision"] == "bf16"
        with torch.autocast(self.device.type, torch.bfloat16) if bf16 else nullcontext():
            if self.job.has("compute_loss"):
                result = self.job.call("compute_loss", model=self.forward, batch=batch)
            elif isinstance(batch, list | tuple) and len(batch) == 2:
                result = nn.functional.cross_entropy(self.forward(batch[0]), batch[1])
            else:
                raise JobError("A batch is not a pair of inputs and targets. Add compute_loss(model, batch).")
        figures = result if isinstance(result, Mapping) else {"loss": result}
        loss = figures.get("loss")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise JobError('compute_loss must return a scalar tensor, or a dict that has one as "loss".')
        count = figures["samples"] if "samples" in figures else sample_count(batch)
        if count is None:
            raise JobError(
                'A batch has no tensor to count. Return {"loss": ..., "samples": n} from compute_loss.'
            )
        tally.add(figures, count)
        return loss, count


def _at_least_one(count: Any) -> Any:
    return count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)
