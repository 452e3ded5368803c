"""Stands in for a GPU's work: a model of four values, and a sleep in each step."""

import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn


def make_model() -> nn.Module:
    return nn.Linear(1, 2)


def make_data() -> Iterator[tuple[Tensor, Tensor]]:
    while True:
        yield torch.tensor([[-1.0], [1.0]]), torch.tensor([0, 1])


def after_step(pause: float = 0.0) -> None:
    time.sleep(pause)
