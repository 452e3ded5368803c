"""The `run` of a script that has joined: its own loop over the hook in sync.py."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from scheduler_app.protocol import messages as m
from scheduler_app.worker import cuda_graphs
from scheduler_app.worker.group import Group, SideGroup
from scheduler_app.worker.job import derive_seed, seed_everything
from scheduler_app.worker.leader import Leader, Start
from scheduler_app.worker.live_run import LiveRun
from scheduler_app.worker.measuring import environment_of
from scheduler_app.worker.model_state import ModelState
from scheduler_app.worker.replica import Replica
from scheduler_app.worker.shard import Place, Shard
from scheduler_app.worker.starting_weights import load_starting_weights
from scheduler_app.worker.sync import Sync

if TYPE_CHECKING:
    from scheduler_app.worker.script import Script

LOOK_SECONDS = 0.2


class ScriptRun(LiveRun):
    def __init__(self, script: Script, model: nn.Module, optimizers: Sequence[Any] = ()) -> None:
        """Returns once the model holds the run's weights."""
        setup, workspace = script.setup, script.workspace
        if script.run:
            script.refuse(
                "A script joins once, since a run trains one model. Make the other a run of its own."
            )
        device = next((each.device for each in model.parameters()), torch.device("cpu"))
        group = _group_for(script)
        super().__init__(
            script.channel, setup, group, device, Path(workspace.folder), Path(workspace.cache_dir)
        )
        script.run, self.script, self.model = self, script, model
        self.knows_its_place = False  # the loop has asked for the step, or for a shard
        self.place = Place()
        self._pass = (-1, -1)  # the latest pass that gave a batch, and the step at its first
        if workspace.starting_weights:
            load_starting_weights(model, Path(workspace.starting_weights))
        if setup.gpus and device.type == "cpu":
            script.warn(
                "The model is on the CPU, but the worker has a GPU. Put `model.to(device)` before join."
            )

        pids, leader = group.all_gather(os.getpid()), None
        state = ModelState(model, optimizers, vars(sys.modules["__main__"]))
        if group.leads:
            replica = Replica(state, state.describe(), device, setup)
            leader = Leader(script.channel, replica, evaluate=dict)
            specs = list(replica.layout.specs)
            leader.report_ready(m.Ready(pids, environment_of(device), [*specs], None, False, True))
            threading.Thread(target=_report_activity, args=[leader], daemon=True).start()
        self.sync = Sync(self, state, device, group, leader)
        self.sync.start()
        self.adopt_optimizers(optimizers, Path(workspace.kept_state))
        self.note_optimizer_start(self._step)
        if self.sync.final_step is not None:
            self._step, self.place.resume_at = self.sync.final_step, (sys.maxsize, 0)

    @property
    def step(self) -> int:
        self.knows_its_place = True
        return self._step

    @property
    def is_within_an_epoch(self) -> bool:
        return self.place.passes <= self.place.resume_at[0] + 1

    def shard(self, loader: Any) -> Any:
        self.knows_its_place = True
        return Shard(loader, self.place, self.script, self._take_batch)

    def _take_batch(self, samples: int) -> None:
        self.sync.tally.count(samples)
        if (number := self.place.cursor[0]) == self._pass[0]:
            return
        if self._pass[1] == self._step and not self.has_finished:
            self.script.warn(
                "A pass over run.shard(loader) took no step. After a restart such a pass may be empty. To "
                "look at a batch or to validate, use the loader itself."
            )
        self._pass = (number, self._step)

    def finish(self) -> None:
        if not self.has_finished:
            self.sync.finish(self._step)

    def plan(self, steps: int | None) -> None:
        if steps and self.group.leads:
            self.channel.send(m.Planned(steps))

    def seed_by_rank(self) -> None:
        """From the script's own seed. A lone worker's first start draws what the script would alone."""
        if self.world_size > 1 or self._step:
            seed_everything(derive_seed(torch.initial_seed(), self.rank, self._step))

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
        optimizers = [innermost(each) for each in optimizers]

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
        if not self.has_finished:
            self.sync.tally.lr = lr
            self.sync.after_step(self._step)

    def begin_interval(self, start: Start) -> None:
        if start.cursors is not None:
            self._step = start.train.step
            self.place.cursor = self.place.resume_at = (start.cursors[0][0], start.cursors[0][1])

    def end_interval(self) -> m.Cursor:
        return self.place.cursor


def innermost(optimizer: Any) -> torch.optim.Optimizer:
    """Accelerate, Lightning and the like wrap the optimizer that really steps."""
    inner = getattr(optimizer, "optimizer", None)
    return innermost(inner) if isinstance(inner, torch.optim.Optimizer) else optimizer


def _group_for(script: Script) -> Group:
    if script.setup.processes == 1:
        return Group()
    if not torch.distributed.is_initialized():
        script.refuse(
            f"Each worker has {script.setup.processes} processes, which must train as one. Before join, add "
            "`dist.init_process_group()` and `model = DistributedDataParallel(model)`, or set procs to 1."
        )
    return SideGroup(script.workspace.index, script.setup.processes, script.workspace.rendezvous)


def _report_activity(leader: Leader) -> None:
    """A script may validate or save for long between two steps. It has stalled only if it stands still."""
    main, place, used = threading.main_thread().ident or 0, None, time.process_time()
    while frame := sys._current_frames().get(main):
        before, used_before = place, used
        place, used = (id(frame), frame.f_lasti), time.process_time()
        del frame  # or the script's locals would outlive their function
        if place != before or used - used_before > LOOK_SECONDS / 10:
            leader.report_progress()
        time.sleep(LOOK_SECONDS)
