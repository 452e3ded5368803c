"""The `run` of a script that has joined. own_loop.py and program_run.py extend it."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from scheduler_app.protocol import messages as m
from scheduler_app.worker.jobs.job import derive_seed, seed_everything
from scheduler_app.worker.metrics.devices import environment_of
from scheduler_app.worker.model import cuda_graphs
from scheduler_app.worker.model.group import Group, SideGroup
from scheduler_app.worker.model.model_state import ModelState
from scheduler_app.worker.model.starting_weights import load_starting_weights
from scheduler_app.worker.scripts.handover import Handover
from scheduler_app.worker.scripts.hook import ScriptSync
from scheduler_app.worker.scripts.kept_states import KeptStates, Saved
from scheduler_app.worker.scripts.looks import Looks
from scheduler_app.worker.scripts.memory import Memory, change_with_copies
from scheduler_app.worker.scripts.script_process import ScriptProcess
from scheduler_app.worker.scripts.stack import Site
from scheduler_app.worker.sync.leader import Leader
from scheduler_app.worker.sync.live_run import LiveRun
from scheduler_app.worker.sync.replica import Replica
from scheduler_app.worker.sync.script_protocol import ScriptProtocol

SHARDED = ("FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine")


class ScriptRun(LiveRun):
    sync: ScriptSync
    cursor: m.Cursor  # its place in the data, in a checkpoint from before format 3

    def __init__(
        self,
        script: ScriptProcess,
        model: nn.Module,
        optimizers: Sequence[Any] = (),
        schedulers: Sequence[Any] = (),
    ) -> None:
        """Returns once the model holds the run's weights."""
        setup = script.setup
        workspace = script.workspace
        if script.was_trained_before():
            script.refuse(
                "A script joins once, since a run trains one model. Make the other a run of its own."
            )
        device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
        group = _group_for(script)
        super().__init__(
            script.channel, setup, group, device, Path(workspace.folder), Path(workspace.cache_dir)
        )
        self.script = script
        self.model = model
        state = ModelState(model, optimizers, vars(sys.modules["__main__"]))
        self.looks: Looks | None = None
        self._handover = Handover(Path(workspace.rendezvous), state, group)
        self.place: list[int] = []  # what a restarted script must know before it joins
        self._orders = {"code": setup.bundle, "args": setup.args, "world size": script.world_size}
        self.is_changed = False  # since the restore point, so that it may have planned anew
        self.earlier_world_size = script.world_size  # at the restore point
        self._load_starting_weights(state)
        if setup.gpus and device.type == "cpu":
            script.warn(
                "The model is on the CPU, but the worker has a GPU. Put `model.to(device)` before join."
            )
        self.memory = Memory(state, device, script.stack, list(map(innermost, optimizers)), schedulers)
        self.states = KeptStates(Path(workspace.kept_state).with_suffix(".states"), workspace.index)
        self.sync = ScriptSync(
            lambda: self.cursor, state, device, group, self._make_leader(state, optimizers)
        )

        restore = self.sync.await_restore()
        self._step = self.first_step = restore.step
        self.cursor = (restore.cursor[0], restore.cursor[1])
        self._state_prefix = restore.prefix
        script.run = self
        self.sync.keep_pace(self._step)
        self._take_up(restore.name)
        self.note_optimizer_start(self._step)
        if self.sync.leader and script.world and script.world.exchange:
            script.world.exchange.wait_until = self._serve_until
            script.world.exchange.wake = self.sync.leader.wake

    def _load_starting_weights(self, state: ModelState) -> None:
        if path := self.script.workspace.starting_weights:
            change_with_copies(
                state, self.script.stack, partial(load_starting_weights, self.model, Path(path))
            )

    @property
    def has_finished(self) -> bool:
        return self.sync.final_step is not None

    def finish(self) -> None:
        self.end_with_the_script()

    def end_with_the_script(self) -> None:
        """Nothing follows, so there is no state to keep."""
        if not self.has_finished:
            with self.as_ours():
                self._finish(can_restart_here=False)

    def send_last_values(self) -> None:
        """What it logged just before an error is what its user looks for.

        Other processes may be gone by now.
        """
        if self.group.size == 1 and self.sync.leader:
            with suppress(Exception):  # the device may be what has failed
                self.sync.curves.send()
                self.sync.leader.drain()

    def plan(self, steps: int | None, *, by_epochs: bool = False) -> None:
        if steps and self.group.leads:
            self.channel.send(m.Planned(steps, by_epochs))

    def tell_of_repeats(self, batches: int) -> None:
        """For a place in the data that the new number of workers cannot meet exactly."""
        if batches and self.rank == 0:
            self.script.warn(
                "The data is shared out anew in mid-epoch. So that all workers take as many steps, up to "
                f"{batches:,} of that epoch's batches are trained again."
            )

    def seed_by_rank(self, step: int) -> None:
        """From the script's own seed. At step 0 a lone worker draws what the script would alone."""
        if self.world_size > 1 or step:
            seed_everything(derive_seed(torch.initial_seed(), self.rank, step))

    def log(self, *, eval: bool = False, **values: Any) -> None:
        super().log(eval=eval, **values)
        if self.sync.tally.fresh:
            self.sync.curves.collect(self.sync.tally, self._step)
            if not self.sync.tally.steps:  # its interval has left already, and may be the last to be saved
                self.sync.curves.hasten()

    def log_ahead(self, values: dict[str, Any]) -> None:
        """For a trainer, which knows a step's values before it counts the step."""
        self.sync.tally.note(self._numbers(values))

    def measure(self, optimizers: Sequence[Any]) -> None:
        """Has their rates and gradients noted at each step."""
        optimizers = [innermost(optimizer) for optimizer in optimizers]

        def hook(index: int, is_before: bool, optimizer: Any, arguments: Any, options: Any) -> None:
            # A closure computes the gradients within the step, and a fused step unscales them there.
            has_closure = any(map(callable, (*arguments[1:], options.get("closure"))))
            is_ready = not has_closure and getattr(optimizer, "grad_scale", None) is None
            if is_before == is_ready and not self.has_finished:
                self.sync.curves.measure(optimizers, index, self._step + 1)

        for index, optimizer in enumerate(optimizers):
            if isinstance(optimizer, torch.optim.Optimizer):
                cuda_graphs.before_step(optimizer, partial(hook, index, True))
                cuda_graphs.after_step(optimizer, partial(hook, index, False))

    def count_step(self, lr: Any = 0.0) -> None:
        self._step += 1
        if self.has_finished:
            return
        with self.as_ours():
            self.sync.tally.lr = lr
            self.sync.after_step(self._step)
            if self.sync.keeper is not None:
                self._keep_state_soon()
            self._note_weights()

    def _make_leader(self, state: ModelState, optimizers: Sequence[Any]) -> Leader[ScriptProtocol] | None:
        pids = self.group.all_gather(os.getpid())
        names = set.intersection(*map(set, self.group.all_gather(self.states.names())))
        if not self.group.leads:
            return None
        replica = Replica(state, state.describe(), self.device, self.setup)
        ready = m.Ready(
            pids=pids,
            environment=environment_of(self.device),
            tensors=list(replica.tensors),
            dataset_size=None,
            evaluates=False,
            writes_files=True,
            kept=sorted(names),
            optimizers=[type(innermost(optimizer)).__name__ for optimizer in optimizers],
            **self._how_it_restarts(),
        )
        return Leader(self.channel, replica, ScriptProtocol(replica, ready, self.setup.rank), evaluate=dict)

    def _how_it_restarts(self) -> dict[str, Any]:
        """Fields of its Ready."""
        raise NotImplementedError

    def _finish(self, *, can_restart_here: bool) -> None:
        self.sync.finish(self._step)
        is_kept_already = self.sync.final_step == self.first_step > 0
        if can_restart_here and self.setup.rank == 0 and not is_kept_already:  # the others can use its state
            self.sync.keeper = 0
            self._keep_state()
        if self.sync.leader:
            self.sync.leader.drain()

    # Looks and collectives.

    def watch_looks(self, site: Callable[[], Site], *, always: bool = False) -> None:
        """A lone worker's model is the merge anyway."""
        if self.setup.training["nodes"] > 1 or always:
            self.looks = Looks(self.model, site, lambda: self._step, self.show_merge)

    def look(self, *, may_save: bool) -> None:
        """Shows a merge now, even to a lone worker: other weights may be about to be loaded."""
        if self.looks:
            self.looks.look(may_save=may_save, ignores_habit=True)
        else:
            self.show_merge(may_save)

    def as_ours(self) -> AbstractContextManager[None]:
        """What we do to the model is no look of the script's."""
        return self.looks.ignored() if self.looks else nullcontext()

    def _note_weights(self) -> None:
        if self.looks:
            self.looks.note_weights()

    def show_merge(self, may_save: bool) -> None:
        if self.has_finished or self._step == self.first_step:
            return
        with self._handover.of_merge(self._step):
            self.sync.meet(self._step, is_exact=may_save)
        if self.sync.keeper is not None:
            self._keep_state_soon()

    def note_wait(self, seconds: float) -> None:
        """The time in a collective is no training."""
        self.sync.began = min(time.monotonic(), self.sync.began + seconds)

    def _serve_until(self, has_answer: Callable[[], bool]) -> bool:
        """Another worker may be saving, and need this one's update before it comes to the collective."""
        if threading.current_thread() is not threading.main_thread():
            return False
        with self.as_ours():
            self.sync.serve_until(has_answer, self._step)
            if self.sync.leader and self.sync.leader.replica.has_changed:
                self._note_weights()
        return True

    # Restore points.

    def _keep_state_soon(self) -> None:
        """The coordinator has asked for it. It is kept where the script can go on from."""
        raise NotImplementedError

    def _keep_state(self) -> None:
        with self.as_ours():
            self._write_state()
            self._note_weights()

    def _write_state(self) -> None:
        step = self._step if self.sync.final_step is None else self.sync.final_step
        if sends := self.sync.keeper == self.setup.rank:
            self.sync.meet(step)
        self.sync.keeper = None
        leader = self.sync.leader
        if leader and leader.protocol.restore:  # a coordinator that takes over has its own
            self._state_prefix = leader.protocol.restore.prefix
        began = time.monotonic()
        name = f"{self._state_prefix}-{step}"
        self.states.write(name, Saved(self._describe(), self._moments()))
        if sends and leader:
            size, moments = self.states.sizes(name)
            message = m.Kept(step, (size, moments), time.monotonic() - began, self.place)
            leader.send(message, self.states.contents(name))

    def _moments(self) -> list[Any] | None:
        return self.memory.moments()

    def _describe(self) -> dict[str, Any]:
        return {"groups": self.memory.groups(), "orders": self._orders}

    def _take_up(self, name: str) -> None:
        leader = self.sync.leader
        parts = self.group.broadcast(leader.protocol.restored_state if leader else [])
        if leader:
            leader.protocol.restored_state = []
        saved = None
        if parts:
            saved = Saved.from_bytes(parts)
        elif name:
            saved = self.states.read(name)
        if saved:
            earlier = saved.state.get("orders", self._orders)
            self.is_changed = earlier != self._orders
            self.earlier_world_size = earlier["world size"]
        self._put_back(saved.state if saved else None, is_own=not parts or self.rank == 0)
        if saved and saved.moments is not None:
            self._has_kept_state = self.memory.take_up_moments(saved.moments, saved.state["groups"])

    def _put_back(self, state: dict[str, Any] | None, *, is_own: bool) -> None:
        """`state` is what `_describe` gave at the restore point."""


