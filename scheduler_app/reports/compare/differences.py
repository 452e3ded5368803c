"""The settings and parameters on which runs differ."""

from typing import Any

from scheduler_app.models import JobRun
from scheduler_app.reports.run.settings import arguments_of
from scheduler_app.spec.effects import without_effect
from scheduler_app.spec.scripts import settings_for

NOT_COMPARED = {"params", "sweep", "name", "project", "concurrency"}


def differences(runs: list[JobRun]) -> dict[str, list[Any]]:
    """Each name with its value in each run. A setting counts only among the runs that use it."""
    described = [{"job": str(run.job)} | _used_settings(run) | run.params for run in runs]
    parameters = {name for run in runs for name in run.params}
    differing = {}
    for name in dict.fromkeys(name for description in described for name in description):
        values = [description.get(name) for description in described]
        used = values if name in parameters else [own[name] for own in described if name in own]
        if any(value != used[0] for value in used):
            differing[name] = values
    return differing


def _used_settings(run: JobRun) -> dict[str, Any]:
    spec = run.spec
    unused = NOT_COMPARED | without_effect(run.job.outline, spec).keys()
    values = spec.model_dump(include=set(settings_for(script=spec.is_script)) - unused)
    if spec.is_script:
        values["args"] = arguments_of(run)
    return {name: None if value == [] else value for name, value in values.items()}
