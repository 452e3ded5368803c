"""Has `init_process_group` open the run's world, and keeps DDP within the machine."""

from __future__ import annotations

import inspect
import os
from collections import Counter
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from scheduler_app.protocol.messages import Setup, Workspace
from scheduler_app.protocol.tensors import HOST, bytes_of, digest_of
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.imports import when_imported
from scheduler_app.worker.model.group import FOREVER, Group, SideGroup
from scheduler_app.worker.patching import around
from scheduler_app.worker.world import spawning
from scheduler_app.worker.world.exchange import Exchange
from scheduler_app.worker.world.process_group import Ranks, WorldGroup
from scheduler_app.worker.world.shared_files import SharedFiles
from scheduler_app.worker.world.siblings import STARTED_AS

BACKEND = "roundhouse"
# What splits a model or its optimizer among the ranks, and so talks to all of them in every step.
SHARDING = (
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "FSDP"),
    ("torch.distributed.fsdp", "fully_shard", "FSDP"),
    ("torch.distributed._composable.fsdp", "fully_shard", "FSDP"),
    ("torch.distributed.tensor.parallel", "parallelize_module", "Tensor parallelism"),
    ("torch.distributed.optim", "ZeroRedundancyOptimizer", "ZeroRedundancyOptimizer"),
    ("deepspeed", "init_distributed", "DeepSpeed"),
    ("deepspeed", "initialize", "DeepSpeed"),
)


class Process(Protocol):
    channel: Channel
    setup: Setup
    workspace: Workspace
    rank: int
    world_size: int

    def warn(self, text: str) -> None: ...

    def refuse(self, text: str) -> NoReturn: ...

    def refuse_sharding(self, what: str) -> NoReturn: ...

    def start_siblings(self) -> None: ...


