"""Lets a script's process join the run, in whichever way it comes to train.

Nothing here imports torch, since a script may set variables first that torch reads only once. What must be
done to torch or to a training framework is done when the script imports it. No framework is a dependency.
"""

from __future__ import annotations

import importlib
import random
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import roundhouse
from scheduler_app.worker.imports import when_imported
from scheduler_app.worker.patching import around
from scheduler_app.worker.scripts.script_process import ScriptProcess

ADAPTERS = {
    "accelerate.state": "accelerate",
    "transformers.training_args": "hugging_face",
    "transformers.trainer": "hugging_face",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "lightning.fabric": "fabric",
    "lightning_fabric": "fabric",
}
SEEDING = {"random": "seed", "numpy.random": "seed", "torch": "manual_seed"}


def prepare(script: ScriptProcess) -> None:
    def join(things: tuple[Any, ...], named: dict[str, Any], steps: int | None) -> roundhouse.Run:
        return _ours("joining").join(script, things, named, steps)

    def adapt(adapter: str, framework: ModuleType) -> None:
        _ours(f"trainers.{adapter}").adapt(framework, script)

    roundhouse._join = join
    when_imported("torch", lambda _: _ours("joining").prepare_torch(script))
    for name, adapter in ADAPTERS.items():
        when_imported(name, partial(adapt, adapter))


def seed_alike(script: ScriptProcess) -> None:
    """All workers start from one seed, so that they build the same model and split their data alike."""
    seed = script.setup.training["seed"]

    def seed_once_imported(function: str, module: ModuleType) -> None:
        def note_seeding(seed: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            script.seeded_by_us.pop(module.__name__, None)
            return seed(*arguments, **options)

        getattr(module, function)(seed if module is random or module.__name__ == "torch" else seed % 2**32)
        script.seeded_by_us[module.__name__] = getattr(module, function)
        around(module, function, note_seeding)

    for name, function in SEEDING.items():
        when_imported(name, partial(seed_once_imported, function))


def _ours(module: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{module}")
