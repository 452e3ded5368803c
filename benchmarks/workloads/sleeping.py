"""A large model whose step is a sleep, as a GPU's is to its host. It logs when it works, by its own clock."""

import os
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def make_model(megabytes: float) -> nn.Module:
    model = nn.Linear(1, 2)
    for index in range(25):
        model.register_parameter(f"ballast{index}", nn.Parameter(torch.randn(int(megabytes * 10_000))))
    return model


def make_data() -> TensorDataset:
    return TensorDataset(torch.randn(10_000, 1), torch.randint(2, (10_000,)))


def make_optimizer(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW([model.weight, model.bias], lr=lr)


def after_step(rank: int, step_seconds: float, folder: str) -> None:
    work(folder, rank, "step", step_seconds)
    if is_asked(folder, f"stall-{rank}"):
        work(folder, rank, "stall", 10)
    if is_asked(folder, f"die-{rank}"):
        os._exit(1)


def evaluate(rank: int, evaluation_seconds: float, folder: str) -> dict[str, Tensor]:
    work(folder, rank, "evaluate", 10 if is_asked(folder, "evaluate") else evaluation_seconds)
    return {"loss": torch.zeros(())}


def work(folder: str, rank: int, kind: str, seconds: float) -> None:
    began = time.time()
    time.sleep(seconds)
    with Path(folder, "work").open("a") as log:
        log.write(f"{rank} {kind} {began} {time.time()}\n")


def is_asked(folder: str, name: str) -> bool:
    if asked := Path(folder, name).exists():
        Path(folder, name).unlink()
    return asked
