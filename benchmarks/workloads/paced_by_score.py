"""A step is a sleep that follows the score of the stand-in's GPU, which has no GPU to be faster with."""

import os
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 20_000), nn.Linear(20_000, 2))


def make_data() -> TensorDataset:
    return TensorDataset(torch.randn(10_000, 4), torch.randint(2, (10_000,)))


def after_step(seconds_at_score_100: float = 0.5) -> None:
    time.sleep(seconds_at_score_100 * 100 / float(os.environ["STANDIN_GPU_SPEED"]))
