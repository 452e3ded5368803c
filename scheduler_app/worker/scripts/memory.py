"""All that a script has beside its model's weights: optimizers, schedulers, what it gave to `keep`, the
random generators, and those of its variables that training has changed.

A restart puts this back more than once. The optimizers and schedulers are as they were when `join` returns.
The rest waits until the loop is about to go on, as the script makes its variables only after `join`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from scheduler_app.worker.model.model_state import ModelState
from scheduler_app.worker.scripts.generators import global_generators
from scheduler_app.worker.scripts.loops import Loop
from scheduler_app.worker.scripts.rates import can_be_wound, hides_its_plan, steps_of
from scheduler_app.worker.scripts.stack import Stack, without_scope
from scheduler_app.worker.scripts.values import (
    Describer,
    Node,
    Packed,
    Restorer,
    baseline,
    changes,
    is_array,
    mark_of,
    packed,
    without_part_of_a_batch,
)

SCHEDULERS = (LRScheduler, ReduceLROnPlateau)


class Memory:
    def __init__(
        self,
        state: ModelState,
        device: torch.device,
        stack: Stack,
        optimizers: Sequence[Any],
        schedulers: Sequence[Any],
    ) -> None:
        self.state = state
        self.device = device
        self.stack = stack
        self.optimizers = list(optimizers)
        self.schedulers = list(schedulers)
        self.kept: dict[str, Any] = {}
        self._saved: dict[str, Any] = {}  # from before the restart, until the first step
        self._is_own = False
        self._unpacked: set[frozenset[str]] = set()
        self._filled: dict[str, ref[Any]] = {}  # arrays that the loop may write into, of any size
        self._baselines: dict[str, Node | None] = {}
        # A user who resumes with another rate or schedule wants that, and not the old one back.
        self._plan = repr(self._rates())
        self._has_same_plan = True

    def keep(self, name: str, thing: Any) -> None:
        self.kept[name] = thing
        if saved := self._saved.get("kept", {}).get(name):
            self._put_back_kept(saved, thing)

    def note_first_step(self, loops: list[Loop]) -> None:
        """A variable is kept once it differs from what it is now, or if the loop may have changed it."""
        changed_already = {name for loop in loops for name in loop.changes}
        self._unpacked = {names for loop in loops for names in loop.unpacked}
        describer = self._describer()
        restored = self._saved.get("variables", {})
        marks = {mark_of(tensor) for tensor in self.state.tensors().values() if tensor.requires_grad}
        self._baselines = {
            name: baseline(describer.variable(value), restored.get(name), marks, changed_already)
            for name, value in self._variables().items()
            if without_scope(name) not in changed_already
        }
        self._filled = {
            name: ref(value)
            for name, value in self.stack.variables().items()
            if without_scope(name) in changed_already and is_array(value)
        }
        self._saved = {}
        self.stack.drop_copies()

    # Saving.

    def describe(self) -> dict[str, Any]:
        describer = self._describer()
        kept = {name: packed(describer.wholly(thing)) for name, thing in self.kept.items()}
        variables = {
            name: describer.wholly(value) if self._is_filled(name, value) else describer.variable(value)
            for name, value in self._variables().items()
        }
        for names in self._unpacked:
            together = {name: node for name, node in variables.items() if without_scope(name) in names}
            variables |= without_part_of_a_batch(together)
        changed = ((name, changes(node, self._baselines.get(name))) for name, node in variables.items())
        return {
            "plan": self._plan,
            "rates": self._rates(),
            "schedules": {name: steps_of(scheduler) for name, scheduler in self._windable().items()},
            "groups": self.groups(),
            "kept": kept,
            "variables": {name: packed(node) for name, node in changed if node},
            "random": packed(describer.wholly(global_generators())),
            "device random": torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None,
        }

    def groups(self) -> list[list[list[str]]]:
        """The names of the weights in each group of each optimizer."""
        names = {id(tensor): name for name, tensor in self.state.tensors().items()}
        return [
            [[names.get(id(tensor), "") for tensor in group["params"]] for group in optimizer.param_groups]
            for optimizer in self.optimizers
        ]

    def moments(self) -> list[Any]:
        describer = Describer([], [], self.stack.is_own)
        return [
            (type(optimizer).__name__, packed(describer.wholly(dict(optimizer.state_dict()["state"]))))
            for optimizer in self.optimizers
        ]

    def _is_filled(self, name: str, value: Any) -> bool:
        """A batch would be another array by now."""
        return name in self._filled and self._filled[name]() is value

    def _variables(self) -> dict[str, Any]:
        """The script's, and the plain attributes of the model's modules, such as a temperature."""
        modules = self.state.model.named_modules()
        return self.stack.variables() | {f"<model>.{name}:": vars(module) for name, module in modules}

    def _windable(self) -> dict[str, Any]:
        """Those from before `join` by their number, and those that were made later by their variable."""
        named = {str(number): scheduler for number, scheduler in enumerate(self.schedulers)}
        for name, value in self.stack.variables().items():
            if issubclass(type(value), SCHEDULERS) and not any(value is known for known in named.values()):
                named[name] = value
        named = {name: getattr(scheduler, "scheduler", scheduler) for name, scheduler in named.items()}
        return {
            name: scheduler for name, scheduler in named.items() if can_be_wound(scheduler, named.values())
        }

    def _rates(self) -> Packed:
        groups = [[_settings_of(group) for group in optimizer.param_groups] for optimizer in self.optimizers]
        return packed(Describer([], self.optimizers, self.stack.is_own).wholly([groups, self.schedulers]))

    def _describer(self) -> Describer:
        moments = (
            value
            for optimizer in self.optimizers
            for state in optimizer.state.values()
            for value in _values(state)
        )
        model = self.state.model
        elsewhere = [*self.optimizers, *self.schedulers, *self.kept.values(), *moments, *model.modules()]
        return Describer(self.state.tensors().values(), elsewhere, self.stack.is_own)

    # Putting back.

    def take_up(self, saved: dict[str, Any], *, is_own: bool, is_changed: bool) -> None:
        self._saved = saved
        self._is_own = is_own
        tensors = self.state.tensors()
        for optimizer, groups in zip(self.optimizers, saved["groups"], strict=False):
            held = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
            for names in groups[len(optimizer.param_groups) :]:  # the loop added these, and is past that now
                if all(name in tensors and id(tensors[name]) not in held for name in names):
                    optimizer.add_param_group({"params": [tensors[name] for name in names]})
        self._has_same_plan = saved["plan"] == self._plan and not (is_changed and self._may_hide_a_plan())
        self._put_back_rates()

    def _may_hide_a_plan(self) -> bool:
        """Whether a scheduler may have another length, although all looked the same at `join`."""
        if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in self.schedulers):
            return False  # the rates that it has set could not be worked out again
        is_one_made_later = not all(map(str.isdigit, self._saved.get("schedules", {})))
        return is_one_made_later or any(map(hides_its_plan, self._windable().values()))

    def unwound(self) -> list[tuple[Any, int]]:
        """Schedulers of another plan take over nothing but how far the saved ones had come."""
        if self._has_same_plan or not self._saved:
            return []
        steps = self._saved.get("schedules") or _steps_in(self._saved["rates"])
        return [(scheduler, steps[name]) for name, scheduler in self._windable().items() if name in steps]

    def has_counter_at(self, step: int) -> bool:
        """Whether one of the variables that were put back seems to count the steps."""

        def counts(node: Packed) -> bool:
            kind, content = node
            if kind in ("object", "dict"):
                return any(map(counts, content.values()))
            return kind == "scalar" and type(content) is int and content in (step, step + 1)

        return any(map(counts, self._saved.get("variables", {}).values()))

    def take_up_moments(self, saved: list[Any], groups: list[list[list[str]]]) -> bool:
        """False if the optimizers start afresh, since mended code has others."""
        kinds = [type(optimizer).__name__ for optimizer in self.optimizers]
        if [kind for kind, _ in saved] != kinds or groups != self.groups():
            return False
        for optimizer, (_, moments) in zip(self.optimizers, saved, strict=True):
            state = self._restorer.put_back(moments, None)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return True

    def put_back(self) -> list[str]:
        """The loop is about to go on. Returns the variables whose state is lost, as it has yet to make them.

        It does nothing in a script that has not restarted, or has taken a step.
        """
        saved = self._saved
        if not saved:
            return []
        self._put_back_rates()
        for name, thing in self.kept.items():
            if name in saved["kept"]:
                self._put_back_kept(saved["kept"][name], thing)
        current = self._variables()
        are_wound = not self._has_same_plan and "schedules" in saved
        variables = {
            name: node
            for name, node in saved["variables"].items()
            if not are_wound or not _is_by_plan(current.get(name))
        }
        values = {name: self._restorer.put_back(node, current.get(name)) for name, node in variables.items()}
        self.stack.assign(
            {name: value for name, value in values.items() if value is not None or name in current}
        )
        self._restorer.put_back(saved["random"], global_generators())
        if self._is_own and saved["device random"] is not None and self.device.type == "cuda":
            torch.cuda.set_rng_state(saved["device random"], self.device)
        stateful = (name for name, (kind, _) in variables.items() if kind == "state")
        return [without_scope(name) for name in stateful if name in current and values[name] is None]

    def _put_back_kept(self, saved: Packed, thing: Any) -> None:
        if isinstance(thing, dict):
            _, content = saved
            for key in thing.keys() - content.keys():
                del thing[key]
        self._restorer.put_back(saved, thing)

    def _put_back_rates(self) -> None:
        if self._has_same_plan:
            groups = [list(optimizer.param_groups) for optimizer in self.optimizers]
            self._restorer.put_back(self._saved["rates"], [groups, list(self.schedulers)])

    @property
    def _restorer(self) -> Restorer:
        return Restorer(self.device, lambda: copy.deepcopy(self.state.model), self.stack.is_own, self._is_own)


def _is_by_plan(value: Any) -> bool:
    return issubclass(type(value), LRScheduler) and not isinstance(value, ReduceLROnPlateau)


def _steps_in(saved_rates: Packed) -> dict[str, int]:
    """Of each scheduler, for a state that has no "schedules"."""
    _, (_groups, schedulers) = saved_rates  # as `_rates` packs them
    _, states = schedulers
    steps = {}
    for number, (kind, state) in enumerate(states):
        if kind == "state" and "last_epoch" in state:
            _, steps[str(number)] = state["last_epoch"]
    return steps


def visible_schedulers(stack: Stack) -> list[Any]:
    found = {id(value): value for value in stack.variables().values() if issubclass(type(value), SCHEDULERS)}
    return list(found.values())


def change_with_copies(state: ModelState, stack: Stack, change: Callable[[], None]) -> None:
    """Changes the model's weights, and the script's copies of them, such as a moving average."""
    model = state.tensors()
    describer = Describer(model.values(), state.model.modules(), stack.is_own)
    holders = (list(describer.variable(value).tensors()) for value in stack.variables().values())
    copies = [pair for held in holders for pair in _copies_among(held, model)]
    change()
    for duplicate, original in copies:
        duplicate.copy_(original.detach())


def _copies_among(held: list[tuple[str, Tensor]], model: dict[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each with its original. None unless the whole model is there: by name, or else its weights in order."""

    def is_copy(tensor: Tensor, original: Tensor) -> bool:
        return tensor.shape == original.shape and torch.equal(tensor, original.to(tensor))

    weights = [tensor for tensor in model.values() if tensor.requires_grad]
    by_name = [
        (tensor, model[name])
        for key, tensor in held
        for name in {key, key.partition(".")[2]} & model.keys()  # a wrapper adds a prefix
        if is_copy(tensor, model[name])
    ]
    if {id(weight) for weight in weights} <= {id(original) for _, original in by_name}:
        return by_name
    unread = (tensor for _, tensor in held)
    in_order = []
    for weight in weights:
        duplicate = next((tensor for tensor in unread if is_copy(tensor, weight)), None)
        if duplicate is None:
            return []
        in_order.append((duplicate, weight))
    return in_order


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}


def _values(state: Any) -> Any:
    return state.values() if isinstance(state, dict) else ()
