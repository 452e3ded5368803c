import os

from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.db import Error
from django.http import HttpRequest, JsonResponse

from scheduler_app import consumers
from scheduler_app.models import Coordinator


@login_not_required
def healthz(request: HttpRequest) -> JsonResponse:
    """503 only for what keeps this process from serving, so that a load balancer may act on it."""
    if not os.access(settings.ROUNDHOUSE_HOME / "installation", os.R_OK | os.W_OK):
        return JsonResponse({"status": "data folder unavailable"}, status=503)
    try:
        health = {"status": "ok", "scheduler": Coordinator.scheduler_is_up()}
    except Error:
        return JsonResponse({"status": "database unavailable"}, status=503)
    return JsonResponse(health | ({"redis": consumers.layer_answers()} if settings.REDIS_URL else {}))
