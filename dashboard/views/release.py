"""Stopping the bill from the browser."""

import secrets
import threading

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from dashboard.accounts import rules
from dashboard.views.common import explains_refusals
from scheduler_app.actions import panic, renting
from scheduler_app.models import Coordinator, Experiment, Rental
from scheduler_app.units import counted

_releases: dict[str, panic.Release] = {}  # that this process has begun, by the key in their page's address


@explains_refusals
def release_page(request: HttpRequest) -> HttpResponse:
    if not request.user.is_staff:
        raise PermissionDenied("Only staff can release everything. Stopping a run releases its machines.")
    if request.method != "POST":
        return render(request, "renting/release.html", {"release": _releases.get(request.GET.get("of", ""))})
    release = panic.Release([])
    release.record()
    if not release.recorded:  # On a full disk, a page to redirect to might not load.
        return render(request, "renting/release.html", {"release": release})
    key = secrets.token_hex(4)
    _releases[key] = release
    threading.Thread(target=release.finish, name="release", daemon=True).start()
    return redirect(f"{request.path}?of={key}")


@require_POST
@explains_refusals
def end_wait(request: HttpRequest, label: str) -> HttpResponse:
    experiment = Experiment.find(label)
    rules.check_change(request.user, experiment)
    if ended := renting.end_waits(Rental.objects.filter(experiment=experiment)):
        messages.success(request, f"Releasing {counted(len(ended), 'machine')}.")
    else:
        messages.info(request, f"No machine of experiment {experiment} is waiting any more.")
    release_unneeded()
    return redirect("nodes")


def release_unneeded() -> None:
    """For after a stop or a delete. A scheduler does this within a second, and no request need wait."""
    if not Coordinator.scheduler_is_up():
        panic.release_unneeded()
