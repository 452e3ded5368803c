"""A torch process group of all ranks of all machines.

Every collective is made of one step: each rank gives some bytes, and gets those of all. They are gathered
within the machine, swapped between machines, and shared within the machine again. Each rank then works out
its result by itself, in the order of the ranks, so all get the same.

A rank that is gone is stood in for by the lowest one that is left. So a mean stays a mean, and shapes fit.
"""

# mypy: disable-error-code="override, assignment, call-arg, attr-defined"

from __future__ import annotations

import json
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future
from torch.futures import Future

from scheduler_app.protocol.contract import LARGEST_COLLECTIVE, ONE_MACHINE
from scheduler_app.protocol.tensors import HOST, bytes_of
from scheduler_app.worker.model.group import Group
from scheduler_app.worker.world.exchange import Exchange
from scheduler_app.worker.world.shared_files import SharedFiles

REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Ranks:
    """Moves the bytes."""

    def __init__(
        self,
        machine: Group,
        exchange: Exchange | None,
        files: SharedFiles,
        refuse: Callable[[str], NoReturn],
        note_wait: Callable[[float], None],
    ) -> None:
        """Only the machine's first process has an exchange."""
        self.machine = machine
        self.exchange = exchange
        self.files = files
        self.refuse = refuse
        self.note_wait = note_wait
        self._lock = threading.RLock()  # autograd's threads make collectives too

    def gather(self, name: str, data: bytes, *, is_limited: bool = True) -> list[bytes | None]:
        """What each rank gives to the collective of that name. None for one that is gone."""
        if is_limited and len(data) > LARGEST_COLLECTIVE:
            self.refuse(
                f"A collective ({name}) of {len(data) / 2**20:,.0f} MiB is over the limit of "
                f"{LARGEST_COLLECTIVE >> 20} MiB between machines. Reduce what is gathered first, as "
                "logits to predictions, or set nodes to 1."
            )
        began = time.monotonic()
        with self._lock:
            ours = self.machine.all_gather(data)
            machines = self.machine.broadcast(
                self.exchange.swap(_packed(name, ours)) if self.exchange else []
            )
        self.note_wait(time.monotonic() - began)
        everyones: list[bytes | None] = []
        for worker, packed in enumerate(machines):
            everyones += [None] * len(ours) if packed is None else self._unpacked(name, worker, packed)
        return everyones

    def meet(self, name: str, data: bytes = b"") -> list[bytes | None]:
        """Like `gather`, for a collective after which the program may count on the others' files."""
        self.machine.all_gather(None)  # all processes here have written theirs
        changes = self.files.changes() if self.machine.leads else b""
        everyones = self.gather(name, changes + b"\n" + data)
        parts = [None if given is None else given.partition(b"\n") for given in everyones]
        news = {}
        if self.machine.leads:
            by_machine = [part and part[0] for part in parts[:: self.machine.size]]
            news = self.files.sort_out(by_machine)
        self.files.learn(self.machine.broadcast(news))
        return [part and part[2] for part in parts]

    def _unpacked(self, name: str, worker: int, packed: bytes) -> list[bytes]:
        head, _, body = packed.partition(b"\n")
        theirs, sizes = json.loads(head)
        if theirs != name:
            self.refuse(
                f"Worker {worker} calls {theirs!s:.40} where another calls {name}. Every rank must make the "
                "same collectives in the same order."
            )
        parts = []
        for size in sizes:
            parts.append(body[:size])
            body = body[size:]
        return parts


