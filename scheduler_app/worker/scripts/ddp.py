"""Wrapping a model in DDP joins the run.

The join itself waits for the first optimizer step. By then the program has made its optimizers, wrapped its
other models and loaded its checkpoint, and a script that calls `join` has done so. Every step of every
optimizer counts as one.

On several machines, an optimizer that steps on anything else would train a model of its own on each. That
ends the run.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _DDPJoinHook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from scheduler_app.protocol.contract import HOW_TO_JOIN
from scheduler_app.worker.jobs.data import sample_count
from scheduler_app.worker.model import cuda_graphs
from scheduler_app.worker.model.starting_weights import load_starting_weights
from scheduler_app.worker.patching import around
from scheduler_app.worker.scripts import boards
from scheduler_app.worker.scripts.first_step import send_fingerprints
from scheduler_app.worker.scripts.program_run import ProgramRun
from scheduler_app.worker.scripts.script_process import ScriptProcess
from scheduler_app.worker.scripts.script_run import innermost, unwrapped

LOADED_IN_MID_RUN = "Weights were loaded while the run goes on, and are merged as if they had been trained."
SECOND_MODEL = "A run trains one model, and an optimizer now steps on another."
OUTSIDE = "An optimizer steps on weights that the run did not have at its first step, and cannot merge."
BY_HAND = "The model is trained without an optimizer of torch.optim, whose steps set the merges."
UNEVEN = "The processes of one worker have taken different numbers of steps under DDP's join()."


class DdpWatch:
    def __init__(self, script: ScriptProcess) -> None:
        self.script = script
        self.run: ProgramRun | None = None
        self._wrapped: list[ref[nn.Module]] = []
        self._optimizers: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()  # whether it has stepped
        self._is_watching = False
        self._has_started_forward = False
        self._has_loaded_weights = False
        self._is_in_backward = False
        self._depth = 0  # of optimizers that step through others
        self._last_batch: Any = None  # until the first step
        self._last_weight: WeakKeyDictionary[nn.Module, Tensor] = WeakKeyDictionary()  # of each wrapper
        # Since the last step.
        self._samples = 0
        self._losses: list[Tensor] = []
        self._unscaled: Tensor | None = None
        around(Optimizer, "__init__", self._note_optimizer)
        register_optimizer_step_pre_hook(torch.compiler.disable(self._check_optimizer))

    @property
    def _is_in_charge(self) -> bool:
        """Not if the script has joined by itself, or a trainer's adapter will."""
        script = self.script
        return not script.is_in_trainer and (script.run is None or script.run is self.run)

    def note_wrapper(self, wrapper: DistributedDataParallel) -> None:
        if not self._is_in_charge:
            return
        self._wrapped.append(ref(unwrapped(self.script, wrapper)))
        self.script.seed_what_it_has_not()
        wrapper.register_forward_pre_hook(torch.compiler.disable(self._before_forward), with_kwargs=True)
        if not self._is_watching:
            self._is_watching = True
            around(Tensor, "backward", torch.compiler.disable(self._backward, recursive=False))
            around(torch.amp.GradScaler, "scale", self._scale)
            around(torch.amp.GradScaler, "step", self._scaled_step)
            around(nn.Module, "load_state_dict", self._load_state_dict)
            around(_DDPJoinHook, "main_hook", self._refuse_uneven_steps)
            boards.watch(lambda: self.run)

    def _refuse_uneven_steps(self, *_: Any) -> NoReturn:
        """The others of its machine would wait for it at their next step."""
        self.script.refuse(f"{UNEVEN} Give them as many batches each, or set procs to 1.")

    def _model(self) -> nn.Module | None:
        """Several are named by their number."""
        modules = {
            id(module): module for module in (wrapped() for wrapped in self._wrapped) if module is not None
        }
        if len(modules) > 1:
            return nn.ModuleList(modules.values())
        return next(iter(modules.values()), None)

    # Joining.

    def _note_optimizer(
        self, init: Callable[..., None], optimizer: Optimizer, *arguments: Any, **options: Any
    ) -> None:
        init(optimizer, *arguments, **options)
        self._optimizers[optimizer] = False

    def _check_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if self._optimizers.get(optimizer) or not self._is_in_charge:
            return
        self._optimizers[optimizer] = True
        script = self.script
        model = self._model()
        if not self.run and model and not (script.was_trained_before() or script.is_a_fork):
            self._join(model, optimizer)
        merged = self.run.memory.state.tensors().values() if self.run and not self.run.has_finished else ()
        if _holds_any(merged, optimizer):
            if script.setup.training["nodes"] > 1 and _trained_by(optimizer) - set(map(id, merged)):
                script.refuse(f"{OUTSIDE} Wrap every model in DDP before then, or leave nodes at 1.")
            cuda_graphs.before_step(optimizer, self._before_step)
            cuda_graphs.after_step(optimizer, self._after_step)
        elif script.setup.training["nodes"] > 1 and (self.run or script.was_trained_before()):
            script.refuse(f"{SECOND_MODEL} Make that a run of its own, or leave nodes at 1.")
        elif script.setup.training["nodes"] > 1:
            script.refuse(f"An optimizer took a step before the script joined the run. {HOW_TO_JOIN}")
        elif self.run or (model and script.was_trained_before()):
            script.warn(f"{SECOND_MODEL} It trains as it would alone, and only its files come back.")

    def _join(self, model: nn.Module, first: Optimizer) -> None:
        """Weights that only an optimizer holds, such as a loss's, are merged too."""
        optimizers = list(dict.fromkeys([*self._optimizers, first]))
        if any(_holds_any(model.parameters(), optimizer) for optimizer in optimizers):
            self.run = ProgramRun(self.script, model, optimizers)
            send_fingerprints(self.run, self._last_batch, first)
            self._last_batch = None

    # Steps.

    def _before_forward(self, wrapper: nn.Module, arguments: Any, options: Any) -> None:
        if not self._is_in_charge:
            return
        if not self._has_started_forward:
            self._has_started_forward = True
            self._load_starting_weights()
        if not self._optimizers and self.script.setup.training["nodes"] > 1:
            self._check_for_steps_by_hand(wrapper)
        if (
            torch.is_grad_enabled()
            and wrapper.training
            and self._wrapped[0]() is unwrapped(self.script, wrapper)
        ):
            batch = arguments or options
            self._samples += sample_count(batch) or 0
            self._last_batch = None if self.run else batch

    def _check_for_steps_by_hand(self, wrapper: nn.Module) -> None:
        """By the weights' values, since a change through `.data` leaves no other trace."""
        if not self._losses:
            return
        weights = [weight.detach() for weight in wrapper.parameters() if weight.requires_grad]
        before = self._last_weight.get(wrapper)
        if before is not None and not torch.equal(before, weights[-1]):
            self.script.refuse(f"{BY_HAND} Make the update an Optimizer's step, or leave nodes at 1.")
        self._last_weight[wrapper] = weights[-1].clone()

    def _load_starting_weights(self) -> None:
        """Not over the checkpoint of its own that a restarted program has loaded."""
        script, model = self.script, self._model()
        if script.workspace.starting_weights and model and not script.setup.place:
            load_starting_weights(model, Path(script.workspace.starting_weights))

    def _scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        self._unscaled = outputs if isinstance(outputs, Tensor) else None
        return scale(scaler, outputs)

    def _backward(self, backward: Callable[..., None], loss: Tensor, *arguments: Any, **options: Any) -> None:
        unscaled, self._unscaled = self._unscaled, None
        is_wanted = self._is_in_charge and not (self.run and self.run.has_finished)
        # A default device or a subclass of Tensor has torch call this a second time, from within.
        is_wanted = is_wanted and not self._is_in_backward
        if is_wanted and loss.numel() == 1 and not cuda_graphs.is_capturing():
            self._losses = [*self._losses[-1000:], (loss if unscaled is None else unscaled).detach()]
        was_in_backward, self._is_in_backward = self._is_in_backward, True
        try:
            backward(loss, *arguments, **options)
        finally:
            self._is_in_backward = was_in_backward

    def _before_step(self, *_: object) -> None:
        assert self.run
        self._depth += 1
        if self._depth > 1 or self.run.has_finished:
            return
        if self._has_loaded_weights:
            self._has_loaded_weights = False
            self.script.warn(LOADED_IN_MID_RUN)
        self.run.before_step()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        assert self.run
        self._depth -= 1
        if self._depth or self.run.has_finished:
            return
        self.run.sync.tally.count(self._samples)
        if self._losses:  # a program that accumulates has divided each by their number
            self.run.log_ahead({"loss": sum(self._losses[1:], self._losses[0])})
        self._samples = 0
        self._losses = []
        self.run.count_step(optimizer.param_groups[0].get("lr", 0.0))

    def _scaled_step(self, step: Any, scaler: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        """A step that the scaler skips still counts, since it may skip it on only some machines."""
        inner = innermost(optimizer)
        self._check_optimizer(inner)
        before = self.run.step if self.run else None
        result = step(scaler, optimizer, *arguments, **options)
        if self.run and self.run.step == before and not cuda_graphs.is_capturing():
            self._before_step()
            self._after_step(inner)
        return result

    def _load_state_dict(self, load: Any, module: nn.Module, *arguments: Any, **options: Any) -> Any:
        """The merge comes first, or a save that follows would replace what is loaded."""
        run = self.run
        if run and not run.has_finished and _shares_weights(module, run.model):
            run.look(may_save=False)
            self._has_loaded_weights = True
        return load(module, *arguments, **options)


def _shares_weights(module: nn.Module, model: nn.Module) -> bool:
    trained = {id(weight) for weight in model.parameters() if weight.requires_grad}
    return any(id(weight) in trained for weight in module.parameters())


def _trained_by(optimizer: Optimizer) -> set[int]:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return {id(weight) for weight in weights if weight.requires_grad}


def _holds_any(tensors: Any, optimizer: Optimizer) -> bool:
    stepped = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
    return any(id(tensor) in stepped for tensor in tensors)
