"""The experiment document, which `--json` and the API give."""

from collections import defaultdict
from datetime import datetime
from typing import Any

from scheduler_app.engine.events import strict_json
from scheduler_app.models import Experiment, JobRun, Round
from scheduler_app.reports.results import model_round, result_rounds

ROUND_KEYS = (
    "number",
    "workers",
    "survivors",
    "samples",
    "started_at",
    "seconds",
    "pushed_bytes",
    "pulled_bytes",
    "weight_norm",
    "delta_norm",
    "loss",
)


def experiment_document(experiment: Experiment) -> dict[str, Any]:
    """As it is stored now, whenever `experiment` was read."""
    experiment = Experiment.objects.select_related("project", "owner", "job").get(pk=experiment.pk)
    runs = list(experiment.runs.all())
    rounds = defaultdict(list)
    for row in Round.objects.filter(run__experiment=experiment).values("run_id", *ROUND_KEYS):
        rounds[row["run_id"]].append({key: row[key] for key in ROUND_KEYS})
    job, evaluated = experiment.job, result_rounds(runs)
    return strict_json(
        experiment_heading(experiment)
        | {
            "job": {"name": job.name, "digest": job.digest, "commit": job.commit, "branch": job.branch},
            "settings": experiment.settings,
            "runs": [_run_document(run, evaluated.get(run.pk)) | {"rounds": rounds[run.pk]} for run in runs],
        }
    )


def experiment_heading(experiment: Experiment) -> dict[str, Any]:
    """What a list of experiments says of each."""
    return {
        "id": str(experiment.pk),
        "state": experiment.state,
        "name": experiment.name,
        "project": experiment.project.name,
        "user": experiment.owner.get_username() if experiment.owner else None,
        "run_count": experiment.run_count,
        "created_at": _seconds(experiment.created_at),
        "started_at": _seconds(experiment.started_at),
        "ended_at": _seconds(experiment.ended_at),
    }


def _run_document(run: JobRun, result_round: int | None) -> dict[str, Any]:
    return {
        "id": run.label,
        "state": run.state,
        "reason": run.reason or None,
        "message": run.message,
        "params": run.params,
        "result": run.result,
        "result_round": result_round,
        "model_round": model_round(run),
        "cost_usd": run.cost_usd,
        "rounds_done": run.rounds_done,
        "steps_done": run.steps_done,
        "account": run.account,
        "attempt": run.attempt,
        "started_at": _seconds(run.started_at),
        "ended_at": _seconds(run.ended_at),
        "environment": run.environment,
    }


def _seconds(when: datetime | None) -> float | None:
    return when.timestamp() if when else None