def innermost(optimizer: Any) -> torch.optim.Optimizer:
    """Accelerate, Lightning and the like wrap the optimizer that really steps."""
    inner = getattr(optimizer, "optimizer", None)
    return innermost(inner) if isinstance(inner, torch.optim.Optimizer) else optimizer


def unwrapped(script: ScriptProcess, module: nn.Module) -> nn.Module:
    """Without what DDP and torch.compile put around it, so that the export has the plain names."""
    for base in type(module).__mro__:
        kind = base.__name__
        if kind in SHARDED:
            script.refuse(
                f"Each worker holds the whole model, so {kind} cannot be used. Use DDP, or no wrapper."
            )
    if isinstance(module, DistributedDataParallel | nn.DataParallel):
        return unwrapped(script, module.module)
    if uncompiled := module._modules.get("_orig_mod"):
        return unwrapped(script, uncompiled)
    return module


def _group_for(script: ScriptProcess) -> Group:
    if script.setup.processes == 1:
        return Group()
    if not script.has_opened_world:
        script.refuse(
            f"Each worker has {script.setup.processes} processes, which must train as one. Before join, add "
            "`dist.init_process_group()` and `model = DistributedDataParallel(model)`, or set procs to 1."
        )
    return SideGroup(script.workspace.index, script.setup.processes, script.workspace.rendezvous)
