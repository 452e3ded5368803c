"""The inner loop: ordinary PyTorch training, with no wait for the device until the round ends."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from scheduler_app.worker.data import sample_count, to_device
from scheduler_app.worker.group import Group
from scheduler_app.worker.job import Job, JobError
from scheduler_app.worker.tally import Tally


class Stepper:
    def __init__(self, job: Job, model: nn.Module, settings: dict[str, Any], group: Group) -> None:
        self.job, self.model, self.settings, self.group = job, model, settings, group
        self.device: torch.device = job.context["device"]
        self.forward: Any = torch.compile(model) if settings["compile"] else model
        self.figures = group.averaging_gradients(model, self._figures)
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
                share = self.group.leaders((time.monotonic() - began) / seconds)
                # Stop at the step that ends nearest to the time allowed.
                share = 1 if share * (1 + 0.5 / tally.steps) >= 1 else share
            else:
                share = tally.steps / self.settings["local_steps"]
        return tally

    def _step(self, batches: Iterator[Any], progress: float, tally: Tally) -> bool:
        self.optimizer.zero_grad()
        accumulate = self.settings["accumulate"]
        counts: list[Any] = []
        for batch in islice(batches, accumulate):
            with self.group.accumulating(self.figures) if len(counts) + 1 < accumulate else nullcontext():
                loss, count = self._loss(batch, tally)
                counts.append(self.group.mean(count))
                # Batches weigh by their samples, as they would inside one larger batch.
                is_only = len(counts) == self.group.size == 1
                (loss if is_only else loss * (count / _not_zero(counts[0]))).backward()
        if not counts:
            return False
        if len(counts) > 1:
            scale = _not_zero(counts[0]) / _not_zero(sum(counts))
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

    def _figures(self, batch: Any) -> dict[str, Any]:
        bf16 = self.settings["precision"] == "bf16"
        with torch.autocast(self.device.type, torch.bfloat16) if bf16 else nullcontext():
            if self.job.has("compute_loss"):
                result = self.job.call("compute_loss", model=self.forward, batch=batch)
            else:
                inputs, targets = _pair(batch)
                result = nn.functional.cross_entropy(self.forward(inputs), targets)
        return dict(result) if isinstance(result, Mapping) else {"loss": result}

    def _loss(self, batch: Any, tally: Tally) -> tuple[Tensor, Any]:
        figures = self.figures(batch := to_device(batch, self.device))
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


def _pair(batch: Any) -> Any:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        example = ", such as `return model(**batch).loss`" if isinstance(batch, Mapping) else ""
        raise JobError(
            f"A batch is not a pair of inputs and targets. Add compute_loss(model, batch){example}."
        )
    if isinstance(batch[1], int) or getattr(batch[1], "ndim", None) == 0:
        raise JobError(
            "make_data gives single samples, but a list or an iterable must hold batches. "
            "Return a Dataset, or add collate(samples) to have a list dealt out."
        )
    return batch


def _not_zero(count: Any) -> Any:
    return count + (count == 0)
