"""Joins a training framework's trainer to the run, with no edit to the script.

Neither framework is a dependency. Each adapter in trainers/ is imported only after the script has imported
its own.
"""

from __future__ import annotations

import importlib
from functools import partial
from types import ModuleType

from scheduler_app.worker.imports import when_imported
from scheduler_app.worker.scripts.script_process import ScriptProcess

ADAPTERS = {
    "transformers.trainer": "hugging_face",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
}


def adapt_when_imported(script: ScriptProcess) -> None:
    def adapt(adapter: str, framework: ModuleType) -> None:
        importlib.import_module(f"{__package__}.trainers.{adapter}").adapt(framework, script)

    for name, adapter in ADAPTERS.items():
        when_imported(name, partial(adapt, adapter))


def is_trainer(thing: object) -> bool:
    packages = {name.partition(".")[0] for name in ADAPTERS}
    return any(
        kind.__name__ == "Trainer" and kind.__module__.split(".")[0] in packages
        for kind in type(thing).__mro__
    )


def may_join(script: ScriptProcess, obstacle: str | None) -> bool:
    """A trainer that cannot join still runs on one node, as it would alone."""
    if script.run and not script.run.has_finished:  # the script has joined its model and optimizer itself
        return False
    if script.run:
        obstacle = "a run trains one model, and this is the script's second training"
    if obstacle and script.setup.training["nodes"] > 1:
        script.refuse(f"The trainer cannot join the run: {obstacle}. Leave nodes at 1.")
    if obstacle:
        script.warn(f"The trainer runs as it is, and only its files come back: {obstacle}.")
    return not obstacle