class World:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.spans_machines = process.setup.training["nodes"] > 1
        self.is_open = False
        self.was_opened = False
        self.exchange: Exchange | None = None
        self.on_wrap: Callable[[DistributedDataParallel], None] = lambda wrapper: None
        self.on_wait: Callable[[float], None] = lambda seconds: None
        self._ranks: Ranks | None = None
        self._machine_group: Any = None
        self._openings = count()
        self._groups_made = Counter[str]()
        self._files = SharedFiles(process.channel, process.setup.rank, process.workspace)

    def install(self) -> None:
        for name, wrapper in (("init_process_group", self._open), ("destroy_process_group", self._close)):
            _around_c10d(name, wrapper)
        around(DistributedDataParallel, "__init__", self._wrap)
        spawning.watch(self.process.warn)
        if not self.spans_machines:
            return
        _around_c10d("new_group", self._new_group)
        around(c10d, "_process_group_name", self._name_group)
        _around_c10d("broadcast_object_list", self._broadcast_objects)
        dist.Backend.register_backend(BACKEND, self._make_group, devices=["cpu", "cuda"])
        for module, name, what in SHARDING:
            self._refuse_when_called(module, name, what)

    def leave(self) -> None:
        self.is_open = False
        if self.exchange:
            self.exchange.leave()

    # Opening.

    def _open(self, init: Callable[..., None], *arguments: Any, **options: Any) -> None:
        process = self.process
        asked = inspect.signature(init).bind(*arguments, **options).arguments
        if dist.is_initialized() or not self._is_asked_for(asked):
            init(*arguments, **options)
            return
        process.start_siblings()
        backend = _usable(asked.get("backend"))
        place = f"{process.workspace.rendezvous}-{os.environ.get(STARTED_AS, '')}-{next(self._openings)}"
        is_alone = process.setup.processes == 1
        store = dist.HashStore() if is_alone else dist.FileStore(place, process.setup.processes)
        # The coordinator's timeouts decide when a rank is gone. The program's would end it during a cut link.
        store.set_timeout(FOREVER)
        ours = {"store": store, "rank": process.rank, "world_size": process.world_size, "timeout": FOREVER}
        if self.spans_machines:
            self._ranks = self._connect(f"{place}-bytes")
            init(BACKEND, **ours)
            _rename_backend(dist.group.WORLD, backend)
            self._machine_group = None
            self._ranks.meet("init_process_group")
        else:
            theirs = {name: asked[name] for name in ("pg_options", "device_id") if name in asked}
            init(backend, **ours, **theirs if backend != "gloo" else {})
        self.is_open = self.was_opened = True

    def _is_asked_for(self, asked: dict[str, Any]) -> bool:
        """Not by processes that the program has started and numbered itself."""

        def number(name: str, ours: int) -> int:
            given = int(asked.get(name, -1))
            return int(os.environ.get(name.upper(), ours)) if given == -1 else given

        ours = {"rank": self.process.rank, "world_size": self.process.world_size}
        is_numbered_alike = all(number(name, value) == value for name, value in ours.items())
        return is_numbered_alike and not spawning.is_one_of_several()

    def _connect(self, rendezvous: str) -> Ranks:
        process = self.process
        size, index = process.setup.processes, process.workspace.index
        machine = Group() if size == 1 else SideGroup(index, size, rendezvous)
        if machine.leads:
            folder = Path(process.workspace.rendezvous).parent
            self.exchange = self.exchange or Exchange(process.channel, process.setup, folder)
            self.exchange.open()
        return Ranks(
            machine, self.exchange, self._files, process.refuse, lambda seconds: self.on_wait(seconds)
        )

    def _close(self, destroy: Callable[..., None], group: Any = None) -> None:
        is_world = group is None or group is dist.group.WORLD
        destroy(group)
        if is_world:
            self.leave()

    def _make_group(self, store: Any, rank: int, size: int, timeout: Any) -> WorldGroup:
        ranks = self._ranks if size == self.process.world_size else None
        return WorldGroup(rank, size, ranks, self.process.refuse)

    def _new_group(self, new_group: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if not self.is_open:
            return new_group(*arguments, **options)
        asked = inspect.signature(new_group).bind(*arguments, **options).arguments
        ranks = list(range(self.process.world_size) if asked.get("ranks") is None else asked["ranks"])
        if self.process.rank not in ranks:
            return dist.GroupMember.NON_GROUP_MEMBER
        backend = _usable(asked.get("backend") or dist.get_backend())
        is_within_machine = len({rank // self.process.setup.processes for rank in ranks}) == 1
        group = new_group(
            ranks, FOREVER, backend if is_within_machine else BACKEND, use_local_synchronization=True
        )
        _rename_backend(group, backend)
        return group

    def _name_group(self, name: Callable[..., str], ranks: list[int], use_hashed_name: bool) -> str:
        """torch would give a destroyed group's name again, and gloo then finds dead addresses under it."""
        if not use_hashed_name:
            return name(ranks, use_hashed_name)
        members = "_".join(map(str, ranks))
        self._groups_made[members] += 1
        return f"{members}-{self._groups_made[members]}"

    def _broadcast_objects(self, broadcast: Callable[..., None], *arguments: Any, **options: Any) -> None:
        asked = inspect.signature(broadcast).bind(*arguments, **options).arguments
        group = asked.get("group") or dist.group.WORLD
        if isinstance(group, WorldGroup):
            group.broadcast_objects(asked["object_list"], asked.get("src") or asked.get("group_src") or 0)
        else:
            broadcast(*arguments, **options)

    def _refuse_when_called(self, module_name: str, name: str, what: str) -> None:
        def refuse(*_: Any, **__: Any) -> NoReturn:
            self.process.refuse_sharding(what)

        def patch(module: Any) -> None:
            if isinstance(getattr(module, name, None), type):
                around(getattr(module, name), "__init__", refuse)
            elif hasattr(module, name):
                around(module, name, refuse)

        when_imported(module_name, patch)

    # DDP.

    def _wrap(
        self, init: Callable[..., None], wrapper: DistributedDataParallel, *arguments: Any, **options: Any
    ) -> None:
        bound = inspect.signature(init).bind(wrapper, *arguments, **options)
        asked = bound.arguments
        mesh = asked.get("device_mesh")
        group = mesh.get_group(0) if mesh else asked.get("process_group") or dist.group.WORLD
        is_of_all_ranks = self.is_open and dist.get_world_size(group) == self.process.world_size
        if is_of_all_ranks and self.spans_machines:
            self._take_rank_0s_tensors(asked["module"])
            asked.pop("device_mesh", None)
            asked["process_group"] = self._group_of_machine()
        init(*bound.args, **bound.kwargs)
        if is_of_all_ranks:
            self.on_wrap(wrapper)

    def _group_of_machine(self) -> Any:
        if self._machine_group is None:
            first = self.process.rank - self.process.workspace.index
            self._machine_group = dist.new_group(range(first, first + self.process.setup.processes))
        return self._machine_group

    def _take_rank_0s_tensors(self, module: nn.Module) -> None:
        """As DDP would. Only those travel that differ, which after one seed or one download are none."""
        assert self._ranks
        everything = (*module.parameters(), *module.buffers())
        tensors = [tensor.data for tensor in everything if not tensor.is_meta and tensor.numel()]
        own = " ".join(digest_of(tensor) for tensor in tensors).encode()
        digests = [data.split() for data in self._ranks.gather("DDP", own) if data is not None]
        if len(set(map(len, digests))) > 1:
            self.process.refuse("The ranks wrap different models in DDP. Build the same one on each.")
        by_tensor = zip(tensors, zip(*digests, strict=True), strict=True)
        differing = [tensor for tensor, everyones in by_tensor if len(set(everyones)) > 1]
        if not differing:
            return
        is_source = self.process.rank == 0
        sent = b"".join(map(bytes_of, differing)) if is_source else b""
        data = self._ranks.gather("DDP's first weights", sent, is_limited=False)[0]
        if data is not None and not is_source:
            _fill(differing, memoryview(data))


def _fill(tensors: list[Tensor], data: memoryview) -> None:
    for tensor in tensors:
        received = torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST)
        bytes_of(received)[:] = data[: received.nbytes]
        data = data[received.nbytes :]
        tensor.copy_(received)


def _usable(backend: str | None) -> str:
    """For the ranks of this machine. gloo stands in where the machine cannot do what was asked for."""
    can_use_nccl = dist.is_nccl_available() and torch.cuda.is_available()
    if backend is None or backend == "undefined":
        return "cpu:gloo,cuda:nccl" if can_use_nccl else "gloo"
    return str(backend) if can_use_nccl and "nccl" in str(backend).lower() else "gloo"


def _rename_backend(group: Any, backend: str) -> None:
    """Frameworks choose their collectives by that name, and know only torch's own."""
    _, store = c10d._world.pg_map[group]
    c10d._world.pg_map[group] = (dist.Backend(backend), store)


def _around_c10d(name: str, wrapper: Callable[..., Any]) -> None:
    around(c10d, name, wrapper)
    setattr(dist, name, getattr(c10d, name))
