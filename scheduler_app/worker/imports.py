"""Importing torch quickly, and acting on a script's imports."""

import copy
import gc
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@cache
def import_quickly(*modules: str) -> None:
    """Importing torch takes seconds, a good part of them in the garbage collector.

    Only the first call does anything. What is alive at that moment is never collected.
    """
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()  # or every full collection, and the exit, would walk it all again
        gc.enable()


def when_imported(name: str, then: Callable[[ModuleType], object]) -> None:
    """Calls `then` with the module right after its import, which may never come."""
    if name in sys.modules:
        _when_complete(sys.modules[name], then)
        return

    class Finder:
        is_asking_others = False  # one of which may wait for the same module, and ask this one in turn

        def find_spec(self, wanted: str, *where: Any) -> ModuleSpec | None:
            if wanted != name or self.is_asking_others:
                return None
            self.is_asking_others = True
            try:
                spec = next(filter(None, (finder.find_spec(name, *where) for finder in sys.meta_path)), None)
            finally:
                self.is_asking_others = False
            if spec and spec.loader:
                loader = spec.loader
                spec.loader = copy.copy(loader)  # one loader may serve many modules

                def execute(module: ModuleType) -> None:
                    with _collector_paused():
                        loader.exec_module(module)
                        then(module)

                vars(spec.loader)["exec_module"] = execute
            return spec

    sys.meta_path.insert(0, Finder())


def _when_complete(module: ModuleType, then: Callable[[ModuleType], object]) -> None:
    """A framework that is the first to import torch is itself only half imported when we hear of that."""
    spec: Any = getattr(module, "__spec__", None)
    if not getattr(spec, "_initializing", False):
        then(module)
        return

    class WatchedSpec(type(spec)):  # type: ignore[misc]
        """Its loader is running already. The only sign of the end is that importlib clears this flag."""

        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and spec.name in sys.modules:  # a failed import has left them
                then(module)

    spec.__class__ = WatchedSpec


@contextmanager
def _collector_paused() -> Iterator[None]:
    """For a large import in a script, whose own objects must stay collectable."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
