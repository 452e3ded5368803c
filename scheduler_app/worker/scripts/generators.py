"""The random generators of Python, torch and NumPy, behind one set of calls."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch


def global_generators() -> list[Any]:
    """Those of the host."""
    numpy = sys.modules.get("numpy.random")
    return [random._inst, torch.default_generator, *([numpy.mtrand._rand] if numpy else [])]


def is_generator(value: Any) -> bool:
    is_numpys = type(value).__module__.startswith("numpy.random") and hasattr(value, "standard_normal")
    return is_numpys or type(value) in (torch.Generator, random.Random)


def state_of(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def set_seed(generator: Any, seed: int) -> None:
    if hasattr(generator, "bit_generator"):
        set_state(generator, type(generator.bit_generator)(seed).state)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed if isinstance(generator, random.Random) else seed % 2**32)


def reseed(owner: Any, seed: int) -> None:
    """Seeds the generators that an object holds."""
    for value in getattr(owner, "__dict__", {}).values():
        if is_generator(value) and not any(value is generator for generator in global_generators()):
            set_seed(value, seed)


class LentGenerators:
    """Within each `with`, the global generators go on with a sequence of their own."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generators = global_generators()
        self._other_states: list[Any] = []

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        states = self._other_states
        self._other_states = [state_of(generator) for generator in self._generators]
        for index, generator in enumerate(self._generators):
            if states:
                set_state(generator, states[index])
            else:
                set_seed(generator, self._seed)
