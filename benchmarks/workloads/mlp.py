"""A plain network on made-up data. The peers import this file too, so all do the same work."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

INPUTS, CLASSES, BATCHES = 784, 10, 100


def make_model(hidden: int = 128, layers: int = 1) -> nn.Module:
    blocks = [(nn.Linear(hidden if index else INPUTS, hidden), nn.ReLU()) for index in range(layers)]
    return nn.Sequential(*(module for block in blocks for module in block), nn.Linear(hidden, CLASSES))


def make_data(rank: int, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    teacher = torch.randn(INPUTS, CLASSES, generator=torch.Generator().manual_seed(0))
    inputs = torch.randn(BATCHES, batch_size, INPUTS, generator=torch.Generator().manual_seed(1 + rank))
    batches = list(zip(inputs, (inputs @ teacher).argmax(-1), strict=True))
    while True:
        yield from batches
