"""What each `auto` comes to. It is resolved when a run is submitted, so a stored run keeps its method."""

from typing import Any

from scheduler_app.spec.outline import Outline
from scheduler_app.spec.settings import Settings

AUTOMATIC = ("compress", "overlap", "strategy")


def resolved(settings: Settings, outline: Outline) -> Settings:
    """On this machine, and wherever nothing is compressed, every `auto` is the plain blocking average."""
    chosen: dict[str, Any] = {}
    if settings.compress == "auto":
        chosen["compress"] = "none" if settings.backend == "local" else "int8"
    is_exact = settings.backend == "local" or settings.compress == "none"
    if settings.overlap == "auto":
        chosen["overlap"] = "off" if is_exact else "on"
    if settings.strategy == "auto":
        chosen["strategy"] = "diloco" if not is_exact and _momentum_wins(settings, outline) else "average"
    if settings.local_steps is None and not (
        (settings.steps or settings.is_script) and chosen.get("overlap", settings.overlap) == "on"
    ):
        chosen["local_steps"] = Settings.model_fields["local_steps"].default
    if settings.steps and (local_steps := chosen.get("local_steps", settings.local_steps)):
        chosen["rounds"] = -(-settings.steps // local_steps)
    return settings.model_copy(update=chosen)


def as_asked(stored: dict[str, Any], outline: Outline) -> dict[str, Any]:
    """Puts `auto` back wherever it gives the same, so that a copy of a run may go to another backend."""
    asked = Settings.model_construct(**stored)
    for name in AUTOMATIC:
        if (
            getattr(resolved(automatic := asked.model_copy(update={name: "auto"}), outline), name)
            == stored[name]
        ):
            asked = automatic
    return dict(asked) | ({"rounds": Settings.model_fields["rounds"].default} if asked.steps else {})


def _momentum_wins(settings: Settings, outline: Outline) -> bool:
    """benchmarks.quality finds that it does with Adam, in short runs and long. With SGD it may not."""
    return settings.nodes > 1 and outline.uses_adam
