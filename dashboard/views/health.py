from django.contrib.auth.decorators import login_not_required
from django.db import DatabaseError
from django.http import HttpRequest, JsonResponse

from scheduler_app.models import Coordinator


@login_not_required
def healthz(request: HttpRequest) -> JsonResponse:
    try:
        return JsonResponse({"status": "ok", "scheduler": Coordinator.scheduler_is_up()})
    except DatabaseError:
        return JsonResponse({"status": "database unavailable"}, status=503)
