"""Results over time: all series, one series, and what people decide about them."""

from collections.abc import Iterable
from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.core.paginator import Page, Paginator
from django.db.models import Count, Exists, Max, OuterRef, QuerySet, Subquery
from django.forms import modelform_factory
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.http import require_POST

from dashboard.accounts import rules
from dashboard.downloads import BYTES, Download, csv_download
from dashboard.views.common import explains_refusals, wants_csv, whole_number
from scheduler_app.history.chart import series_figure
from scheduler_app.models import Case, Result, Schedule, Series
from scheduler_app.protocol.messages import storable
from scheduler_app.reports.tables import Cell, Column, Paging, Row, Table

SERIES_PER_PAGE, RESULTS_PER_PAGE, LISTED_ALERTS = 12, 50, 10
FILTERS = {"job": "job", "metric": "metric", "machine": "machine_type", "device": "device_type"}
CheckForm = modelform_factory(Series, fields=["threshold", "checked"])


@explains_refusals
def history_page(request: HttpRequest) -> HttpResponse:
    seen = _newest_id()
    chosen = {name: storable(request.GET.get(name, "")) for name in FILTERS}
    found = Series.objects.filter(**{FILTERS[name]: value for name, value in chosen.items() if value})
    own = Result.objects.filter(series=OuterRef("pk"))
    ordered = found.annotate(
        alerting=Exists(own.alerts()), newest=Subquery(own.order_by("-id").values("case")[:1])
    ).order_by("-alerting", "-checked", "-newest", "id")
    page = Paginator(ordered, SERIES_PER_PAGE).get_page(request.GET.get("page"))
    alerts = Result.objects.alerts().filter(series__in=found).order_by().values("series")
    last = Result.objects.alerts().filter(series=OuterRef("series")).reverse().values("id")[:1]
    latest = alerts.annotate(count=Count("id")).annotate(last=Subquery(last)).order_by("-last")
    counts = {row["last"]: row["count"] for row in latest[:LISTED_ALERTS]}
    context = {
        "seen": seen,
        "chosen": chosen,
        "options": {name: _values_of(field) for name, field in FILTERS.items()},
        "charts": [
            (series, series.results.select_related("case").last(), _telling(series, page)) for series in page
        ],
        "paging": _paging(page),
        "alert_count": latest.count(),
        "alerts": [
            {
                "result": result,
                "count": counts[result.pk],
                "can_judge": can_judge(request.user, result.series),
            }
            for result in Result.objects.filter(pk__in=counts).in_full().order_by("-id")
        ],
        "schedules": Schedule.objects.select_related("experiment", "owner").order_by("next_at"),
    }
    return render(request, "history/page.html", context)


@explains_refusals
def series_page(request: HttpRequest, series: int) -> HttpResponse | Download:
    shown = get_object_or_404(Series, pk=series)
    results = shown.results.select_related("case").reverse()
    if wants_csv(request):
        return csv_download(_table(shown, results), f"series-{shown.pk}")
    page = Paginator(results, RESULTS_PER_PAGE).get_page(request.GET.get("page"))
    context = {
        "seen": _newest_id(),
        "series": shown,
        "latest": results.first(),
        "results": page,
        "paging": _paging(page),
        "by_time": request.GET.get("x") == "time",
        "can_judge": can_judge(request.user, shown),
    }
    return render(request, "history/series.html", context)


@explains_refusals
def chart(request: HttpRequest, series: int) -> HttpResponse:
    by_time = request.GET.get("x") == "time"
    return JsonResponse(series_figure(get_object_or_404(Series, pk=series), by_time=by_time))


@explains_refusals
def log(request: HttpRequest, case: int, kind: str) -> Download:
    found = get_object_or_404(Case, pk=case)
    if kind not in found.logs or not found.log(kind).is_file():
        raise Http404("That log was not kept.")
    file = found.log(kind).open("rb")
    if kind == "profiler":
        return Download(file, found.logs[kind], content_type=BYTES)
    # Someone else wrote it, so no browser may take it for a page of ours.
    return Download(file, found.logs[kind], as_attachment=False, content_type="text/plain; charset=utf-8")


