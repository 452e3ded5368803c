# /// script
# [tool.roundhouse]
# batch-size = 8
# lr = 3e-3
# ///
"""jobs/char_gpt.py at a constant rate, each step padded with sleep so that four workers fit on two cores.

It runs from a copy of that file's folder.
"""

import time

import char_gpt
from char_gpt import before_step, evaluate, make_data, make_model, make_optimizer  # noqa: F401
from torch import Tensor, nn

STEP_SECONDS = 0.03
step_began = 0.0


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    global step_began
    step_began = time.monotonic()
    return char_gpt.compute_loss(model, batch)


def after_step() -> None:
    time.sleep(max(0.0, step_began + STEP_SECONDS - time.monotonic()))
