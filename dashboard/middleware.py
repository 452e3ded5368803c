import threading
from collections.abc import Callable

from django.db import connection
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.utils.deprecation import MiddlewareMixin

from scheduler_app.disk import as_disk_full

INSUFFICIENT_STORAGE = 507
REQUESTS_AT_ONCE = 12
View = Callable[[HttpRequest], HttpResponse]


class FullDiskMiddleware(MiddlewareMixin):
    """Any page or call that writes may meet a full disk, and says so."""

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if not (full := as_disk_full(error)):
            return None
        if request.path.startswith("/api/"):
            return JsonResponse({"detail": str(full), "field": None}, status=INSUFFICIENT_STORAGE)
        return render(request, "507.html", {"problem": full}, status=INSUFFICIENT_STORAGE)


def few_at_once(respond: View) -> View:
    """Each request has a thread and a connection of its own, and a crowd must not take PostgreSQL's last."""
    places = threading.BoundedSemaphore(REQUESTS_AT_ONCE)

    def in_turn(request: HttpRequest) -> HttpResponse:
        with places:
            try:
                return respond(request)
            finally:
                if not connection.in_atomic_block:
                    connection.close()

    return in_turn
