"""Copies between host and device.

On CUDA they use pinned memory and a side stream, so no kernel waits for them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from scheduler_app.protocol.frames import CHUNK
from scheduler_app.protocol.tensors import HOST


class Copier:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._staging = self.empty_like(torch.empty(CHUNK, dtype=torch.uint8, device=HOST))

    def empty_like(self, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST, pin_memory=self._stream is not None)

    def to_host(self, tensor: Tensor) -> Tensor:
        """Nothing may write to `tensor` any more. The result may be read after `wait`."""
        if self._stream is None:
            return tensor.cpu()
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        tensor.record_stream(self._stream)  # or its memory could be reused before it has been read
        with torch.cuda.stream(self._stream):
            return self.empty_like(tensor).copy_(tensor, non_blocking=True)

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def to_device(self, tensor: Tensor) -> Tensor:
        """The copy runs beside the kernels that are queued already, and later ones wait for it."""
        if self._stream is None:
            return tensor.to(self.device)
        with torch.cuda.stream(self._stream):
            copy = tensor.to(self.device, non_blocking=True)
        current = torch.cuda.current_stream(self.device)
        current.wait_stream(self._stream)
        copy.record_stream(current)
        return copy

    def staged(self, encoded: Tensor) -> Tensor:
        """A piece's bytes on the host. They last until the next call."""
        return self._staging[: len(encoded)].copy_(encoded) if encoded.is_cuda else encoded
