from typing import Any

from django import template
from django.db.models import Count, Max, Q

from scheduler_app.history import wording
from scheduler_app.history.metrics import amount
from scheduler_app.models import Experiment, JobRun, Result, Schedule, Series
from scheduler_app.models.history import Outcome

TRACE_FILE = "profiler-trace.json"
TONES = {Outcome.REGRESSION: "FAILED", Outcome.FAILED: "FAILED", Outcome.IMPROVEMENT: "FINISHED"}

register = template.Library()
for write in (amount, wording.signed, wording.finding, wording.changed_before, wording.version_of):
    register.filter(write)


@register.inclusion_tag("history/outcome.html")
def outcome(result: Result) -> dict[str, Any]:
    if result.dismissed:
        return {"text": "DISMISSED", "tone": "KILLED"}
    return {"text": result.verdict.upper(), "tone": result.verdict and TONES[Outcome(result.verdict)]}


@register.filter
def chart_version(series: Series) -> str:
    """Changes whenever its chart does."""
    state = series.results.aggregate(Max("id"), all=Count("id"), seen=Count("id", filter=Q(dismissed=True)))
    return "-".join(map(str, [*state.values(), series.baseline_id]))


@register.filter
def schedule_of(experiment: Experiment) -> Schedule | None:
    """Its own, or the one that submitted it."""
    own = Schedule.objects.filter(experiment=experiment).first()
    return own or Schedule.objects.filter(submissions__experiment=experiment).first()


@register.filter
def profiler_trace(run: JobRun) -> str:
    return TRACE_FILE if (run.files_folder / TRACE_FILE).is_file() else ""


@register.inclusion_tag("history/of_run.html")
def results_of(run: JobRun) -> dict[str, Any]:
    results = Result.objects.filter(case__run=run, case__attempt=run.attempt)
    return {"results": results.in_full()[:100]}
