"""What a training script imports. It loads neither torch nor Django.

    run = roundhouse.join(model, optimizer, scheduler, steps=total)

Under `roundhouse run` that makes the script one worker of a run. Under plain `python` it changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from roundhouse.run import Run, alone

if TYPE_CHECKING:
    from roundhouse.client.api import Client as Client

__all__ = ["Run", "join"]

# A worker puts its own here before it starts the script.
_join: Callable[[tuple[Any, ...], dict[str, Any], int | None], Run] = alone


def join(*things: Any, steps: int | None = None, **named: Any) -> Run:
    """Takes modules, optimizers and schedulers, or one trainer.

    Several modules are given by keyword, which becomes their prefix in the export. A step is a step of the
    last optimizer, and `steps` is how many the script will take. It returns once the model holds the run's
    weights, with the optimizers and schedulers as they were at `run.step`, and the global random generators
    seeded by rank.
    """
    return _join(things, named, steps)


def __getattr__(name: str) -> Any:
    """Client is slow to import, and a node has neither it nor what it needs."""
    if name == "Client":
        return import_module("roundhouse.client.api").Client
    raise AttributeError(f"module 'roundhouse' has no attribute {name!r}")
