"""Stopping the bill from the browser."""

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from dashboard.views.common import explains_refusals
from scheduler_app.actions import panic
from scheduler_app.models import Coordinator


@explains_refusals
def release_page(request: HttpRequest) -> HttpResponse:
    """It shows the outcome itself: on a full disk, a page to redirect to might not load."""
    if not request.user.is_staff:
        raise PermissionDenied("Only staff can release everything. Stopping a run releases its machines.")
    outcome = panic.release([]) if request.method == "POST" else None
    return render(request, "renting/release.html", {"outcome": outcome})


def release_unneeded() -> None:
    """For after a stop or a delete. A scheduler does this within a second, and no request need wait."""
    if not Coordinator.scheduler_is_up():
        panic.release_unneeded()
