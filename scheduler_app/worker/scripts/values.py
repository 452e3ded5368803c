"""Turns a script's variables into plain data, and puts that data back into them.

A value is described as a tree of Nodes. What is no data, such as a file or a function, is left out, and so is
all that is part of the model. Two trees can be compared, so that only what training has changed is kept. That
matters beyond the size: a worker may be given another's state, and must keep its own rank and paths.

Another node may have made the bytes, so they hold only what `torch.load(weights_only=True)` accepts.
"""

from __future__ import annotations

import inspect
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from scheduler_app.worker.scripts.generators import is_generator, set_state, state_of

SMALL_TENSOR = 1 << 14  # values; a larger one that nobody asked us to keep is most likely a batch
MOST_NODES = 200_000  # in one variable; more is most likely a data set
DEEPEST = 12
SCALARS = (type(None), bool, int, float, str)
SEQUENCES = {"list": list, "tuple": tuple, "set": set, "deque": deque}
NAMESPACES = (SimpleNamespace, Namespace)
BY_KEY = ("dict", "object", "state", "closure")
CLASS = "<class>"  # among an object's attributes
# A node's kind, and its content as plain data. It is stored, and so cannot be a class of ours.
Packed = tuple[str, Any]


@dataclass(frozen=True)
class Node:
    kind: str
    content: Any = None  # a scalar, a list or dict of nodes, or a tensor's shape and sum
    tensor: Tensor | None = field(default=None, compare=False)

    def tensors(self, key: str = "") -> Iterator[tuple[str, Tensor]]:
        if self.tensor is not None:
            yield key, self.tensor
        elif self.kind in BY_KEY:
            for name, child in self.content.items():
                yield from child.tensors(str(name))
        elif self.kind in SEQUENCES:
            for child in self.content:
                yield from child.tensors()


LEFT_OUT = Node("left out")
TOO_LARGE = Node("left out", "too large")


class TooLarge(Exception):
    pass


class Describer:
    def __init__(
        self, model: Iterable[Tensor], elsewhere: Iterable[Any], is_own_file: Callable[[str], bool]
    ) -> None:
        """`elsewhere` are the tensors and objects that are kept in another way."""
        model = list(model)
        elsewhere = list(elsewhere)
        tensors = [*model, *(thing for thing in elsewhere if isinstance(thing, Tensor))]
        self._memory = {_address(tensor) for tensor in tensors if _is_plain(tensor) and tensor.numel()}
        self._shapes = {tensor.shape for tensor in model}
        self._seen = {id(thing) for thing in elsewhere}
        self._is_own_file = is_own_file
        self._nodes_left = 0

    def wholly(self, value: Any) -> Node:
        """Of something that the script asked us to keep."""
        self._nodes_left = sys.maxsize
        self._seen.discard(id(value))
        return self._node(value, 0, is_wanted=True)

    def variable(self, value: Any) -> Node:
        self._nodes_left = MOST_NODES
        try:
            return self._node(value, 0, is_wanted=False)
        except TooLarge:
            return LEFT_OUT

    def _node(self, value: Any, depth: int, *, is_wanted: bool) -> Node:
        self._nodes_left -= 1
        if self._nodes_left < 0:
            raise TooLarge
        if type(value) in SCALARS:
            return Node("scalar", value)
        if type(value) is type(Path()):
            return Node("path", str(value))
        if isinstance(value, Tensor):
            return self._tensor("tensor", value, is_wanted=is_wanted)
        if _is_numpy(value):
            return self._array(value, is_wanted=is_wanted)
        if depth > DEEPEST or id(value) in self._seen:
            return LEFT_OUT

        def children(items: Mapping[Any, Any], *, is_wanted: bool = is_wanted) -> dict[Any, Node]:
            named = ((key, item) for key, item in list(items.items()) if type(key) in SCALARS)
            return {key: self._node(item, depth + 1, is_wanted=is_wanted) for key, item in named}

        if is_generator(value):
            return Node("random", [self._node(state_of(value), depth + 1, is_wanted=True)])
        if has_state(value):
            self._seen.add(id(value))
            return Node("state", children(value.state_dict(), is_wanted=True))
        if isinstance(value, dict):
            return Node("dict", without_part_of_a_batch(children(value)))
        for kind, sequence in SEQUENCES.items():
            if type(value) is sequence:
                items = [self._node(item, depth + 1, is_wanted=is_wanted) for item in list(value)]
                return TOO_LARGE if TOO_LARGE in items else Node(kind, items)
        if type(value) is FunctionType and self._is_own_file(value.__code__.co_filename):
            self._seen.add(id(value))
            return Node("closure", without_part_of_a_batch(children(_enclosed_by(value))))
        if self._is_record(value) or (is_wanted and not depth and hasattr(value, "__dict__")):
            self._seen.add(id(value))
            return Node("object", children(vars(value) | {CLASS: _name_of(type(value))}))
        return LEFT_OUT

    def _array(self, value: Any, *, is_wanted: bool) -> Node:
        """Of NumPy's, or one of its scalars."""
        holds_numbers = value.dtype.kind in "biuf"
        if not holds_numbers or not (is_wanted or value.size <= SMALL_TENSOR):
            return LEFT_OUT
        if not value.ndim:
            return Node("scalar", value.item())
        return self._tensor("array", torch.tensor(value.copy()), is_wanted=True)

    def _tensor(self, kind: str, tensor: Tensor, *, is_wanted: bool) -> Node:
        if not _is_plain(tensor) or _address(tensor) in self._memory:
            return LEFT_OUT
        is_like_a_weight = tensor.shape in self._shapes and tensor.grad_fn is None
        if not (is_wanted or tensor.numel() <= SMALL_TENSOR or is_like_a_weight):
            return TOO_LARGE
        return Node(kind, mark_of(tensor), tensor.detach())

    def _is_record(self, value: Any) -> bool:
        """An object of one of the script's own classes, such as its early stopper or its trainer."""
        file = getattr(sys.modules.get(type(value).__module__), "__file__", None) or ""
        is_own = self._is_own_file(file) and not isinstance(value, type | Dataset | DataLoader | Sampler)
        return (is_own and hasattr(value, "__dict__")) or type(value) in NAMESPACES


