"""The list of experiments, and the page of one set."""

from typing import Any

from django.contrib.auth.models import User
from django.db.models import Sum
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from dashboard.accounts import rules
from dashboard.downloads import Download, csv_download
from dashboard.views.common import explains_refusals, wants_csv
from dashboard.views.control import controls
from scheduler_app.models import Board, Coordinator, Experiment, Project, State
from scheduler_app.reports.figures.curves import curve_names
from scheduler_app.reports.figures.style import PALETTE
from scheduler_app.reports.tables import Listing, Table, experiments_table, metric_names, set_table
from scheduler_app.reports.tables.listing import EVERY_ROW
from scheduler_app.reports.tables.ranking import Ranking

EXPERIMENTS_PER_PAGE, RUNS_PER_PAGE, MOST_PER_PAGE = 25, 50, 500
SET_CURVES, SET_RUNS_DRAWN = 3, 10
STATES = [state for state in State if state not in (State.CREATED, State.SERVING)]


@explains_refusals
def home(request: HttpRequest) -> HttpResponse | Download:
    listing = _listing(request, EXPERIMENTS_PER_PAGE)
    users = list(User.objects.order_by("username").values_list("username", flat=True))
    table = experiments_table(listing, long=True, users=len(users) > 1, whole=wants_csv(request))
    if wants_csv(request):
        return csv_download(table, "experiments")
    context = _filters(listing, table, metric_names()) | {
        "projects": Project.objects.order_by("name").values_list("name", flat=True),
        "users": users,
        "can_submit": rules.can_submit(request.user),
        "can_run_example": "local" in rules.allowed_backends(request.user),
        "no_scheduler": not Coordinator.scheduler_is_up(),
    }
    return render(request, "experiments.html", context)


@explains_refusals
def experiment_page(request: HttpRequest, label: str) -> HttpResponse | Download:
    experiment = Experiment.find(label)
    if "." in label:
        return redirect("run", label)
    listing = _listing(request, RUNS_PER_PAGE)
    table = set_table(experiment, listing)
    if wants_csv(request):
        return csv_download(table, f"experiment-{experiment}")
    ranking = Ranking.of(experiment, listing.shown_metric(), listing.better)
    drawn = [row.cells[0].text for row in table.rows[:SET_RUNS_DRAWN]]
    curves = curve_names(experiment.runs.all())
    if ranking.metric in curves[SET_CURVES:]:
        curves[SET_CURVES - 1] = ranking.metric
    waiting = experiment.runs.filter(state=State.PENDING).exclude(message="")
    context = _filters(listing, table, metric_names(experiment)) | {
        "labels": ",".join(drawn),
        "colours": dict(zip(drawn, PALETTE, strict=False)),
        "waiting": waiting.values_list("message", flat=True).first(),
        "experiment": experiment,
        "curves": curves[:SET_CURVES] if drawn else [],
        "ranking": ranking,
        "board_url": Board.url_of(experiment),
        "version": experiment.runs.aggregate(events=Sum("last_seq"))["events"],
        "controls": controls(request, experiment, experiment.runs.all(), "experiment", label),
    }
    return render(request, "experiment.html", context)


def _listing(request: HttpRequest, per_page: int) -> Listing:
    listing = Listing.parse({"per_page": per_page} | request.GET.dict())
    if wants_csv(request):
        return listing.model_copy(update={"page": 1, "per_page": EVERY_ROW})
    return listing.model_copy(update={"per_page": min(listing.per_page, MOST_PER_PAGE)})


def _filters(listing: Listing, table: Table, metrics: list[str]) -> dict[str, Any]:
    return {
        "listing": listing,
        "table": table,
        "states": STATES,
        "metrics": metrics,
        "metric": listing.shown_metric(),
    }
