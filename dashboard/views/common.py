"""What the views share: reading a request, and refusing bad input."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.http import Http404, HttpRequest
from django.http.response import HttpResponseBase
from django.shortcuts import render
from django.views.decorators.cache import never_cache

from scheduler_app.errors import BadInput
from scheduler_app.models.runs import UnknownId
from scheduler_app.reports.text.page_wording import for_page

View = Callable[..., HttpResponseBase]


def explains_refusals(view: View) -> View:
    """An unknown id is a 404, and other bad input a 400 that says what is wrong."""

    @wraps(view)
    def explained(request: HttpRequest, **arguments: Any) -> HttpResponseBase:
        try:
            return view(request, **arguments)
        except UnknownId as error:
            raise Http404(for_page(error)) from None
        except BadInput as error:
            return render(request, "400.html", {"problem": for_page(error)}, status=400)

    return never_cache(explained)


def whole_number(request: HttpRequest, name: str) -> int | None:
    text = request.GET.get(name, "")
    if text and not (text.isascii() and text.isdigit() and len(text) < 19):
        raise BadInput(f"{name} cannot be {text:.40}: it takes a whole number.")
    return int(text) if text else None


def wants_csv(request: HttpRequest) -> bool:
    return "csv" in request.GET
