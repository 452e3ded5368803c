"""What quantized layers put into a model's state, which is not what they seem to.

- bitsandbytes adds scales that are neither parameters nor buffers. They follow from the frozen weight, so
  each node builds its own. `load_state_dict` would refuse them, and their last bits depend on the GPU.
- GPTQ and AWQ register the packed weight and its scales as buffers, though nothing ever changes them.
- torchao's weight is a wrapper: it has no memory of its own, only plain tensors inside.
"""

from __future__ import annotations

from itertools import chain

from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from scheduler_app.protocol.layout import OUTSIDE


class QuantizedLayers:
    def __init__(self, model: nn.Module) -> None:
        self.constants: set[str] = set()  # the names of their parameters and buffers, as `unwrapped` has them
        self.scales: set[str] = set()  # the names of all else in their state
        self.scaled: set[str] = set()  # the names of the weights that those belong to
        for path, layer in model.named_modules(remove_duplicate=False):
            own = dict(chain(layer.named_parameters(recurse=False), layer.named_buffers(recurse=False)))
            if any(_is_packed(name, tensor) for name, tensor in own.items()):
                self._add(f"{path}." if path else "", layer, own)

    def _add(self, prefix: str, layer: nn.Module, own: dict[str, Tensor]) -> None:
        children = dict(layer.named_children())
        for name, value in layer.state_dict(keep_vars=True).items():
            if name in own:
                self.constants.update(unwrapped(prefix + name, value))
            elif name.partition(".")[0] not in (*children, "_extra_state"):
                self.scales.add(prefix + name)
                self.scaled.add(prefix + "weight")


def unwrapped(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """The plain tensors inside a frozen wrapper. Any other tensor stands for itself."""
    if not _is_frozen_wrapper(tensor):
        return {name: tensor}
    found: dict[str, Tensor] = {}
    attributes, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
    for attribute in attributes:
        found |= unwrapped(f"{OUTSIDE}{name.removeprefix(OUTSIDE)}.{attribute}", getattr(tensor, attribute))
    return found


def _is_frozen_wrapper(tensor: Tensor) -> bool:
    is_shard = type(tensor).__name__ == "DTensor"
    return not (tensor.requires_grad or is_shard) and is_traceable_wrapper_subclass(tensor)


def _is_packed(name: str, tensor: Tensor) -> bool:
    if _is_frozen_wrapper(tensor) or hasattr(tensor, "quant_state"):
        return True
    holds_codes = tensor.itemsize == 1 or not (tensor.is_floating_point() or tensor.is_complex())
    return name in ("weight", "qweight") and holds_codes and not tensor.requires_grad
