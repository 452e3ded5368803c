"""Every tensor that training may change, by name, and the role of each.

That is the model's state, and any parameter that only an optimizer knows. quantized.py has the exceptions.
A role follows what training does:

    frozen    -> trainable   once it requires a gradient
    frozen    -> buffer      once it changes by other means, as a momentum teacher does
    trainable -> buffer      once it has been frozen for a round. A buffer travels only if it changes
    buffer    -> trainable   once it requires a gradient again

The coordinator has the last word on roles and shapes, since a restarted worker builds the first model.
"""

from __future__ import annotations

import io
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from scheduler_app.protocol.layout import BUFFER, FROZEN, OUTSIDE, TRAINABLE, TensorSpec
from scheduler_app.protocol.tensors import DTYPES, HOST, bytes_of
from scheduler_app.worker.errors import JobError
from scheduler_app.worker.model.digests import Digests
from scheduler_app.worker.model.quantized import QuantizedLayers, unwrapped

EXTRA_STATE = "_extra_state"
EXTRA_STATE_BLOCK = 4096  # it is padded, so that a growing counter does not change its shape
HASHING_SHARE = 0.02  # of the time


class ModelState:
    def __init__(
        self, model: nn.Module, optimizers: Iterable[Any] = (), names: Mapping[str, Any] = {}
    ) -> None:
        """`names` are the user's variables, from which a parameter outside the model gets its name."""
        self.model = model
        self.outside = _outside(model, optimizers, names)
        self.quantized = QuantizedLayers(model)
        self._digests = Digests()
        self._versions: dict[str, int] = {}
        self._hashing_due = 0.0

    def tensors(self) -> dict[str, Tensor]:
        """Looked up afresh, since a module may assign its buffers anew."""
        found: dict[str, Tensor] = {}
        for name, value in self.model.state_dict(keep_vars=True).items():
            if isinstance(value, Tensor):
                is_offloaded = value.is_meta and not value.requires_grad  # as a device_map may leave one
                if not (is_offloaded or name in self.quantized.scales):
                    found |= unwrapped(name, value)
            elif name.endswith(EXTRA_STATE):
                found[OUTSIDE + name] = _packed(name, value)
        return found | self.outside

    def starts_frozen(self, name: str, tensor: Tensor) -> bool:
        is_weight = isinstance(tensor, nn.Parameter) or name in self.quantized.constants
        return is_weight and not tensor.requires_grad

    def write(self, name: str, tensor: Tensor, value: Tensor) -> None:
        """`tensor` is what `tensors` gave for the name."""
        if not name.endswith(EXTRA_STATE):
            tensor.data.copy_(value)
            return
        path, _, _ = name.removeprefix(OUTSIDE).rpartition(".")
        state = _unpacked(value) if name.startswith(OUTSIDE) else value.to(tensor.device, copy=True)
        self.model.get_submodule(path).set_extra_state(state)

    def describe(self, before: Iterable[TensorSpec] = (), *, thoroughly: bool = False) -> list[TensorSpec]:
        """Reading a large backbone takes a while, so unless asked to it gets little of the time."""
        known = {spec.name: spec for spec in before}
        began = time.monotonic()
        hashes = thoroughly or began >= self._hashing_due
        specs = list(self._describe(known, hashes=hashes))
        if hashes and known:
            self._hashing_due = began + (time.monotonic() - began) / HASHING_SHARE
        if not any(spec.role == TRAINABLE and spec.count for spec in specs):
            if known:
                return list(known.values())
            raise JobError("The model has nothing to train. Give it a parameter that requires a gradient.")
        return specs

    def adopt(self, specs: list[TensorSpec], before: list[TensorSpec]) -> None:
        """Takes on the run's shapes, and freezes or unfreezes what the run has."""
        tensors = self.tensors()
        roles = {spec.name: spec.role for spec in before}
        for spec in specs:
            if spec.name.endswith(EXTRA_STATE) or spec.name in self.quantized.scales:
                continue
            tensor = tensors.get(spec.name)
            if tensor is None:  # a buffer that the first batch sets
                path, _, name = spec.name.rpartition(".")
                device = next(iter(tensors.values())).device
                self.model.get_submodule(path).register_buffer(name, spec.empty().to(device))
            elif not fits(tensor, spec):
                tensor.data = spec.empty().to(tensor.device)
            is_trainable = spec.role == TRAINABLE
            was_trainable = roles.get(spec.name) == TRAINABLE
            if isinstance(tensor, nn.Parameter) and is_trainable != was_trainable:
                tensor.requires_grad_(is_trainable)

    def _describe(self, known: dict[str, TensorSpec], *, hashes: bool) -> Iterator[TensorSpec]:
        tensors = self.tensors()
        names = dict[int, list[str]]()
        for name, tensor in tensors.items():
            names.setdefault(id(tensor), []).append(name)
        for name, *aliases in names.values():
            tensor = tensors[name]
            old = known.get(name)
            dtype = str(tensor.dtype).removeprefix("torch.")
            _check(name, tensor, dtype)
            has_moved = self._versions.get(name, -1) != tensor._version
            self._versions[name] = tensor._version
            role: Any = BUFFER
            digest = ""
            if (tensor.requires_grad and tensor.is_leaf) or (old and old.role == TRAINABLE and has_moved):
                role = TRAINABLE
            elif (old and old.role == FROZEN) or (not known and self.starts_frozen(name, tensor)):
                digest = old.digest if old and not (hashes or has_moved) else self._digests.of(name, tensor)
                if old and digest != old.digest:  # it has changed by other means, and so is a buffer
                    digest = ""
                else:
                    role = FROZEN
            yield TensorSpec(name, role, dtype, tuple(tensor.shape), tuple(aliases), digest)


