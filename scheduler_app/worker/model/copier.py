"""Copies between the host and the devices that a model lies on, which may be several.

On CUDA they use pinned memory and a side stream of each GPU, so no kernel waits for them.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from scheduler_app.protocol.tensors import HOST


class Copier:
    def __init__(self, devices: Iterable[torch.device]) -> None:
        gpus = {device for device in devices if device.type == "cuda"}
        self._streams = {gpu: torch.cuda.Stream(gpu) for gpu in gpus}

    def empty_like(self, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST, pin_memory=bool(self._streams))

    def to_host(self, tensor: Tensor) -> Tensor:
        """Nothing may write to `tensor` any more. The result may be read after `wait`."""
        stream = self._streams.get(tensor.device)
        if stream is None:
            return tensor.cpu()
        stream.wait_stream(torch.cuda.current_stream(tensor.device))
        tensor.record_stream(stream)  # or its memory could be reused before it has been read
        with torch.cuda.stream(stream):
            return self.empty_like(tensor).copy_(tensor, non_blocking=True)

    def wait(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()

    def to_device(self, tensor: Tensor, device: torch.device) -> Tensor:
        """The copy runs beside the kernels that are queued already, and later ones wait for it."""
        stream = self._streams.get(device)
        if stream is None:
            return tensor.to(device)
        with torch.cuda.stream(stream):
            copy = tensor.to(device, non_blocking=True)
        current = torch.cuda.current_stream(device)
        current.wait_stream(stream)
        copy.record_stream(current)
        return copy
