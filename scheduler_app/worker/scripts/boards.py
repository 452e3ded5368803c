"""Gives the run's page the scalars that a program writes for TensorBoard."""

from __future__ import annotations

import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from scheduler_app.worker.imports import when_imported
from scheduler_app.worker.patching import around
from scheduler_app.worker.scripts.script_run import ScriptRun

WRITERS = ("torch.utils.tensorboard.writer", "tensorboardX.writer")
# A whole word of the tag, with the mark that sets it off.
OF_EVALUATION = re.compile(
    r"^(val|valid|validation|eval|test)[/_ .-]|[/_ .-](val|valid|validation|eval|test)$", re.I
)
OF_TRAINING = re.compile(r"^train(ing)?[/_ .-]|[/_ .-]train(ing)?$", re.I)


def watch(run_of: Callable[[], ScriptRun | None]) -> None:
    def add_scalar(
        add: Callable[..., None], writer: Any, tag: str, scalar_value: Any, *more: Any, **options: Any
    ) -> None:
        add(writer, tag, scalar_value, *more, **options)
        log(tag, scalar_value)

    def add_scalars(
        add: Callable[..., None], writer: Any, main_tag: str, tag_scalar_dict: Any, *more: Any, **options: Any
    ) -> None:
        add(writer, main_tag, tag_scalar_dict, *more, **options)
        for tag, value in tag_scalar_dict.items():
            log(f"{main_tag}/{tag}", value)

    def log(tag: str, value: Any) -> None:
        if run := run_of():
            name, is_evaluation = name_of(tag)
            run.log(eval=is_evaluation, **{name: float(value)})

    def patch(module: ModuleType) -> None:
        around(module.SummaryWriter, "add_scalar", add_scalar)
        around(module.SummaryWriter, "add_scalars", add_scalars)

    for name in WRITERS:
        when_imported(name, patch)


def name_of(tag: str) -> tuple[str, bool]:
    """The name of its curve, and whether it is an evaluation's.

    `loss` and `lr` are ours, and are at every step.
    """
    if found := OF_EVALUATION.search(tag):
        name = OF_EVALUATION.sub("", tag, count=1)
        is_test = "test" in found[0].lower()  # a program may have both
        return (
            tag if is_test or name in ("", "eval") else name.lower() if name.lower() == "loss" else name
        ), True
    name = OF_TRAINING.sub("", tag, count=1)
    return (f"logged {name}" if name in ("", "eval", "loss", "lr") else name), False
