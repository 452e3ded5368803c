from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from dashboard.accounts import rules
from scheduler_app.actions import renting
from scheduler_app.errors import BadInput
from scheduler_app.reports.tables.renting import offers_table
from scheduler_app.spec.settings import Settings

SHOWN = 6


@require_POST  # a search uses up the account's quota
def offers(request: HttpRequest) -> HttpResponse:
    """The part of the submit page that shows what its fields would rent."""
    if "vast" not in rules.allowed_backends(request.user):
        raise PermissionDenied("You may not rent machines. Ask staff for that permission.")
    given = {name: text for name in renting.FILTERS if (text := request.POST.get(name, "").strip())}
    try:
        found, quote = renting.search(Settings.parse(given))
    except BadInput as error:
        return render(request, "renting/offers.html", {"problem": str(error)})
    table = offers_table(found[: max(SHOWN, len(quote.chosen))])
    context = {"table": table, "quote": str(quote), "hourly": quote.hourly, "stay_on": renting.STAY_ON}
    return render(request, "renting/offers.html", context)
