"""The experiment document, which `--json` and the API give."""

from collections import defaultdict
from datetime import datetime
from typing import Any

from scheduler_app.engine.events import strict_json
from scheduler_app.models import Experiment, JobRun, MetricSummary, Round
from scheduler_app.reports.money.waits import waits_of
from scheduler_app.reports.run.results import dating_metric, logged_result, model_round, with_newest_round
from scheduler_app.reports.tables.listing import STATISTICS
from scheduler_app.reports.tables.ranking import Ranking

Summaries = dict[str, dict[str, Any]]  # of one run, by the metric's name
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
    summaries: dict[int, Summaries] = {run.pk: {} for run in runs}
    stored = with_newest_round(MetricSummary.objects.filter(run__experiment=experiment))
    for row in stored.order_by("name").values("run_id", "name", "round", *STATISTICS):
        summaries[row["run_id"]][row["name"]] = row
    job = experiment.job
    return strict_json(
        experiment_heading(experiment)
        | {
            "job": {name: getattr(job, name) for name in ("name", "entry", "digest", "commit", "branch")},
            "settings": experiment.settings,
            "waiting": [wait.document() for wait in waits_of(experiment)],
            "best": _best_document(experiment, runs, summaries) if experiment.is_set else None,
            "runs": [_run_document(run, summaries[run.pk]) | {"rounds": rounds[run.pk]} for run in runs],
        }
    )


def _best_document(
    experiment: Experiment, runs: list[JobRun], summaries: dict[int, Summaries]
) -> dict[str, Any] | None:
    ranking = Ranking.among(sorted({name for own in summaries.values() for name in own}), experiment)
    scores = {key: own.get(ranking.metric, {}).get(ranking.statistic) for key, own in summaries.items()}
    if not (order := ranking.order(scores, {run.pk: run.state for run in runs})):
        return None
    key, value = order[0]
    return ranking.document(next(run for run in runs if run.pk == key), value)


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


def _run_document(run: JobRun, summaries: Summaries) -> dict[str, Any]:
    result = run.result
    if run.is_script and not result:
        result = logged_result({name: row["last"] for name, row in summaries.items()})
    return {
        "id": run.label,
        "state": run.state,
        "reason": run.reason or None,
        "message": run.message,
        "params": run.params,
        "result": result,
        "result_round": summaries.get(dating_metric(run), {}).get("round"),
        "metrics": {name: {key: row[key] for key in STATISTICS} for name, row in summaries.items()},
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
