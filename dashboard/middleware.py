from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.utils.deprecation import MiddlewareMixin

from scheduler_app.disk import as_disk_full

INSUFFICIENT_STORAGE = 507


class FullDiskMiddleware(MiddlewareMixin):
    """Any page or call that writes may meet a full disk, and says so."""

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if not (full := as_disk_full(error)):
            return None
        if request.path.startswith("/api/"):
            return JsonResponse({"detail": str(full), "field": None}, status=INSUFFICIENT_STORAGE)
        return render(request, "507.html", {"problem": full}, status=INSUFFICIENT_STORAGE)