def fits(tensor: Tensor | None, spec: TensorSpec) -> bool:
    return tensor is not None and tuple(tensor.shape) == spec.shape and tensor.dtype == DTYPES[spec.dtype]


def _check(name: str, tensor: Tensor, dtype: str) -> None:
    if nn.parameter.is_lazy(tensor):
        raise JobError(f"{name} has no shape yet. Run one batch through the model first: model(batch).")
    if tensor.layout != torch.strided or type(tensor).__name__ == "DTensor":
        raise JobError(f"{name} is not a whole, dense tensor. Register it with persistent=False, or use DDP.")
    if tensor.is_meta:
        raise JobError(f"{name} is offloaded, so it cannot be trained. Freeze it, or keep it on a device.")
    if tensor.numel() and not tensor.data_ptr():
        kind = type(tensor).__name__
        raise JobError(f"{name} is a {kind}, which cannot be merged. Train plain tensors, such as adapters.")
    if dtype not in DTYPES:
        raise JobError(f"{name} is {dtype}, which cannot be stored. Use float32 or complex64.")


def _outside(model: nn.Module, optimizers: Iterable[Any], names: Mapping[str, Any]) -> dict[str, Tensor]:
    inside = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    found = {id(weight): weight for group in groups for weight in group["params"] if id(weight) not in inside}
    called = {id(value): name for name, value in names.items() if isinstance(value, Tensor)}
    for name, value in names.items():
        if isinstance(value, nn.Module):
            called |= {id(weight): f"{name}.{own}" for own, weight in value.named_parameters()}
    return {OUTSIDE + called.get(key, f"parameter_{index}"): found[key] for index, key in enumerate(found)}


def _packed(name: str, value: Any) -> Tensor:
    """A module's extra state as bytes: its length, what torch saves of it, and padding."""
    file = io.BytesIO()
    torch.save(value, file)
    data = file.tell().to_bytes(8, "little") + file.getvalue()
    packed = torch.frombuffer(bytearray(data + bytes(-len(data) % EXTRA_STATE_BLOCK)), dtype=torch.uint8)
    try:
        _unpacked(packed)
    except Exception:
        raise JobError(
            f"{name} cannot travel. Let it hold only tensors, numbers, text, lists and dicts."
        ) from None
    return packed


def _unpacked(packed: Tensor) -> Any:
    """Another node made these bytes, so they may not name code."""
    data = bytes(bytes_of(packed))
    length = int.from_bytes(data[:8], "little")
    return torch.load(io.BytesIO(data[8 : 8 + length]), HOST, weights_only=True)
