"""Lets the coordinator see whether workers train on the same batches."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from scheduler_app.protocol.messages import FirstStep
from scheduler_app.protocol.tensors import digest_of
from scheduler_app.worker.jobs.data import tensors_in
from scheduler_app.worker.scripts.script_run import ScriptRun


def send_fingerprints(run: ScriptRun, batch: Any, optimizer: Optimizer | None) -> None:
    """Digests of the first batch, and of a few gradients."""
    groups = optimizer.param_groups if optimizer else []
    weights = [weight for group in groups for weight in group["params"]]
    gradients = [
        weight.grad for weight in weights[-4:] if weight.grad is not None and not weight.grad.is_sparse
    ]
    telling = [gradient for gradient in gradients if gradient.any() and gradient.isfinite().all()]
    inputs = [tensor for tensor in tensors_in(batch) if tensor.layout == torch.strided]
    if run.group.leads:
        run.channel.send(FirstStep([digest_of(*tensors) for tensors in (inputs, telling) if tensors]))
