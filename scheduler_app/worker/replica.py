"""A worker's copy of the model: loading the shared weights, and measuring what training changed."""

from __future__ import annotations

import time
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from scheduler_app.wire.codec import Codec
from scheduler_app.wire.frames import CHUNK
from scheduler_app.wire.layout import BUFFER, FROZEN, TRAINABLE, Layout, TensorSpec
from scheduler_app.wire.tensors import DTYPES, HOST, bytes_of, digest_of, same_bytes
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.job import JobError

FROZEN_CHECK_SHARE = 0.02  # of the time


class Replica:
    """The base weights and residuals stay in host memory, which is cheaper than the GPU's."""

    def __init__(self, model: nn.Module, device: torch.device, codec: Codec) -> None:
        self.model, self.device, self.codec = model, device, codec
        self.layout = Layout(_describe(model))
        if not self.layout.count:
            raise JobError("The model has nothing to train. Give it a parameter that requires a gradient.")
        self.trainable = self._tensors(self.layout.trainable)
        self.pinned = device.type == "cuda"
        self.base = torch.zeros(self.layout.count, dtype=torch.float32, device=HOST)
        self.base_parts = self.layout.split(self.base)
        self.base_buffers = [spec.empty() for spec in self.layout.buffers]
        self.staging = torch.empty(CHUNK, dtype=torch.uint8, device=HOST, pin_memory=self.pinned)
        # What compression has left out so far, and what it will have once the last update is accepted.
        self.residual, self.next_residual = (
            self.base.new_zeros(self.layout.count if codec.lossy else 0) for _ in range(2)
        )
        self.frozen_check_due = 0.0

    def receive_base(self, channel: Channel, sync: dict[str, Any]) -> str:
        """Brings the base up to date and loads it. Returns its digest, where compression calls for one."""
        if sync["weights"] == "whole":
            channel.receive_into(bytes_of(self.base))
        elif sync["weights"] == "step":
            for piece in self.layout.pieces:
                encoded = self.staging[: self.codec.size(piece)]
                channel.receive_into(bytes_of(encoded))
                self.base[piece.flat].add_(self.codec.decode(piece, encoded))
        for index in sync["buffers"]:
            channel.receive_into(bytes_of(self.base_buffers[index]))
        self._load(self.base_parts, self.base_buffers)
        return digest_of(self.base) if self.codec.lossy else ""

    def receive_for_evaluation(self, channel: Channel) -> None:
        flat = torch.empty_like(self.base) if self.codec.lossy else self.base
        buffers = [spec.empty() for spec in self.layout.buffers]
        for tensor in (flat, *buffers):
            channel.receive_into(bytes_of(tensor))
        self._load(self.layout.split(flat), buffers)

    def everything(self, *, frozen: bool) -> tuple[int, Iterator[memoryview]]:
        """The size and bytes of the trainable weights as fp32, the buffers, and perhaps the frozen ones."""
        specs = self.layout.buffers + (self.layout.frozen if frozen else [])
        tensors = chain((tensor.detach().float() for tensor in self.trainable), self._tensors(specs))
        return 4 * self.layout.count + sum(spec.nbytes for spec in specs), map(bytes_of, tensors)

    def update(self) -> tuple[list[int], int, Iterator[memoryview]]:
        """The buffers that changed, then the size and bytes of base minus weights and those buffers."""
        changed = {}
        for index, buffer in enumerate(self._tensors(self.layout.buffers)):
            if not same_bytes(buffer := buffer.detach().cpu(), self.base_buffers[index]):
                changed[index] = buffer
        size = self.codec.total_size(self.layout.pieces) + self.layout.buffer_bytes(list(changed))
        return list(changed), size, chain(self._encoded_change(), map(bytes_of, changed.values()))

    def settle(self, verdict: str) -> None:
        """Learns what became of the last update."""
        if verdict == "merged":
            self.residual, self.next_residual = self.next_residual, self.residual
        elif verdict == "not finite":
            self.residual.zero_()

    def check_frozen(self, *, now: bool) -> None:
        """Hashing a large backbone takes seconds, so between evaluations it gets little of the time."""
        began = time.monotonic()
        if not self.layout.frozen or (began < self.frozen_check_due and not now):
            return
        for spec, tensor in zip(self.layout.frozen, self._tensors(self.layout.frozen), strict=True):
            if digest_of(tensor) != spec.digest:
                raise JobError(
                    f"The frozen parameter {spec.name} changed in training, and frozen ones are not merged. "
                    "Let it require a gradient from the start, or make it a buffer."
                )
        self.frozen_check_due = began + (time.monotonic() - began) / FROZEN_CHECK_SHARE

    def _encoded_change(self) -> Iterator[memoryview]:
        values = torch.empty(0)
        for piece in self.layout.pieces:
            if piece.within.start == 0:
                values = self.trainable[piece.tensor].detach().reshape(-1)
            # Measured from the base as the model held it, or a cast's error would pass for learning.
            start = self.base[piece.flat].to(self.device).to(values.dtype)
            change = start.float() - values[piece.within].float()
            if self.codec.lossy:
                change += self.residual[piece.flat].to(self.device)
            encoded = self.codec.encode(piece, change)
            if self.codec.lossy:
                self.next_residual[piece.flat] = change - self.codec.decode(piece, encoded)
            yield bytes_of(self.staging[: len(encoded)].copy_(encoded) if self.pinned else encoded)

    @torch.no_grad()
    def _load(self, weights: list[Tensor], buffers: list[Tensor]) -> None:
        targets = [*self.trainable, *self._tensors(self.layout.buffers)]
        for target, source in zip(targets, [*weights, *buffers], strict=True):
            target.copy_(source)

    def _tensors(self, specs: list[TensorSpec]) -> list[Tensor]:
        """Looked up afresh, since a module may assign its buffers anew."""
        state = self.model.state_dict(keep_vars=True) if specs else {}
        for spec in specs:
            tensor = state.get(spec.name)
            if tensor is None or tuple(tensor.shape) != spec.shape or tensor.dtype != DTYPES[spec.dtype]:
                raise JobError(
                    f"{spec.name} changed its shape or type in training. Register it with persistent=False."
                )
        return [state[spec.name] for spec in specs]


def _describe(model: nn.Module) -> Iterator[TensorSpec]:
    names: dict[int, list[str]] = {}
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise JobError(f"{name} in the model's state is not a dense tensor, so it cannot be merged.")
        if nn.parameter.is_lazy(tensor):
            raise JobError(f"{name} has no shape yet. Run one batch through the model inside make_model.")
        names.setdefault(id(tensor), []).append(name)
    for name, *aliases in names.values():
        tensor = state[name]
        role = (
            BUFFER if not isinstance(tensor, nn.Parameter) else TRAINABLE if tensor.requires_grad else FROZEN
        )
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype not in DTYPES or (role == TRAINABLE and not tensor.is_floating_point()):
            raise JobError(f"{name} is {dtype}, which cannot be merged. Keep it as real floating point.")
        digest = digest_of(tensor) if role == FROZEN else ""
        yield TensorSpec(name, role, dtype, tuple(tensor.shape), tuple(aliases), digest)
