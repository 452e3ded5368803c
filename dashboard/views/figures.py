"""Plotly figures as JSON. A page asks for each when it comes into view, and again when it has changed."""

from django.http import Http404, HttpRequest, HttpResponse, JsonResponse

from dashboard.views.common import explains_refusals, whole_number
from dashboard.views.compare import chosen_axis
from scheduler_app.errors import BadInput
from scheduler_app.models import Experiment, JobRun
from scheduler_app.protocol.messages import storable
from scheduler_app.reports.compare.choosing import choose_runs
from scheduler_app.reports.figures.curves import curve_figure
from scheduler_app.reports.figures.parallel import parallel_figure
from scheduler_app.reports.figures.resources import RESOURCES, resource_figure
from scheduler_app.reports.figures.step_curves import step_figure
from scheduler_app.reports.figures.timeline import timeline_figure
from scheduler_app.reports.tables import Listing
from scheduler_app.reports.tables.ranking import Ranking

TIMELINE_ROUNDS = 8
PARALLEL_RUNS = 500


@explains_refusals
def curve(request: HttpRequest) -> HttpResponse:
    runs = choose_runs(request.GET.getlist("runs")).runs
    if not runs:
        raise BadInput("Name the runs to draw, such as runs=7.1,7.2.")
    return JsonResponse(curve_figure(runs, storable(request.GET.get("metric", "")), chosen_axis(request)))


@explains_refusals
def by_step(request: HttpRequest, label: str) -> HttpResponse:
    return JsonResponse(step_figure(JobRun.find(label), storable(request.GET.get("name", ""))))


@explains_refusals
def timeline(request: HttpRequest, label: str) -> HttpResponse:
    count = whole_number(request, "count") or TIMELINE_ROUNDS
    first = whole_number(request, "first")
    return JsonResponse(timeline_figure(JobRun.find(label), count, first))


@explains_refusals
def resource(request: HttpRequest, label: str, key: str) -> HttpResponse:
    if key not in RESOURCES:
        raise Http404(f"There is no resource called {key}.")
    return JsonResponse(resource_figure(JobRun.find(label), key))


@explains_refusals
def parallel(request: HttpRequest, label: str) -> HttpResponse:
    experiment = Experiment.find(label)
    better = Listing.parse({"better": request.GET.get("better")}).better
    ranking = Ranking.of(experiment, storable(request.GET.get("metric", "")), better)
    names = list(experiment.settings["sweep"])
    return JsonResponse(parallel_figure(ranking.top(PARALLEL_RUNS), names, ranking.metric))
