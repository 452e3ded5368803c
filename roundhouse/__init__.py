"""What a training script imports. It loads neither torch nor Django.

    run = roundhouse.join(model, optimizer, scheduler, steps=total)

Under `roundhouse run` that makes the script one worker of a run. Under plain `python` it changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from roundhouse.run import Run, alone

__all__ = ["Run", "join"]

# A worker puts its own here before it starts the script.
_join: Callable[[tuple[Any, ...], dict[str, Any], int | None], Run] = alone


def join(*things: Any, steps: int | None = None, **named: Any) -> Run:
    """Takes modules, optimizers and the schedulers that step with them, or one trainer.

    Several modules are given by keyword, which becomes their prefix in the export. A step is a step of the
    last optimizer, and `steps` is how many the script will take. It returns once the model holds the run's
    weights, with the schedulers wound on to `run.step` and the global random generators seeded by rank.
    """
    return _join(things, named, steps)
