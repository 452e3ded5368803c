"""Winding a scheduler that a restarted script has planned anew, to where the earlier one had come."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from scheduler_app.worker.jobs.optimizers import wind_on


def wind_to(scheduler: Any, steps: int) -> None:
    """OneCycleLR refuses to step past its end, which rounding may reach a little early."""
    steps = min(steps, getattr(scheduler, "total_steps", steps))
    wind_on([scheduler], steps - steps_of(scheduler))


def steps_of(scheduler: Any) -> int:
    """A ChainedScheduler leaves the counting to its parts."""
    return scheduler.last_epoch if hasattr(scheduler, "last_epoch") else steps_of(_parts(scheduler)[0])


def can_be_wound(scheduler: Any, among: Iterable[Any]) -> bool:
    """Not one that follows a metric, nor a part of another."""
    is_a_part = any(scheduler is part for other in among for part in _parts(other))
    counts_steps = hasattr(scheduler, "last_epoch") or bool(_parts(scheduler))
    return counts_steps and not (is_a_part or isinstance(scheduler, ReduceLROnPlateau))


def hides_its_plan(scheduler: Any) -> bool:
    """In a function, so that its state is the same for another length."""
    return hasattr(scheduler, "lr_lambdas") or any(map(hides_its_plan, _parts(scheduler)))


def _parts(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler, "_schedulers", ()))
