"""One step of a job: ordinary PyTorch training, with no wait for the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from scheduler_app.protocol.messages import Training
from scheduler_app.worker.errors import JobError
from scheduler_app.worker.jobs.data import Batch, to_device
from scheduler_app.worker.jobs.job import Job
from scheduler_app.worker.jobs.optimizers import Optimizers
from scheduler_app.worker.metrics.tally import Tally
from scheduler_app.worker.model.group import Group
from scheduler_app.worker.model.model_state import ModelState


class Stepper:
    def __init__(self, job: Job, model: nn.Module, settings: Training, group: Group) -> None:
        self.job = job
        self.model = model
        self.settings = settings
        self.group = group
        self.device: torch.device = job.context["device"]
        self.forward: Any = torch.compile(model) if settings["compile"] else model
        self.optimizers = Optimizers(job, model, settings["lr"])
        self.state = ModelState(model, self.optimizers.all, vars(job.module))
        self.spare: Batch | None = None  # to take the place of a bad one
        self.figures: Any = self._figures
        self.measure: Callable[[], None] = lambda: None  # sees the gradients before any clipping
        self._trainable: list[bool] = []

    def step(self, batches: Iterable[Batch], tally: Tally) -> bool:
        """False if there was no batch."""
        if not self._compute_gradients(batches, tally):
            return False
        self._apply_gradients(tally)
        return True

    def careful_step(self, batches: list[Batch], tally: Tally) -> bool:
        """Like `step`, but waits to see that the loss and gradients are finite. True if the batches were bad.

        Bad batches give way to one that was good. If that fails too, the weights are at fault, not the data.
        """
        is_to_blame = False
        for is_second_try in (False, True):
            buffers = [buffer.detach().clone() for buffer in self.model.buffers()]
            figures = Tally()
            tried = [self.spare or batches[0]] * len(batches) if is_second_try else batches
            self._compute_gradients(tried, figures)
            loss_is_finite = all(math.isfinite(loss) for loss, _ in figures.values["loss"])
            losses_are_finite = all(self.group.all_gather(loss_is_finite))
            if losses_are_finite and self._gradients_are_finite():
                if is_second_try:
                    tally.skipped += 1
                else:
                    self.spare = batches[0]
                tally.has_diverged = False
                tally.absorb(figures)
                self._apply_gradients(tally)
                return is_to_blame
            is_to_blame = losses_are_finite or not loss_is_finite  # or else another process's batch is
            for buffer, saved in zip(self.model.buffers(), buffers, strict=True):
                buffer.data.copy_(saved)
        tally.absorb(figures)
        tally.has_diverged = True
        return False

    def _gradients_are_finite(self) -> bool:
        gradients = [weight.grad for weight in self.optimizers.parameters if weight.grad is not None]
        return all(gradient.sum(dtype=torch.float32).isfinite() for gradient in gradients)

    def _compute_gradients(self, batches: Iterable[Batch], tally: Tally) -> bool:
        self.optimizers.train()
        self.optimizers.zero_grad()
        if self.group.size > 1:  # DDP averages only what required a gradient when it was made
            trainable = [weight.requires_grad for weight in self.model.parameters()]
            if trainable != self._trainable:
                self.figures = self.group.averaging_gradients(self.state, self._figures)
                self._trainable = trainable
        accumulate = self.settings["accumulate"]
        counts: list[Any] = []
        for batch in batches:
            if self.spare is None:
                self.spare = batch
            is_last = len(counts) + 1 >= accumulate
            with nullcontext() if is_last else self.group.accumulating(self.figures):
                loss, count = self._loss(batch, tally)
                counts.append(self.group.mean(count))
                # Batches weigh by their samples, as they would inside one larger batch. The total is not
                # known yet, so each is weighed against the first, and the sum is scaled afterwards.
                is_only = len(counts) == self.group.size == 1
                weighted = loss if is_only else loss * (count / _not_zero(counts[0]))
                weighted.backward()
        if len(counts) > 1:
            scale = _not_zero(counts[0]) / _not_zero(sum(counts))
            for parameter in self.optimizers.parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(scale)
        return bool(counts)

    def _apply_gradients(self, tally: Tally) -> None:
        self.measure()
        if self.job.has("before_step"):
            self.job.call("before_step", model=self.model)
        self.optimizers.step()
        if self.job.has("after_step"):
            self.job.call("after_step", model=self.model)
        tally.lr = self.optimizers.groups[0]["lr"] * self.optimizers.scale

    def give_shapes(self, batch: Batch) -> None:
        """Lazy modules take theirs from a first batch, which must leave no other trace."""
        with torch.no_grad(), evaluating(self.model):
            self._figures(to_device(batch.content, self.device))

    def _figures(self, batch: Any) -> dict[str, Any]:
        bf16 = self.settings["precision"] == "bf16"
        with torch.autocast(self.device.type, torch.bfloat16) if bf16 else nullcontext():
            if self.job.has("compute_loss"):
                result = self.job.call("compute_loss", model=self.forward, batch=batch)
            else:
                inputs, targets = _pair(batch)
                result = nn.functional.cross_entropy(self.forward(inputs), targets)
        return dict(result) if isinstance(result, Mapping) else {"loss": result}

    def _loss(self, batch: Batch, tally: Tally) -> tuple[Tensor, Any]:
        figures = self.figures(to_device(batch.content, self.device))
        loss = figures.get("loss")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise JobError('compute_loss must return a scalar tensor, or a dict that has one as "loss".')
        count = figures.get("samples", batch.size)
        if count is None:
            raise JobError(
                'A batch has no tensor to count. Return {"loss": ..., "samples": n} from compute_loss.'
            )
        tally.add(figures, count)
        return loss, count


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    yield
    model.train()  # a module may do more in its `train` than set the flag
    for module, mode in modes:
        module.training = mode


def begin_training(model: nn.Module) -> None:
    """What the job put in eval mode stays so. But a whole model that arrives in it is meant to train."""

    def kept(module: nn.Module) -> Iterator[nn.Module]:
        # These load in eval mode.
        is_pretrained = hasattr(module, "from_pretrained") and hasattr(module, "config")
        if not module.training:
            is_whole_model = module is model or is_pretrained
            if is_whole_model and _trains(module):
                return
            yield module
        for child in module.children():
            yield from kept(child)

    in_eval_mode = list(kept(model))
    model.train()
    for module in in_eval_mode:
        module.training = False


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _pair(batch: Any) -> Any:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        example = ", such as `return model(**batch).loss`" if isinstance(batch, Mapping) else ""
        raise JobError(
            f"A batch is not a pair of inputs and targets. Add compute_loss(model, batch){example}."
        )
    if isinstance(batch[1], int) or getattr(batch[1], "ndim", None) == 0:
        raise JobError(
            "make_data gives single samples, but a list or an iterable must hold batches. "
            "Return a Dataset, or add collate(samples) to have them batched."
        )
    return batch


def _not_zero(count: Any) -> Any:
    """A count may be a tensor on the GPU, for which an `if` would wait."""
    return count + (count == 0)
