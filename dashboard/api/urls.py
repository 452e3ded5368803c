"""Include these under `api/`."""

from typing import Any

from django.core.exceptions import PermissionDenied, RequestDataTooBig
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.urls import path, re_path
from django.views.decorators.csrf import csrf_exempt
from django.views.generic import RedirectView
from ninja import NinjaAPI
from ninja.errors import HttpError, ValidationError
from ninja.openapi.docs import DocsBase
from ninja.security import HttpBearer
from ninja.utils import check_csrf

from dashboard.api import cluster, compare, data, experiments, runs
from dashboard.api.bodies import TOO_LARGE
from scheduler_app.errors import BadInput, reworded
from scheduler_app.models.runs import UnknownId


class SignedIn(HttpBearer):
    """The middleware has found the user, by token or session. django-ninja leaves CSRF to us."""

    def __call__(self, request: HttpRequest) -> Any:
        if not request.user.is_authenticated:
            return None
        if check_csrf(request):
            raise HttpError(403, "The CSRF check failed. Send the X-CSRFToken header, or use a token.")
        return request.user

    def authenticate(self, request: HttpRequest, token: str) -> Any:
        return self(request)


class Docs(DocsBase):
    """django-ninja's own page uses a CDN unless it is an installed app, which would slow every command."""

    def render_page(self, request: HttpRequest, api: NinjaAPI, **kwargs: Any) -> HttpResponse:
        return render(request, "api/docs.html")


api = NinjaAPI(
    title="Roundhouse API",
    version="1",
    description="Send `Authorization: Bearer TOKEN`. A time is seconds since the epoch.",
    urls_namespace="api",
    auth=SignedIn(),
    docs=Docs(),
)
api.add_router("experiments", experiments.router, tags=["Experiments"])
api.add_router("runs", runs.router, tags=["Runs"])
api.add_router("", compare.router, tags=["Runs"])
api.add_router("data", data.router, tags=["Data"])
api.add_router("", cluster.router, tags=["Cluster"])


def refusal(status: int, detail: str, field: str | None = None) -> JsonResponse:
    return JsonResponse({"detail": detail, "field": field}, status=status)


@api.exception_handler(BadInput)
def bad_input(request: HttpRequest, error: BadInput) -> HttpResponse:
    return refusal(404 if isinstance(error, UnknownId) else 400, str(error), error.field)


@api.exception_handler(Http404)
def not_found(request: HttpRequest, error: Http404) -> HttpResponse:
    return refusal(404, str(error))


@api.exception_handler(ValidationError)
def bad_argument(request: HttpRequest, error: ValidationError) -> HttpResponse:
    fault = error.errors[0]
    field = str(fault["loc"][-1])
    return refusal(400, f"{field}: {reworded(fault['msg'])}.", field)


@api.exception_handler(PermissionDenied)
def forbidden(request: HttpRequest, error: PermissionDenied) -> HttpResponse:
    return refusal(403, str(error))


@api.exception_handler(RequestDataTooBig)
def too_large(request: HttpRequest, error: RequestDataTooBig) -> HttpResponse:
    return refusal(413, TOO_LARGE, "settings")


@csrf_exempt
def unknown(request: HttpRequest) -> HttpResponse:
    return refusal(404, "The API has no such path. Paths end without a slash, and /api/docs lists them.")


urlpatterns = [
    path("", RedirectView.as_view(pattern_name="api:openapi-view")),
    path("", api.urls),
    re_path("", unknown),
]