def without_part_of_a_batch(together: dict[Any, Node]) -> dict[Any, Node]:
    """If a batch's images are left out, its labels must be too, or they would meet other images."""
    if TOO_LARGE not in together.values():
        return together
    return {
        key: TOO_LARGE if any(tensor.numel() > 1 for _, tensor in node.tensors()) else node
        for key, node in together.items()
    }


def is_array(value: Any) -> bool:
    return (isinstance(value, Tensor) or _is_numpy(value)) and value.ndim > 0


def _is_numpy(value: Any) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "dtype")


def has_state(value: Any) -> bool:
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods)) and not isinstance(value, DataLoader | Dataset | Sampler)


def mark_of(tensor: Tensor) -> tuple[Any, ...]:
    """Changes with the tensor's values. Its version would not, as scripts write through `.data`."""
    wide = torch.float32 if tensor.is_floating_point() and tensor.itemsize < 4 else None
    return tuple(tensor.shape), tensor.detach().sum(dtype=wide).item()


def changes(now: Node, before: Node | None) -> Node | None:
    """The part of `now` that differs. A sequence is kept whole or not at all."""
    if now == before or now.kind == LEFT_OUT.kind:
        return None
    if before is None or now.kind != before.kind or now.kind not in BY_KEY:
        return now
    differing = ((key, changes(child, before.content.get(key))) for key, child in now.content.items())
    changed = {key: child for key, child in differing if child}
    return Node(now.kind, changed) if changed else None


def baseline(
    node: Node, restored: Packed | None, model_marks: set[Any], changed: Container[str] = ()
) -> Node | None:
    """What later trees are compared with. It holds no tensors.

    What a restart has put back counts as changed, as does a random generator, and a copy of the model, since
    a restarted script would copy later weights. So do the attributes that are named in `changed`.
    """
    if node.kind in BY_KEY:
        restored_kind, restored_content = restored or (None, None)
        known: Any = restored_content if restored_kind == node.kind else {}
        children = (
            (key, baseline(child, known.get(key), model_marks, changed))
            for key, child in node.content.items()
            if node.kind != "object" or key not in changed
        )
        return Node(node.kind, {key: child for key, child in children if child})
    if restored or node.kind == "random" or (node.kind == "tensor" and node.content in model_marks):
        return None
    if node.kind in SEQUENCES:
        return Node(node.kind, [baseline(child, None, model_marks) for child in node.content])
    return Node(node.kind, node.content)


