"""Which round a run's result is from, and which its model.

A run is evaluated only every few rounds, and checkpointed every few seconds. So until it has finished,
the latest evaluation is often of other weights than those that an export gives.
"""

import math
from collections.abc import Iterable

from django.db.models import OuterRef, Subquery

from scheduler_app.models import JobRun, Metric, MetricSummary, State
from scheduler_app.reports.formats import pairs
from scheduler_app.spec.settings import watched_by

RUNS_PER_QUERY = 10_000


def result_rounds(runs: Iterable[JobRun]) -> dict[int, int]:
    """The round of each result, by the run's key. A result's values are stored as metrics with it."""
    names = [(run.pk, f"eval/{min(run.result)}") for run in runs if run.result]
    newest = Metric.objects.filter(run=OuterRef("run"), name=OuterRef("name")).order_by("-round")
    rounds = {}
    for first in range(0, len(names), RUNS_PER_QUERY):
        wanted = dict(names[first : first + RUNS_PER_QUERY])
        summaries = MetricSummary.objects.filter(run__in=wanted, name__in=set(wanted.values()))
        rows = summaries.annotate(round=Subquery(newest.values("round")[:1]))
        for run, name, round in rows.values_list("run", "name", "round"):
            if name == wanted[run] and round is not None:
                rounds[run] = round
    return rounds


def result_round(run: JobRun) -> int | None:
    return result_rounds([run]).get(run.pk)


def model_round(run: JobRun) -> int | None:
    """The last round that the latest checkpoint holds."""
    return run.rounds_saved - 1 if run.rounds_saved else None


def result_text(run: JobRun, most: int | None = None) -> str:
    """The values, cut to `most` characters, and their round."""
    round = result_round(run)
    values = pairs(run.result)
    values = values if most is None or len(values) <= most else values[:most] + "…"
    return values + ("" if round is None else f" (round {round})")


def model_caveat(run: JobRun) -> str:
    """A sentence if the result does not describe the latest checkpoint, or else nothing."""
    evaluated, saved = result_round(run), model_round(run)
    if evaluated is None or saved is None or evaluated == saved:
        return ""
    return (
        f"The result is from round {evaluated}, but the latest checkpoint is from round {saved} "
        "and may score differently."
    )


def best_model_text(run: JobRun) -> str:
    """What the best model scored, and when. A run that was cut off may not have saved its best."""
    if run.state not in (State.FINISHED, State.KILLED):
        return ""
    name, highest = watched_by(run.settings["best"], run.result)
    finite = run.metrics.filter(name=f"eval/{name}", value__gt=-math.inf, value__lt=math.inf)
    saved = finite.filter(round__lte=model_round(run) or 0)
    best = saved.order_by("-value" if highest else "value", "round").first()
    return f"{pairs({name: best.value})} (round {best.round})" if best else ""
