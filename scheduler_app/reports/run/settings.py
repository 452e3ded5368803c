"""What a run was started with, in groups, for its page and its report."""

import shlex
from typing import Any

from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.models import Experiment, JobRun
from scheduler_app.reports.formats import number
from scheduler_app.spec.effects import without_effect
from scheduler_app.spec.scripts import filled, settings_for
from scheduler_app.spec.settings import Settings
from scheduler_app.units import counted


def settings_of(run: JobRun) -> dict[str, list[tuple[str, Any]]]:
    job, spec = run.job, run.spec
    idle = without_effect(job.outline, spec)
    unused_parameters = {parameter.name: parameter.unused for parameter in job.outline.parameters}
    unused = idle | unused_parameters  # A sweep lists both.
    groups = {"Parameters": {name: _marked(value, unused.get(name)) for name, value in run.params.items()}}
    hidden = ["Job"] if run.settings["backend"] == RENTING_BACKEND else ["Job", "Renting"]
    for name in settings_for(script=spec.is_script):
        if Settings.group_of(name) not in hidden and run.settings.get(name) is not None:
            group = groups.setdefault(Settings.group_of(name), {})
            group[name.replace("_", "-")] = _marked(run.settings[name], idle.get(name))
    groups["Variables"] = spec.variables | dict.fromkeys(spec.secret_names, "(secret)")
    if job.outline.is_command:
        code = {"command": arguments_of(run)}
    else:
        code = {job.outline.kind: job.entry, "args": arguments_of(run)}
    code |= {"hash": job.digest[:12], "commit": job.commit[:12], "branch": job.branch}
    for title, values in {"Code": code, "Environment": run.environment}.items():
        groups[title] = {name.replace("_", " "): value for name, value in values.items() if value}
    return {title: list(values.items()) for title, values in groups.items() if values}


def arguments_of(subject: Experiment | JobRun) -> str:
    """A script's, or a whole command, as one would type them. A set's keep the {NAME} of what is swept."""
    fixed = subject.settings["params"]
    swept = {name: f"{{{name}}}" for name in subject.settings["sweep"] if name not in fixed}
    words = filled(subject.settings["args"] or [], fixed | swept)
    return " ".join(word if word in swept.values() else shlex.quote(word) for word in words)


def _marked(value: Any, why_unused: str | None) -> Any:
    return f"{number(value)} (no effect)" if why_unused else value


def length_of(spec: Settings, kind: str) -> str:
    if spec.is_script:
        return f"a {kind}"
    if spec.steps:
        return counted(spec.steps, "step") + (
            f" in rounds of {spec.local_steps:,}" if spec.local_steps else ""
        )
    round_length = (
        f"{spec.round_seconds:g}s" if spec.round_seconds else counted(spec.local_steps or 0, "step")
    )
    return f"{counted(spec.rounds, 'round')} of {round_length}"


def method_of(spec: Settings) -> str:
    """Empty for the plain blocking average."""
    parts = {spec.strategy: spec.strategy == "diloco", "overlapped": spec.overlap == "on"}
    named = [name for name, applies in (parts | {spec.compress: spec.compress != "none"}).items() if applies]
    return f" ({', '.join(named)})" if named else ""
