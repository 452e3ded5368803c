"""Settings and parameters that change nothing about a run, and the warnings for those that were given."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from scheduler_app.spec.outline import Outline
from scheduler_app.spec.settings import Settings

OUTER = ("outer_lr", "outer_momentum", "outer_warmup", "outer_rise", "outer_fall")
RENTING = [name for name in Settings.model_fields if Settings.group_of(name) == "Renting"]


def without_effect(outline: Outline, settings: Settings) -> dict[str, str]:
    """Each setting that the job or the run's other settings leave unused, with the reason."""
    reasons = dict(outline.unused_settings)
    if settings.round_seconds:
        reasons["local_steps"] = "round-seconds sets the length of a round"
    if settings.steps:
        reasons["rounds"] = "steps sets the length of the run"
    if settings.overlap == "off":
        reasons["fragments"] = "without overlap the weights travel whole"
    if settings.strategy == "average":
        reasons |= dict.fromkeys(OUTER, "only the strategy diloco uses it")
    elif settings.local_steps and (settings.outer_warmup or 0) >= settings.rounds:
        reason = f"DiLoCo would start only after {settings.outer_warmup} rounds. Lower outer-warmup"
        reasons |= dict.fromkeys(("strategy", "outer_lr", "outer_momentum"), reason)
    if settings.backend != "vast":
        reasons |= dict.fromkeys(RENTING, f"the backend {settings.backend} rents nothing")
    if settings.backend in ("local", "ray") and settings.merge_on == "node":
        reasons["merge_on"] = "only machines that are reached by SSH can merge"
    if settings.backend == "inventory":
        del reasons["orphan_timeout"]
    return reasons


def warnings_for(
    outline: Outline, given: Mapping[str, Any], settings: Settings, runs: Sequence[Settings]
) -> list[str]:
    """`settings` are the experiment's. A value counts as used if any one of its runs uses it."""
    reasons = without_effect(outline, runs[0])
    for run in runs[1:]:
        reasons = {name: why for name, why in without_effect(outline, run).items() if name in reasons}
    if len(runs) == 1:
        reasons["concurrency"] = "there is no sweep"
    swept_settings = set(settings.sweep) - {parameter.name for parameter in outline.parameters}
    # A header's other settings are defaults for whoever needs them, such as a budget for renting.
    asked = {*chosen(given), *swept_settings, *(set(outline.settings) & set(outline.unused_settings))}
    idle = {name.replace("_", "-"): why for name, why in reasons.items() if name in asked}
    idle |= {
        parameter.name: parameter.unused
        for parameter in outline.parameters
        if parameter.unused and (parameter.name in settings.params or parameter.name in settings.sweep)
    }
    swept = {*settings.sweep, *(name.replace("_", "-") for name in settings.sweep)}
    names_by_reason: dict[tuple[str, bool], list[str]] = {}
    for name, why in idle.items():
        names_by_reason.setdefault((why, name in swept), []).append(name)
    return [
        *(_sentence(names, why, swept=is_swept) for (why, is_swept), names in names_by_reason.items()),
        *(warning for name, warning in outline.overruled.items() if name not in asked),
    ]


def chosen(given: Mapping[str, Any]) -> Iterable[str]:
    """A schedule gives a copy of every setting, of which the user chose only some."""
    if not set(given) >= {*OUTER, *RENTING}:
        return given
    # An earlier release had other defaults for these.
    names = (name for name in given if name not in (*OUTER, "fragments"))
    return (name for name in names if given[name] != Settings.model_fields[name].default)


def _sentence(names: list[str], why: str, *, swept: bool) -> str:
    listed = ", ".join(names)
    if swept:
        return f"The sweep of {listed} compares nothing: {why}."
    return f"{listed} {'has' if len(names) == 1 else 'have'} no effect: {why}."