@require_POST
@explains_refusals
def pin(request: HttpRequest, result: int, on: bool) -> HttpResponse:
    chosen = get_object_or_404(Result.objects.exclude(value=None), pk=result)
    _check_judge(request, chosen.series)
    series = Series.objects.filter(pk=chosen.series_id)
    if on:
        _dismiss_up_to(request, chosen)
        series.update(baseline=chosen)
        messages.success(request, f"New results will be compared with {chosen.case}.")
    else:
        series.filter(baseline=chosen).update(baseline=None)
        messages.success(request, "New results will be compared with the best again.")
    return _back(request, chosen.series)


@require_POST
@explains_refusals
def dismiss(request: HttpRequest, result: int) -> HttpResponse:
    chosen = get_object_or_404(Result, pk=result)
    _check_judge(request, chosen.series)
    _dismiss_up_to(request, chosen)
    messages.success(request, "Dismissed. If this level is the new normal, pin it as the baseline too.")
    return _back(request, chosen.series)


@require_POST
@explains_refusals
def set_check(request: HttpRequest, series: int) -> HttpResponse:
    chosen = get_object_or_404(Series, pk=series)
    _check_judge(request, chosen)
    form = CheckForm(request.POST, instance=chosen)
    if form.is_valid():
        form.save(commit=False).save(update_fields=list(form.fields))
        messages.success(request, "Saved. It holds from the next result on.")
    else:
        messages.error(request, "The threshold is a percentage from 0.01 to 1000, such as 5.")
    return _back(request, chosen)


def can_judge(user: rules.Visitor, series: Series) -> bool:
    """Staff, and members with a run in it."""
    if not rules.can_submit(user):
        return False
    return user.is_staff or series.results.filter(case__run__experiment__owner=user.pk).exists()


def _check_judge(request: HttpRequest, series: Series) -> None:
    if not can_judge(request.user, series):
        raise PermissionDenied("Only staff, and members with a run in this series, can change it.")


def _newest_id() -> int:
    return int(Result.objects.aggregate(id=Max("id", default=0))["id"])


def _dismiss_up_to(request: HttpRequest, chosen: Result) -> None:
    """Its alert and the earlier ones of its series, but none that came since the page was drawn."""
    seen = max(whole_number(request, "seen") or 0, chosen.pk)
    Result.objects.alerts().up_to(chosen).filter(pk__lte=seen).update(dismissed=True)


def _back(request: HttpRequest, series: Series) -> HttpResponse:
    asked = request.POST.get("next", "")
    ours = asked.startswith("/history/") and url_has_allowed_host_and_scheme(asked, allowed_hosts=None)
    return redirect(asked if ours else series)


def _values_of(field: str) -> list[str]:
    return list(
        Series.objects.exclude(**{field: ""}).order_by(field).values_list(field, flat=True).distinct()
    )


def _telling(series: Series, shown: Iterable[Series]) -> dict[str, Any]:
    """The settings that tell it from the charts of the same name, or else all. A caption has one line."""
    alike = [other for other in shown if (other.job, other.metric) == (series.job, series.metric)]
    own = series.settings.items()
    return {
        key: value for key, value in own if any(other.settings.get(key) != value for other in alike)
    } or dict(own)


def _paging(page: Page[Any]) -> Paging:
    return Paging(page.number, page.paginator.per_page, page.paginator.count)


def _table(series: Series, results: QuerySet[Result]) -> Table:
    facts = sorted({name for result in results for name in result.case.facts})
    rows = (
        (
            result.case.measured_at,
            result.case.name,
            result.value,
            series.unit,
            result.verdict,
            *map(result.case.facts.get, facts),
        )
        for result in results
    )
    columns = [Column(name) for name in ("time", "case", "value", "unit", "verdict", *facts)]
    return Table(columns, [Row([Cell("", value) for value in row]) for row in rows])
