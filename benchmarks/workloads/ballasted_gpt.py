# /// script
# [tool.roundhouse]
# batch-size = 8
# lr = 3e-3
# ///
"""jobs/char_gpt.py, with steps padded by a sleep and with ballast: weights that travel but do nothing.

Links that were scaled down to the bare model would be filled by our messages, which are nothing beside a real
model's weights. Each module gets ballast in proportion, so each fragment still has its share of what trains.
It runs from a copy of that file's folder.
"""

import time

import char_gpt
import torch
from char_gpt import before_step, evaluate, lr_scale, make_data, make_optimizer  # noqa: F401
from torch import Tensor, nn

step_began = 0.0


def make_model(ballast: int = 0, context: int = 32) -> nn.Module:
    model = char_gpt.make_model(context=context)
    for module in model.modules():
        own = sum(weight.numel() for weight in module.parameters(recurse=False))
        if own and ballast and module is not model.head:  # that one shares its weights
            module.register_parameter("ballast", nn.Parameter(torch.zeros(ballast * own)))
    return model


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    global step_began
    step_began = time.monotonic()
    return char_gpt.compute_loss(model, batch)


def after_step(step_seconds: float = 0.0) -> None:
    time.sleep(max(0.0, step_began + step_seconds - time.monotonic()))
