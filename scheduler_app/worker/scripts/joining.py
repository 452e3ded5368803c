"""`roundhouse.join` on a worker, and the checks that catch a script's mistakes while they are cheap."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from roundhouse import Run
from scheduler_app.worker.model import cuda_graphs
from scheduler_app.worker.patching import around
from scheduler_app.worker.scripts.ddp import LOADED_IN_MID_RUN, DdpWatch
from scheduler_app.worker.scripts.first_step import send_fingerprints
from scheduler_app.worker.scripts.lone_steps import LoneStepWatch
from scheduler_app.worker.scripts.own_loop import OwnLoopRun
from scheduler_app.worker.scripts.script_process import ScriptProcess
from scheduler_app.worker.scripts.script_run import innermost, unwrapped
from scheduler_app.worker.scripts.waits import Waits
from scheduler_app.worker.world.opening import World

TRAINER_PACKAGES = ("transformers", "lightning", "pytorch_lightning")


def prepare_torch(script: ScriptProcess) -> None:
    cuda_graphs.watch()
    watch = DdpWatch(script)
    if script.setup.trial_steps:
        LoneStepWatch(script)
    if not torch.distributed.is_available():
        return
    waits = Waits()

    def note_wait(seconds: float) -> None:
        if script.run:
            script.run.note_wait(seconds)
        if script.rank == 0 and (warning := waits.note(seconds)):
            script.warn(warning)

    world = script.world = World(script)
    world.on_wrap = watch.note_wrapper
    world.on_wait = note_wait
    world.install()


def is_trainer(thing: object) -> bool:
    kinds = type(thing).__mro__
    return any(
        kind.__name__ == "Trainer" and kind.__module__.split(".")[0] in TRAINER_PACKAGES for kind in kinds
    )


def join(script: ScriptProcess, things: tuple[Any, ...], named: dict[str, Any], steps: int | None) -> Run:
    if any(map(is_trainer, (*things, *named.values()))):
        return TrainerHandle(script)
    modules: dict[str, nn.Module] = {}
    optimizers: list[Optimizer] = []
    schedulers = []
    for name, thing in [*(("", thing) for thing in things), *named.items()]:
        if isinstance(thing, nn.Module):
            are_all_named = bool(name) and all(modules)
            if name in modules or (modules and not are_all_named):
                script.refuse("Give several modules by keyword: join(g_opt, d_opt, generator=g, critic=d).")
            modules[name] = unwrapped(script, thing)
        elif isinstance(thing, Optimizer):
            optimizers.append(thing)
        elif hasattr(thing, "step"):
            schedulers.append(thing)
        else:
            kind = type(thing).__name__
            script.refuse(
                f"join takes modules, optimizers and schedulers. Give the {kind} to run.keep instead."
            )
    if not (modules and optimizers):
        script.refuse("join needs the model and its optimizer: roundhouse.join(model, optimizer).")
    if steps is not None and not (isinstance(steps, int) and 0 <= steps < 2**40):
        script.refuse(f"steps is {steps!r}. Give join the whole number of steps that the script will take.")

    model = modules[""] if "" in modules else nn.ModuleDict(modules)
    run = OwnLoopRun(script, model, optimizers, schedulers, steps)
    run.plan(steps)
    run.measure(optimizers)
    Watch(run, list(modules.values()), optimizers)
    return run


class TrainerHandle(Run):
    """A trainer joins when it starts to train. This stands for that run, before and after."""

    def __init__(self, script: ScriptProcess) -> None:
        device = torch.device("cuda", script.workspace.index) if script.setup.gpus else torch.device("cpu")
        super().__init__(device, Path(script.workspace.folder), Path(script.workspace.cache_dir))
        self.script = script
        self.rank = script.rank
        self.world_size = script.world_size

    @property
    def step(self) -> int:
        return self.script.run.step if self.script.run else 0

    def log(self, *, eval: bool = False, **values: Any) -> None:
        if self.script.run:
            self.script.run.log(eval=eval, **values)


class Watch:
    """Counts a plain loop's steps, and looks out for what would train a wrong model in silence."""

    def __init__(self, run: OwnLoopRun, modules: list[nn.Module], optimizers: list[Optimizer]) -> None:
        self.run = run
        self.script = run.script
        self.first_step = run._step
        self.last_batch: Any = None
        self.optimizers = [innermost(optimizer) for optimizer in optimizers]
        self.known = {id(optimizer) for optimizer in (*optimizers, *self.optimizers)}
        self.modules = {id(part) for module in modules for part in module.modules()}
        self.stop_noting_batches = around(_BaseDataLoaderIter, "__next__", self._note_batch)
        around(nn.Module, "load_state_dict", self._load_state_dict)
        around(torch.amp.GradScaler, "step", self._scaled_step)
        register_optimizer_step_pre_hook(torch.compiler.disable(self._check_optimizer))
        self._has_announced_step = False
        self._has_loaded_weights = False
        cuda_graphs.before_step(self.optimizers[-1], self._before_step)
        cuda_graphs.after_step(self.optimizers[-1], self._after_step)

    def _before_step(self, *_: object) -> None:
        self._has_announced_step = True
        if self._has_loaded_weights and not self.run.has_finished:
            self._has_loaded_weights = False
            self.script.warn(LOADED_IN_MID_RUN)
        self.run.before_step()

    def _after_step(self, *_: object) -> None:
        if not self._has_announced_step:  # a scaler has skipped it
            self._before_step()
        self._has_announced_step = False
        if self.run._step == self.first_step and not self.run.has_finished:
            self._check_first_step()
        self.run.count_step(self.optimizers[-1].param_groups[0].get("lr", 0.0))

    def _scaled_step(self, step: Any, scaler: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        """A step that the scaler skips still counts, as it does for the script's own loop and scheduler."""
        before = self.run._step
        result = step(scaler, optimizer, *arguments, **options)
        was_skipped = self.run._step == before and not cuda_graphs.is_capturing()
        if was_skipped and innermost(optimizer) is self.optimizers[-1]:
            self._after_step()
        return result

    def _note_batch(self, next_batch: Any, iterator: Any) -> Any:
        batch = next_batch(iterator)
        self.last_batch = batch
        return batch

    def _check_first_step(self) -> None:
        run = self.run
        script = self.script
        self.stop_noting_batches()
        if next(run.model.parameters()).device != run.device:
            script.refuse("The model was moved after join. Put `model.to(device)` before it.")
        batch = None if run.course.places.all else self.last_batch  # a shard may have read the others' too
        send_fingerprints(run, batch, self.optimizers[-1])
        self.last_batch = None

    def _check_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if id(optimizer) in self.known or self.run.has_finished:
            return
        self.known.add(id(optimizer))
        text = (
            f"An optimizer ({type(optimizer).__name__}) takes steps, but was not given to join. If it is "
            "part of the training, add it and its module: roundhouse.join(other_opt, opt, a=model, b=other)."
        )
        self.script.warn(text)

    def _load_state_dict(self, load: Any, module: nn.Module, *arguments: Any, **options: Any) -> Any:
        is_watched = not (self.run.has_finished or self.run.is_putting_back)
        if is_watched and any(id(part) in self.modules for part in module.modules()):
            if self.run._step == self.first_step:
                self.script.refuse(
                    "Weights were loaded after join, which undoes the run's. Put load_state_dict before join."
                )
            if self.run.looks:  # a look that follows must not replace what is loaded
                self.run.looks.look(may_save=True, ignores_habit=True)
            self._has_loaded_weights = True
        return load(module, *arguments, **options)
