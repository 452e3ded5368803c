"""What a run was started with, in groups, for its page and its report."""

from typing import Any

from scheduler_app.models import JobRun
from scheduler_app.spec.settings import Settings


def settings_of(run: JobRun) -> dict[str, list[tuple[str, Any]]]:
    groups: dict[str, dict[str, Any]] = {"Parameters": run.params}
    hidden = ["Job"] if run.settings["backend"] == "vast" else ["Job", "Renting"]
    for name in Settings.model_fields:
        if Settings.group_of(name) not in hidden and run.settings.get(name) is not None:
            groups.setdefault(Settings.group_of(name), {})[name.replace("_", "-")] = run.settings[name]
    job = run.experiment.job
    code = {"job": job.entry, "hash": job.digest[:12], "commit": job.commit[:12], "branch": job.branch}
    for title, values in {"Code": code, "Environment": run.environment}.items():
        groups[title] = {name.replace("_", " "): value for name, value in values.items() if value}
    return {title: list(values.items()) for title, values in groups.items() if values}
