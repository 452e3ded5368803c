"""Loads `init-from`'s safetensors file. A node need not have that library, and the format is small."""

from __future__ import annotations

import json
from pathlib import Path

import torch
from torch import nn

from scheduler_app.protocol.tensors import DTYPES, HOST, bytes_of
from scheduler_app.worker.errors import JobError

NAMES = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool"}


@torch.no_grad()
def load_starting_weights(model: nn.Module, path: Path) -> None:
    state = model.state_dict(keep_vars=True)
    with path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        entries.pop("__metadata__", None)
        _check(state, {name: tuple(entry["shape"]) for name, entry in entries.items()})
        start = file.tell()
        for name, entry in entries.items():
            stored = torch.empty(entry["shape"], dtype=_dtype(name, entry["dtype"]), device=HOST)
            file.seek(start + entry["data_offsets"][0])
            file.readinto(bytes_of(stored))
            state[name].copy_(stored)


def _check(state: dict[str, torch.Tensor], shapes: dict[str, tuple[int, ...]]) -> None:
    advice = "Use the parameters that those weights were trained with."
    for name, shape in shapes.items():
        if name not in state:
            raise JobError(f"init-from holds {name}, which the model does not have. {advice}")
        if shape != tuple(state[name].shape):
            raise JobError(
                f"init-from has {name} as {shape}, the model as {tuple(state[name].shape)}. {advice}"
            )
    covered = {id(state[name]) for name in shapes}
    for name, tensor in state.items():
        is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        if id(tensor) not in covered and not is_frozen:
            raise JobError(f"init-from lacks the model's {name}. {advice}")


def _dtype(name: str, code: str) -> torch.dtype:
    letters = code.rstrip("0123456789")
    if (dtype := DTYPES.get(NAMES.get(letters, "") + code[len(letters) :])) is None:
        raise JobError(f"init-from stores {name} as {code}. Save it as fp32, fp16 or bf16.")
    return dtype
