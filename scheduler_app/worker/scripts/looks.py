"""Notices when a script is about to save or evaluate its model, so that it can be shown a merge first.

These are looks: `state_dict`, pickling or copying a module, `torch.save` of any weight, `eval()`, and a call
of a module without gradients. A line that looks at every step, as a moving average or a GAN does, is not held
up, unless it is a `torch.save`. Nothing is stored in the model, which must still be pickled, copied and
scripted.
"""

from __future__ import annotations

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.module import register_module_forward_pre_hook

from scheduler_app.worker.jobs.data import tensors_in
from scheduler_app.worker.model import cuda_graphs
from scheduler_app.worker.patching import around
from scheduler_app.worker.scripts.stack import Site

HABIT_AFTER = 2  # steps in a row
SAMPLED_VALUES = 16


@dataclass(frozen=True)
class Streak:
    """Steps in a row at which one line of the script has looked."""

    step: int  # the last of them
    length: int

    def extended_to(self, step: int) -> Streak:
        if step == self.step:
            return self
        return Streak(step, self.length + 1 if step == self.step + 1 else 1)


@dataclass(frozen=True)
class Probe:
    """A weight, and places in it that training moves."""

    weight: Tensor
    places: Tensor

    def read(self) -> Tensor:
        return self.weight.detach().take(self.places.to(self.weight.device))


class Looks:
    def __init__(
        self,
        model: nn.Module,
        site: Callable[[], Site],
        step: Callable[[], int],
        show: Callable[[bool], None],
    ) -> None:
        """`site` and `step` say where the script is. `show` is told whether the look may be a save."""
        self.model = model
        self._site = site
        self._step = step
        self._has_probes = False
        self._show = show
        self._trained = {
            id(module) for module in model.modules() if next(module.parameters(), None) is not None
        }
        self._streaks: dict[Site, Streak] = {}
        self._is_ours = False  # whatever happens meanwhile is no look of the script's
        self._forward_hook: Any = None
        self._probes: list[Probe] = []
        self._samples: list[Tensor] = []  # of the probes, as the last step or merge left them
        # For each of the last steps: the samples after the step before, and those just before its own.
        self._between_steps: deque[tuple[list[Tensor], list[Tensor]]] = deque(maxlen=HABIT_AFTER)
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        uncompiled = torch.compiler.disable
        around(nn.Module, "state_dict", uncompiled(self._reading))
        around(nn.Module, "__getstate__", uncompiled(self._reading))
        around(_NormBase, "reset_running_stats", uncompiled(self._reading))  # or a merge would undo that
        around(nn.Module, "train", uncompiled(self._train))
        around(torch, "save", uncompiled(self._save))
        for context in (torch.no_grad, torch.inference_mode):
            around(context, "__enter__", self._enter)
            around(context, "__exit__", self._exit)

    @contextmanager
    def ignored(self) -> Iterator[None]:
        was_ours = self._is_ours
        self._is_ours = True
        try:
            yield
        finally:
            self._is_ours = was_ours

    def look(self, *, may_save: bool, ignores_habit: bool = False) -> None:
        if self._is_ours or cuda_graphs.is_capturing() or not _in_main_thread():
            return
        if self._is_habit() and not ignores_habit:
            return
        with self.ignored():
            if not self._holds_other_weights():
                self._show(may_save)
                self.note_weights()

    def before_step(self) -> None:
        if not self._has_probes:
            self._has_probes = True
            self._probes = _probes_in(self.model)
        self._between_steps.append((self._samples, self._sample()))  # comparing them would wait for the GPU

    def note_weights(self) -> None:
        self._samples = self._sample()

    def _sample(self) -> list[Tensor]:
        return [probe.read() for probe in self._probes]

    def _holds_other_weights(self) -> bool:
        """Such as an average that is lent to the model to be scored. Those must not be merged, nor replaced.

        They are put back before the next step. A change that stays, such as clipping, is part of the
        training.
        """
        edits_its_weights = any(_differ(*samples) for samples in self._between_steps)
        return _differ(self._samples, self._sample()) and not edits_its_weights

    def _is_habit(self) -> bool:
        site = self._site()
        step = self._step()
        streak = self._streaks.get(site, Streak(step, 1)).extended_to(step)
        self._streaks[site] = streak
        return streak.length > HABIT_AFTER

    def _reading(self, read: Callable[..., Any], module: nn.Module, *arguments: Any, **options: Any) -> Any:
        if id(module) not in self._trained or not _in_main_thread():
            return read(module, *arguments, **options)
        self.look(may_save=True)
        with self.ignored():  # its parts are read next
            return read(module, *arguments, **options)

    def _train(self, train: Callable[..., Any], module: nn.Module, mode: bool = True) -> Any:
        if mode or id(module) not in self._trained:
            return train(module, mode)
        self.look(may_save=False)
        with self.ignored():
            return train(module, mode)

    def _save(self, save: Callable[..., Any], obj: Any, *arguments: Any, **options: Any) -> Any:
        if not self._is_ours:
            weights = {_address(weight) for weight in self.model.parameters()}
            if id(obj) in self._trained or any(_address(tensor) in weights for tensor in tensors_in(obj)):
                self.look(may_save=True, ignores_habit=True)
        return save(obj, *arguments, **options)

    # A hook on every call of a module would slow the training, so there is one only while gradients are off.

    def _enter(self, enter: Callable[..., Any], context: Any) -> Any:
        is_scripts = not (self._is_ours or torch.compiler.is_compiling())
        if is_scripts and torch.is_grad_enabled() and _in_main_thread() and not self._forward_hook:
            self._forward_hook = register_module_forward_pre_hook(self._before_call)
        return enter(context)

    def _exit(self, leave: Callable[..., Any], context: Any, *error: Any) -> Any:
        result = leave(context, *error)
        if self._forward_hook and torch.is_grad_enabled() and _in_main_thread():
            self._remove_hook()
        return result

    @torch.compiler.disable
    def _before_call(self, module: nn.Module, _: Any) -> None:
        if id(module) in self._trained and not torch.is_grad_enabled():
            self._remove_hook()
            self.look(may_save=False)

    def _remove_hook(self) -> None:
        if self._forward_hook:
            self._forward_hook.remove()
            self._forward_hook = None


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _probes_in(model: nn.Module) -> list[Probe]:
    """The first and the last weight that have a gradient, where that is steepest."""
    weights = [
        weight for weight in model.parameters() if weight.requires_grad and type(weight) is nn.Parameter
    ]
    slopes = [(weight, weight.grad.to_dense()) for weight in weights if weight.grad is not None]
    if not slopes:  # a closure has yet to compute them
        slopes = [(weight, weight.detach()) for weight in weights]
    matrices = [(weight, slope) for weight, slope in slopes if weight.ndim > 1]
    slopes = matrices or slopes  # a scale is often clamped
    if len(slopes) > 2:
        slopes = [slopes[0], slopes[-1]]
    probes = []
    for weight, slope in slopes:
        steepest = slope.abs().flatten().topk(min(SAMPLED_VALUES, slope.numel()))
        probes.append(Probe(weight, steepest.indices))
    return probes


def _differ(before: list[Tensor], after: list[Tensor]) -> bool:
    return not all(torch.equal(now.to(then), then) for then, now in zip(before, after, strict=False))


def _address(tensor: Tensor) -> int | None:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else id(tensor)