def packed(node: Node) -> Packed:
    tensor = node.tensor
    if tensor is not None:
        is_view = tensor.untyped_storage().nbytes() > tensor.nbytes  # torch would save all that it is part of
        return node.kind, (tensor.clone() if is_view else tensor, tensor.device.type)
    if node.kind in BY_KEY:
        return node.kind, {key: packed(child) for key, child in node.content.items()}
    if node.kind in (*SEQUENCES, "random"):
        return node.kind, [packed(child) for child in node.content]
    return node.kind, node.content


@dataclass(frozen=True)
class Restorer:
    device: torch.device
    copy_of_model: Callable[[], nn.Module]
    is_own_file: Callable[[str], bool]
    is_own: bool  # or else the data is another worker's, whose random numbers must not be drawn here too

    def put_back(self, saved: Packed, current: Any) -> Any:
        """In place wherever that is possible. Returns what the variable is to hold."""
        kind, content = saved
        if kind == "scalar":
            return content
        if kind == "path":
            return Path(content)
        if kind in ("tensor", "array"):
            tensor, device = content
            return self._tensor(kind, tensor, device, current)
        if kind in SEQUENCES:
            return self._sequence(kind, content, current)
        if kind == "dict":
            return self._update(current if isinstance(current, dict) else {}, content)
        if kind == "state":
            return self._state(content, current)
        if kind == "object" and current is None and CLASS in content:
            _, class_name = content[CLASS]
            current = self._blank(class_name)
        if kind == "object" and hasattr(current, "__dict__"):
            self._update(vars(current), {name: child for name, child in content.items() if name != CLASS})
        elif kind == "closure" and type(current) is FunctionType:
            values = self._update(_enclosed_by(current), content)
            for name, cell in _cells(current).items():
                if name in values:
                    cell.cell_contents = values[name]
        elif kind == "random" and self.is_own and is_generator(current):
            [state] = content
            set_state(current, self.put_back(state, state_of(current)))
        return current

    def _blank(self, name: str) -> Any:
        """An object that the loop made, and has not made again."""
        module, _, inner = name.partition(":")
        kind: Any = getattr(sys.modules.get(module), inner, None)
        is_own = self.is_own_file(getattr(sys.modules.get(module), "__file__", None) or "")
        return kind.__new__(kind) if inspect.isclass(kind) and (is_own or kind in NAMESPACES) else None

    def _update(self, values: dict[Any, Any], saved: dict[Any, Packed]) -> dict[Any, Any]:
        for key, child in saved.items():
            kind, _ = child
            value = self.put_back(child, values.get(key))
            if value is not None or kind == "scalar":  # any other None is what could not be made
                values[key] = value
        return values

    def _state(self, saved: dict[str, Packed], current: Any) -> Any:
        if current is None and saved:
            model = self.copy_of_model()
            if saved.keys() <= model.state_dict().keys():
                current = model  # such as the best model so far, which the loop has not copied yet
        if has_state(current):
            # A quantized layer refuses parts of its own state_dict.
            is_module = type(current).load_state_dict is nn.Module.load_state_dict
            options = {"strict": False} if is_module else {}
            current.load_state_dict(self._update(current.state_dict(), saved), **options)
        return current

    def _tensor(self, kind: str, saved: Tensor, device: str, current: Any) -> Any:
        if kind == "array":
            return saved.numpy().copy()
        is_alike = (
            isinstance(current, Tensor) and current.shape == saved.shape and current.dtype == saved.dtype
        )
        if is_alike and current.grad_fn is None and current._base is None:
            current.data.copy_(saved)
            return current
        return saved.to("cpu" if device == "cpu" else self.device, copy=True)

    def _sequence(self, kind: str, saved: list[Packed], current: Any) -> Any:
        is_alike = type(current) is SEQUENCES[kind]
        before = list(current) if is_alike and kind != "set" else []
        before += [None] * (len(saved) - len(before))
        items = [self.put_back(child, item) for child, item in zip(saved, before, strict=False)]
        if not is_alike or kind == "tuple":
            return SEQUENCES[kind](items)
        current.clear()
        if kind == "set":
            current.update(items)
        else:
            current.extend(items)
        return current


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _enclosed_by(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in _cells(function).items():
        with suppress(ValueError):  # it has no value yet
            values[name] = cell.cell_contents
    return values


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    is_float8 = tensor.is_floating_point() and tensor.itemsize == 1
    return is_dense and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or is_float8)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
