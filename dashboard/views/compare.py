"""Several runs side by side."""

import re
from typing import Any, NamedTuple

from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import render

from dashboard.downloads import csv_download
from dashboard.views.common import explains_refusals, wants_csv
from dashboard.views.downloads import metrics_download
from scheduler_app.errors import BadInput
from scheduler_app.models import Experiment, JobRun, MetricSummary
from scheduler_app.models.runs import UnknownId
from scheduler_app.reports.figures.curves import X_AXES, curve_names
from scheduler_app.reports.figures.style import colour
from scheduler_app.reports.formats import number
from scheduler_app.reports.run.results import result_rounds
from scheduler_app.reports.tables import Cell, Column, Row, Table
from scheduler_app.reports.tables.ranking import Ranking
from scheduler_app.reports.tables.table import id_cell, state_cell, text_cell, value_cell
from scheduler_app.spec.scripts import settings_for

MOST_RUNS = 30
OFFERED_RUNS = 15
RESULT_COLUMNS = 12
NOT_COMPARED = ("params", "sweep", "name", "project", "concurrency")


class Chosen(NamedTuple):
    runs: list[JobRun]
    left_out: bool  # there were too many
    unknown: list[str]  # a shared link outlives the runs that are deleted


@explains_refusals
def compare_page(request: HttpRequest) -> HttpResponseBase:
    context: dict[str, Any] = {"asked": ", ".join(_labels(request)), "axes": X_AXES, "most": MOST_RUNS}
    runs, left_out, unknown = chosen_runs(request)
    if unknown:
        context["unknown" if runs else "problem"] = (
            f"There is no experiment or run {', '.join(unknown):.300}."
        )
    if not runs:
        context["recent"] = JobRun.objects.select_related("experiment").order_by("-pk")[:OFFERED_RUNS]
        return render(request, "compare.html", context, status=400 if "problem" in context else 200)

    curves = curve_names(runs)
    differing = _differences(runs)
    table = _table(runs, differing, curves[:RESULT_COLUMNS])
    if request.GET.get("csv") == "metrics":
        return metrics_download(runs, "compared-metrics.csv")
    if wants_csv(request):
        return csv_download(table, "compared")
    of_one_set = len(runs) > 1 and len({run.experiment_id for run in runs}) == 1
    ranking = Ranking.of(runs[0].experiment) if of_one_set else None
    context |= {
        "runs": runs,
        "labels": ",".join(run.label for run in runs),
        "left_out": left_out,
        "x": chosen_axis(request),
        "table": table,
        "colours": {run.label: colour(index) for index, run in enumerate(runs)},
        "alike": len(runs) > 1 and not differing,
        "curves": curves,
        "version": sum(run.last_seq for run in runs),
        "ranking": ranking if ranking and (not ranking.best or ranking.best.run in runs) else None,
    }
    return render(request, "compare.html", context)


def chosen_runs(request: HttpRequest) -> Chosen:
    """Those that `runs=` names. Of a large set, the best are taken."""
    labels = _labels(request)
    runs: list[JobRun] = []
    unknown = []
    for label in labels[: MOST_RUNS + 1]:
        try:
            named = list(JobRun.named(label)[: MOST_RUNS + 1])
        except UnknownId:
            unknown.append(label)
            continue
        if len(named) > MOST_RUNS:
            runs += [run for run, _ in Ranking.of(Experiment.find(label)).top(MOST_RUNS)]
        runs += named
    runs = list(dict.fromkeys(runs))
    return Chosen(runs[:MOST_RUNS], len(runs) > MOST_RUNS or len(labels) > MOST_RUNS + 1, unknown)


def chosen_axis(request: HttpRequest) -> str:
    x = request.GET.get("x") or "round"
    if x not in X_AXES:
        raise BadInput(f"x cannot be {x:.40}. Choose from {', '.join(X_AXES)}.")
    return x


def _labels(request: HttpRequest) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^\s,]+", ",".join(request.GET.getlist("runs")))))


def _differences(runs: list[JobRun]) -> dict[str, list[Any]]:
    """Each setting or parameter on which the runs differ, with its value in each."""
    described = [{"job": str(run.job)} | _settings_of(run) | run.params for run in runs]
    names = dict.fromkeys(name for description in described for name in description)
    columns = {name: [description.get(name) for description in described] for name in names}
    return {name: values for name, values in columns.items() if any(value != values[0] for value in values)}


def _settings_of(run: JobRun) -> dict[str, Any]:
    """A script's settings hold defaults for the built-in loop too, which it never used."""
    used = set(settings_for(script=run.spec.is_script)) - set(NOT_COMPARED)
    return {name: None if value == [] else value for name, value in run.spec.model_dump(include=used).items()}


def _table(runs: list[JobRun], differing: dict[str, list[Any]], metrics: list[str]) -> Table:
    summaries = MetricSummary.objects.filter(run__in=runs, name__in=metrics)
    last = {(run, name): value for run, name, value in summaries.values_list("run", "name", "last")}
    rounds = result_rounds(runs)
    columns = [
        Column("RUN"),
        Column("NAME", wide=True),
        Column("STATE"),
        *(Column(name) for name in differing),
        *(Column(name, numeric=True) for name in metrics),
        *([Column("RESULT ROUND", numeric=True)] if rounds else []),
    ]

    def cells(place: int, run: JobRun) -> list[Cell]:
        return [
            id_cell(run.label),
            text_cell(run.experiment.name),
            state_cell(run.state),
            *(value_cell(values[place], number) for values in differing.values()),
            *(value_cell(last.get((run.pk, name)), number) for name in metrics),
            *([value_cell(rounds.get(run.pk), number)] if rounds else []),
        ]

    return Table(columns, [Row(cells(place, run)) for place, run in enumerate(runs)])
