"""Loads `init-from`'s safetensors file. A node need not have that library, and the format is small."""

from __future__ import annotations

import json
from pathlib import Path

import torch
from torch import Tensor, nn

from scheduler_app.protocol.layout import OUTSIDE
from scheduler_app.protocol.tensors import DTYPE_CODES, DTYPES, HOST, bytes_of, same_bytes
from scheduler_app.worker.errors import JobError
from scheduler_app.worker.model.model_state import EXTRA_STATE, ModelState

DTYPES_BY_CODE = {code: DTYPES[name] for name, code in DTYPE_CODES.items()}
ADVICE = "Use the parameters that those weights were trained with."


def load_starting_weights(model: nn.Module, path: Path) -> None:
    state = ModelState(model)
    tensors = {name: tensor for name, tensor in state.tensors().items() if not name.startswith(OUTSIDE)}
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
        unwanted = {"__metadata__", *state.quantized.scales}
        entries = {name: entry for name, entry in header.items() if name not in unwanted}
        _check(state, tensors, {name: tuple(entry["shape"]) for name, entry in entries.items()})
        start = file.tell()
        for name, entry in entries.items():
            stored = torch.empty(entry["shape"], dtype=_dtype(name, entry["dtype"]), device=HOST)
            file.seek(start + entry["data_offsets"][0])
            file.readinto(bytes_of(stored))
            # Other codes would be read with the scales of these.
            if name in state.quantized.scaled and not same_bytes(stored, tensors[name].detach().cpu()):
                raise JobError(f"init-from has another quantized {name} than the model. {ADVICE}")
            state.write(name, tensors[name], stored)


def _check(state: ModelState, tensors: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if name not in tensors:
            raise JobError(f"init-from holds {name}, which the model does not have. {ADVICE}")
        expected = tuple(tensors[name].shape)
        if shape != expected and not name.endswith(EXTRA_STATE):
            raise JobError(f"init-from has {name} as {shape}, the model as {expected}. {ADVICE}")
    covered = {id(tensors[name]) for name in shapes}
    for name, tensor in tensors.items():
        if id(tensor) not in covered and not state.starts_frozen(name, tensor):
            raise JobError(f"init-from lacks the model's {name}. {ADVICE}")


def _dtype(name: str, code: str) -> torch.dtype:
    if code not in DTYPES_BY_CODE:
        raise JobError(f"init-from stores {name} as {code}. Save it as fp32, fp16 or bf16.")
    return DTYPES_BY_CODE[code]
