"""Several runs side by side."""

from dataclasses import fields
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import render

from dashboard.downloads import csv_download, text_download
from dashboard.views.common import explains_refusals, wants_csv
from dashboard.views.downloads import metrics_download
from scheduler_app.errors import BadInput
from scheduler_app.models import JobRun
from scheduler_app.reports.compare.choosing import LEFT_OUT, choose_runs, labels_in
from scheduler_app.reports.compare.comparison import Comparison
from scheduler_app.reports.compare.reaching import Question
from scheduler_app.reports.exports.step_lines import steps_csv
from scheduler_app.reports.figures.style import colour
from scheduler_app.reports.run.axes import Axis
from scheduler_app.reports.tables.ranking import Ranking
from scheduler_app.reports.text.page_wording import for_page

OFFERED_RUNS = 15


@explains_refusals
def compare_page(request: HttpRequest) -> HttpResponseBase:
    labels = labels_in(request.GET.getlist("runs"))
    context: dict[str, Any] = {"asked": ", ".join(labels), "axes": list(Axis)}
    runs, left_out, unknown = choose_runs(labels)
    if unknown:
        context["unknown" if runs else "problem"] = (
            f"There is no experiment or run {', '.join(unknown):.300}."
        )
    if not runs:
        context["recent"] = JobRun.objects.select_related("experiment").order_by("-pk")[:OFFERED_RUNS]
        return render(request, "compare.html", context, status=400 if "problem" in context else 200)

    question = Question(**{field.name: request.GET.get(field.name, "") for field in fields(Question)})
    if wants_csv(request):
        return _download(request.GET["csv"], runs, question)
    try:
        comparison = Comparison(runs, question)
    except BadInput as refusal:  # The page stays, with the form to mend it in.
        context["problem"] = for_page(refusal)
        question = Question()
        comparison = Comparison(runs, question)
    of_one_set = len(runs) > 1 and len({run.experiment_id for run in runs}) == 1
    ranking = Ranking.of(runs[0].experiment) if of_one_set else None
    context |= {
        "runs": runs,
        "labels": ",".join(run.label for run in runs),
        "left_out": LEFT_OUT if left_out else "",
        "x": chosen_axis(request),
        "question": question,
        "comparison": comparison,
        "colours": {run.label: colour(index) for index, run in enumerate(runs)},
        "version": sum(run.last_seq for run in runs),
        "ranking": ranking if ranking and (not ranking.best or ranking.best.run in runs) else None,
    }
    return render(request, "compare.html", context)


def chosen_axis(request: HttpRequest) -> Axis:
    x = request.GET.get("x") or Axis.STEP
    if x not in list(Axis):
        raise BadInput(f"x cannot be {x:.40}. Choose from {', '.join(Axis)}.")
    return Axis(x)


def _download(which: str, runs: list[JobRun], question: Question) -> HttpResponseBase:
    if which == "metrics":
        return metrics_download(runs, "compared-metrics.csv")
    if which == "steps":
        return text_download(steps_csv(runs), "compared-steps.csv")
    comparison = Comparison(runs, question)
    if which == "level":
        return csv_download(comparison.race_table(), "compared-level")
    return csv_download(comparison.whole_table(), "compared")
