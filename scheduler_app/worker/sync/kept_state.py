"""The optimizers' state, kept on the node from a stop until the run is resumed there."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from scheduler_app.protocol.tensors import HOST


def keep(path: Path, optimizers: Sequence[Any]) -> None:
    """Training may be in the middle of a step, which at worst leaves some moments one step ahead."""
    states = [optimizer.state_dict()["state"] for optimizer in optimizers]
    if any(states):
        draft = path.with_suffix(".part")
        torch.save((_outline(optimizers), states), draft)
        draft.rename(path)


def take_up(path: Path, optimizers: Sequence[Any]) -> bool:
    """False if there is none that fits."""
    try:
        outline, states = torch.load(path, HOST, weights_only=True)
        if outline != _outline(optimizers):
            return False
        for optimizer, state in zip(optimizers, states, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    except Exception:  # it is missing, or holds more than tensors and numbers
        return False
    return True


def _outline(optimizers: Sequence[Any]) -> list[Any]:
    """A state goes by position, and mended code may have another optimizer, or other groups."""
    return [
        (
            type(optimizer).__name__,
            [[tuple(weight.shape) for weight in group["params"]] for group in optimizer.param_groups],
        )
        for optimizer in optimizers
    ]
