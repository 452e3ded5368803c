"""The processes of one worker, which train as one. The first leads: only it hears from the coordinator."""

from __future__ import annotations

import os
import pickle
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from scheduler_app.protocol.messages import Workspace
from scheduler_app.protocol.tensors import HOST, bytes_of
from scheduler_app.worker.model.model_state import ModelState
from scheduler_app.worker.processes import LOOPBACK_ONLY

Value = TypeVar("Value")
Forward = Callable[[Any], Any]
FOREVER = timedelta(days=365)  # the coordinator's timeouts decide when a worker has hung


class Group:
    """A worker of one process, which has nobody to agree with."""

    index = 0
    size = 1

    @property
    def leads(self) -> bool:
        return self.index == 0

    def broadcast(self, value: Value) -> Value:
        """The value that the leader gives."""
        return value

    def all_gather(self, value: Value) -> list[Value]:
        """The values that all give, in their order."""
        return [value]

    def mean(self, count: Any) -> Any:
        return count

    def copy_from_leader(self, state: ModelState, names: list[str] | None) -> None:
        """Gives every process those tensors of the leader's."""

    def averaging_gradients(self, state: ModelState, forward: Forward) -> Forward:
        return forward

    def accumulating(self, forward: Forward) -> AbstractContextManager[None]:
        """Encloses a batch whose gradients can wait for the next one's."""
        return nullcontext()


class DistributedGroup(Group):
    def __init__(self, index: int, size: int, device: torch.device, rendezvous: str) -> None:
        self.index = index
        self.size = size
        self.device = device
        os.environ.update(LOOPBACK_ONLY)
        backend = "gloo"
        if device.type == "cuda":
            torch.cuda.set_device(device)
            backend = "cpu:gloo,cuda:nccl"  # waiting for the next round must not keep a GPU spinning
        store = dist.FileStore(rendezvous, size)
        store.set_timeout(FOREVER)
        dist.init_process_group(backend, store=store, rank=index, world_size=size, timeout=FOREVER)

    def broadcast(self, value: Value) -> Value:
        box = [value]
        dist.broadcast_object_list(box, 0, device=torch.device("cpu"))
        return box[0]

    def all_gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    def mean(self, count: Any) -> Tensor:
        total = torch.zeros((), device=self.device) + count  # on the device, so that nothing waits for it
        dist.all_reduce(total)
        return total / self.size

    @torch.no_grad()
    def copy_from_leader(self, state: ModelState, names: list[str] | None) -> None:
        tensors = state.tensors() if names else {}
        for name in names or ():
            tensor = tensors.get(name)
            if tensor is not None and tensor.numel():
                whole = tensor.detach().contiguous()
                self._share(whole.view(-1).view(torch.uint8))  # not every type can be sent as it is
                state.write(name, tensor, whole)

    def _share(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, 0)

    def averaging_gradients(self, state: ModelState, forward: Forward) -> Forward:
        with warnings.catch_warnings():  # a node's torch may be too old for the newer name
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            return DistributedDataParallel(
                Loss(state, forward), broadcast_buffers=False, find_unused_parameters=True
            )

    def accumulating(self, forward: Forward) -> AbstractContextManager[None]:
        assert isinstance(forward, DistributedDataParallel)
        return forward.no_sync()


class SideGroup(DistributedGroup):
    """For a script, which makes torch's default group itself and may destroy it before the run is over."""

    def __init__(self, index: int, size: int, rendezvous: str) -> None:
        self.index = index
        self.size = size
        self.gloo: Any = dist.ProcessGroupGloo(dist.FileStore(rendezvous, size), index, size, FOREVER)

    def broadcast(self, value: Value, source: int = 0) -> Value:
        packed = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        size = torch.tensor(len(packed), device=HOST)
        self._share(size, source)
        if source != self.index:
            packed = packed.new_empty(int(size))
        self._share(packed, source)
        return pickle.loads(bytes_of(packed))

    def all_gather(self, value: Value) -> list[Value]:
        return [self.broadcast(value, source) for source in range(self.size)]

    def _share(self, tensor: Tensor, source: int = 0) -> None:
        self.gloo.broadcast(tensor, source).wait()


class Loss(nn.Module):
    """DDP wraps the whole loss, so the job keeps its plain model and may call any part of it."""

    def __init__(self, state: ModelState, figures: Forward) -> None:
        super().__init__()
        self.model = state.model
        self.figures = figures
        self.outside = nn.ParameterList(
            tensor for tensor in state.outside.values() if isinstance(tensor, nn.Parameter)
        )

    def forward(self, batch: Any) -> Any:
        figures = self.figures(batch)
        loss = figures.get("loss")
        # A constant skips a batch. But the others wait until a gradient here has reached some parameter.
        if isinstance(loss, Tensor) and loss.is_leaf and loss.requires_grad:
            smallest = min((weight for weight in self.parameters() if weight.requires_grad), key=Tensor.numel)
            figures["loss"] = loss + smallest.flatten()[:0].sum()
        return figures


def join_group(size: int, workspace: Workspace, device: torch.device) -> Group:
    return Group() if size == 1 else DistributedGroup(workspace.index, size, device, workspace.rendezvous)