class WorldGroup(dist.ProcessGroup):
    """The method names are torch's. Some differ between its versions."""

    def __init__(self, rank: int, size: int, ranks: Ranks | None, refuse: Callable[[str], NoReturn]) -> None:
        """`ranks` is None for a group of only some of the machines, which can be made but not used."""
        super().__init__(rank, size)
        self._ranks = ranks
        self._refuse = refuse

    def getBackendName(self) -> str:
        return "roundhouse"

    def _set_group_name(self, name: str) -> None:
        """torch keeps that in a group's backends, and this one has none."""
        self._name = name

    @property
    def group_name(self) -> Any:
        return self._name

    def barrier(self, opts: Any = None) -> Any:
        self._members().meet("barrier")
        return _done([])

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """The coordinator's timeouts decide when a rank is gone."""
        self.barrier()

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Any:
        """If its source is gone, each rank keeps its own."""
        for tensor in tensors:
            is_source = self.rank() == opts.rootRank
            data = self._gather("broadcast", _bytes(tensor) if is_source else b"")[opts.rootRank]
            if data is not None and not is_source:
                _write(tensor, self._like(tensor, data))
        return _done(tensors)

    def broadcast_objects(self, objects: list[Any], source: int) -> None:
        """In one exchange, where torch would make two."""
        is_source = self.rank() == source
        data = self._members().meet("broadcast_object_list", pickle.dumps(objects) if is_source else b"")[
            source
        ]
        if data is not None and not is_source:
            objects[:] = pickle.loads(data)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:
        for tensor in tensors:
            _write(tensor, self._reduced(self._everyones("all_reduce", tensor), opts))
        return _done(tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:
        for tensor in tensors:
            everyones = self._everyones("reduce", tensor)
            if self.rank() == opts.rootRank:
                _write(tensor, self._reduced(everyones, opts))
        return _done(tensors)

    def allgather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> Any:
        for targets, tensor in zip(outputs, tensors, strict=True):
            for target, data in zip(
                targets, _filled(self._gather("all_gather", _bytes(tensor))), strict=True
            ):
                _write(target, self._like(target, data))
        return _done(outputs)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        _write(output, torch.stack(self._everyones("all_gather", tensor)))
        return _done(output)

    _allgather_base = all_gather_single

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> Any:
        """These outputs are by rank first."""
        return self.allgather([list(targets) for targets in zip(*outputs, strict=True)], tensors)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Any:
        for output, tensor in zip(outputs, tensors, strict=True):
            self.all_gather_single(output, tensor)
        return _done(outputs)

    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def gather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Any:
        everyones = self._everyones("gather", tensors[0])
        if self.rank() == opts.rootRank:
            for target, tensor in zip(outputs[0], everyones, strict=True):
                _write(target, tensor)
        return _done(outputs)

    def scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Any:
        own = b"".join(map(_bytes, tensors[0])) if self.rank() == opts.rootRank else b""
        data = self._gather("scatter", own)[opts.rootRank]
        if data is not None:
            _write(outputs[0], self._like(outputs[0], data, self.size())[self.rank()])
        return _done(outputs)

    def reduce_scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any = None) -> Any:
        return self.reduce_scatter_single(outputs[0], torch.stack(tensors[0]), opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        whole = self._reduced(self._everyones("reduce_scatter", tensor), opts)
        _write(output, whole.view(self.size(), -1)[self.rank()])
        return _done(output)

    _reduce_scatter_base = reduce_scatter_single

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Any:
        for output, tensor in zip(outputs, tensors, strict=True):
            self.reduce_scatter_single(output, tensor, opts)
        return _done(outputs)

    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def send(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse(
            "The program sends tensors from rank to rank, as pipeline and expert parallelism do. That cannot "
            f"work between machines. {ONE_MACHINE}"
        )

    recv = recv_anysource = alltoall = alltoall_base = all_to_all_single = send

    def _gather(self, name: str, data: bytes) -> list[bytes | None]:
        return self._members().gather(name, data)

    def _members(self) -> Ranks:
        if not self._ranks:
            self._refuse(
                "A process group must hold all ranks, or only ranks of one machine. This one spans some "
                f"machines, as tensor or pipeline parallelism would. {ONE_MACHINE}"
            )
        return self._ranks

    def _everyones(self, name: str, tensor: Tensor) -> list[Tensor]:
        return [self._like(tensor, data) for data in _filled(self._gather(name, _bytes(tensor)))]

    def _like(self, tensor: Tensor, data: bytes, *stacked: int) -> Tensor:
        result = torch.empty((*stacked, *tensor.shape), dtype=tensor.dtype, device=HOST)
        if len(data) != result.nbytes:
            self._refuse(
                f"The ranks give a collective tensors of different sizes: {len(data):,} bytes and "
                f"{result.nbytes:,}. Pad them to one shape."
            )
        bytes_of(result)[:] = data
        return result

    def _reduced(self, tensors: list[Tensor], opts: Any) -> Tensor:
        operation = opts.reduceOp if opts else dist.ReduceOp.SUM
        name = next((name for name in REDUCTIONS if operation == getattr(dist.ReduceOp, name)), None)
        if not name:
            self._refuse(f"Between machines a reduction must be one of {', '.join(REDUCTIONS)}.")
        result = reduce(REDUCTIONS[name], tensors)
        return result / len(tensors) if name == "AVG" else result


def _packed(name: str, parts: Sequence[bytes]) -> bytes:
    """No pickle, since the other machines are strangers."""
    return b"".join([json.dumps([name, list(map(len, parts))]).encode(), b"\n", *parts])


def _filled(everyones: list[bytes | None]) -> list[bytes]:
    stand_in = next(data for data in everyones if data is not None)
    return [stand_in if data is None else data for data in everyones]


def _bytes(tensor: Tensor) -> bytes:
    return bytes(bytes_of(tensor.detach()))


def _write(target: Tensor, values: Tensor) -> None:
    """Like a real backend, it goes past autograd."""
    with torch.inference_mode(target.is_inference()):
        target.data.copy_(values.view(target.shape))


def _done(result: Any) -> Any:
    future: Future[Any] = Future()
    future.set_result(result)
    return _create_work_from_future(future)
