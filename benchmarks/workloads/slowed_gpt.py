# /// script
# [tool.roundhouse]
# batch-size = 8
# lr = 3e-3
# ///
"""jobs/char_gpt.py, with one rank slowed by sleeping. It runs from a copy of that file's folder."""

import time

import char_gpt
from char_gpt import before_step, make_data, make_model, make_optimizer  # noqa: F401
from torch import Tensor, nn

step_began = 0.0


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    global step_began
    step_began = time.monotonic()
    return char_gpt.compute_loss(model, batch)


def after_step(rank: int, slow_rank: int = 1, slowdown: float = 4.0) -> None:
    if rank == slow_rank:
        time.sleep((slowdown - 1) * (time.monotonic() - step_began))
