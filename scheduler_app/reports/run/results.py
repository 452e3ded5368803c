"""Which round a run's result is from, and which its model.

A run is evaluated only every few rounds, and checkpointed every few seconds. So until it has finished,
the latest evaluation is often of other weights than those that an export gives.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from django.db.models import OuterRef, QuerySet, Subquery

from scheduler_app.models import JobRun, Metric, MetricSummary, State
from scheduler_app.reports.formats import pairs
from scheduler_app.reports.run.headline_metric import headline_metric, most_telling
from scheduler_app.spec.settings import watched_by

RUNS_PER_QUERY = 10_000
MOST_IN_A_LINE = 6
MOST_TELLING = 4


def result_rounds(runs: Iterable[JobRun]) -> dict[int, int]:
    """The round of each result, by the run's key. A result's values are stored as metrics with it."""
    names = [(run.pk, dating_metric(run)) for run in runs if run.result]
    rounds = {}
    for first in range(0, len(names), RUNS_PER_QUERY):
        wanted = dict(names[first : first + RUNS_PER_QUERY])
        summaries = MetricSummary.objects.filter(run__in=wanted, name__in=set(wanted.values()))
        for run, name, round in with_newest_round(summaries).values_list("run", "name", "round"):
            if name == wanted[run] and round is not None:
                rounds[run] = round
    return rounds


def dating_metric(run: JobRun) -> str:
    """The one whose newest round is that of the run's result."""
    return f"eval/{min(run.result, default='')}"


def with_newest_round(summaries: QuerySet[MetricSummary]) -> QuerySet[Any]:
    newest = Metric.objects.filter(run=OuterRef("run"), name=OuterRef("name")).order_by("-round")
    return summaries.annotate(round=Subquery(newest.values("round")[:1]))


def result_round(run: JobRun) -> int | None:
    return result_rounds([run]).get(run.pk)


def result_of(run: JobRun) -> dict[str, Any]:
    return run.result or logged_results([run]).get(run.pk, {})


def logged_results(runs: Iterable[JobRun]) -> dict[int, dict[str, Any]]:
    """What stands for the result of scripts that have logged no evaluation, by the run's key."""
    keys = [run.pk for run in runs if run.is_script and not run.result]
    lasts: dict[int, dict[str, float | None]] = defaultdict(dict)
    for first in range(0, len(keys), RUNS_PER_QUERY):
        summaries = MetricSummary.objects.filter(run__in=keys[first : first + RUNS_PER_QUERY])
        for key, name, last in summaries.values_list("run", "name", "last"):
            lasts[key][name] = last
    return {key: logged_result(values) for key, values in lasts.items()}


def logged_result(lasts: Mapping[str, float | None]) -> dict[str, Any]:
    """The metric that would rank the run, with its last value."""
    if not (name := headline_metric(lasts)):
        return {}
    return {name.removeprefix("train/"): "NaN" if lasts[name] is None else lasts[name]}


def model_round(run: JobRun) -> int | None:
    """The last round that the latest checkpoint holds."""
    return run.rounds_saved - 1 if run.rounds_saved else None


def result_pairs(result: Mapping[str, Any], best: str | None) -> str:
    """Of many values, only the one that `best` watches and those that say most."""
    if len(result) <= MOST_IN_A_LINE:
        return pairs(result)
    watched, _ = watched_by(best, result) if best else ("", False)
    names = [name.removeprefix("eval/") for name in most_telling(f"eval/{name}" for name in result)]
    shown = sorted(names, key=lambda name: name != watched)[:MOST_TELLING]
    return f"{pairs({name: result[name] for name in shown})} and {len(result) - len(shown):,} more"


def result_text(run: JobRun, most: int | None = None) -> str:
    """The values, cut to `most` characters, and their round."""
    round = result_round(run)
    values = result_pairs(result_of(run), run.settings["best"])
    values = values if most is None or len(values) <= most else values[:most] + "…"
    return values + ("" if round is None else f" (round {round})")


def model_caveat(run: JobRun) -> str:
    """A sentence if the result does not describe the latest checkpoint, or else nothing."""
    evaluated = result_round(run)
    saved = model_round(run)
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
