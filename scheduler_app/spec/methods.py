"""What each `auto` comes to. It is resolved when a run is submitted, so a stored run keeps its method.

Only the strategy may stay open, since it depends on the optimizer, which nobody knows before a worker has
one.
"""

import re
from typing import Any

from scheduler_app.spec.settings import Settings

AUTOMATIC = ("compress", "overlap", "strategy")
# benchmarks.rule finds that outer momentum wins with these. A schedule-free one averages by itself.
SUITS_MOMENTUM = re.compile(r"(?!.*ScheduleFree).*(Adam|SGD)")
OUTER_FALL = 0.04
# By workers. It lengthens the steps, and fewer workers average less of the noise away.
OUTER_MOMENTUM = {1: 0.6, 2: 0.6, 3: 0.75, 4: 0.85}


def resolved(settings: Settings) -> Settings:
    """On this machine, and wherever nothing is compressed, every `auto` is the plain blocking average."""
    chosen: dict[str, Any] = {}
    is_exact = settings.backend == "local" or settings.compress == "none"
    if settings.overlap == "auto":
        chosen["overlap"] = "off" if is_exact else "on"
    if settings.strategy == "auto" and (is_exact or settings.nodes == 1):
        chosen["strategy"] = "average"
    may_fit_link = (settings.steps or settings.is_script) and chosen.get("overlap", settings.overlap) == "on"
    fits_link = may_fit_link and settings.local_steps is None
    if settings.compress == "auto":
        # Half the bytes make rounds half as long, which gains far more than the rounding costs.
        remote = "int4" if fits_link and settings.nodes > 1 else "int8"
        chosen["compress"] = "none" if settings.backend == "local" else remote
    if settings.local_steps is None and not may_fit_link:
        chosen["local_steps"] = Settings.model_fields["local_steps"].default
    if settings.steps and (local_steps := chosen.get("local_steps", settings.local_steps)):
        chosen["rounds"] = -(-settings.steps // local_steps)
    return settings.model_copy(update=chosen)


def as_asked(stored: dict[str, Any]) -> dict[str, Any]:
    """Puts `auto` back wherever it gives the same, so that a copy of a run may go to another backend."""
    asked = Settings.model_construct(**stored)
    for name in AUTOMATIC:
        automatic = asked.model_copy(update={name: "auto"})
        if getattr(resolved(automatic), name) == stored[name]:
            asked = automatic
    return dict(asked) | ({"rounds": Settings.model_fields["rounds"].default} if asked.steps else {})


def merging_values(settings: Settings) -> dict[str, Any]:
    """The settings, with what is left open of the outer optimizer filled in."""
    momentum = settings.outer_momentum
    if momentum is None:
        momentum = OUTER_MOMENTUM[min(settings.nodes, max(OUTER_MOMENTUM))]
    return dict(settings) | {"outer_momentum": momentum, "outer_fall": _outer_fall(settings)}


def _outer_fall(settings: Settings) -> float:
    """Rounds of a fixed length have none unasked, so that a run that is extended equals a longer one."""
    if settings.is_script:  # Only its own loop knows when it ends.
        return 0.0
    if settings.outer_fall is None:
        return 0.0 if settings.local_steps else OUTER_FALL
    return settings.outer_fall


def strategy_for(optimizers: list[str]) -> str:
    """What `auto` is for workers that have optimizers of those classes."""
    return "diloco" if optimizers and all(map(SUITS_MOMENTUM.match, optimizers)) else "average"
