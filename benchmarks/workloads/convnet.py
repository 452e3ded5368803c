# /// script
# [tool.roundhouse]
# include = ["data/mnist/*"]
# batch-size = 8
# lr = 0.03
# ///
"""A small convolutional network with BatchNorm and SGD, on shifted digits. It runs beside jobs/mnist.py."""

import torch
from mnist import evaluate, make_data, make_optimizer  # noqa: F401
from torch import Tensor, nn


def make_model() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
        )

    blocks = block(1, 16), block(16, 32), block(32, 64)
    return nn.Sequential(nn.Unflatten(1, (1, 28)), *blocks, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    images = torch.stack([image.roll(torch.randint(-2, 3, (2,)).tolist(), (0, 1)) for image in batch[0]])
    return nn.functional.cross_entropy(model(images), batch[1])


def lr_scale(progress: float) -> float:
    return 1 - progress
