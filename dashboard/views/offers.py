"""The price of renting: showing it for a form, and reading back what was shown."""

from typing import Any

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from dashboard.accounts import rules
from dashboard.accounts.views import signed_in_user
from dashboard.forms import SubmitForm
from dashboard.views.common import whole_number
from scheduler_app.actions import renting
from scheduler_app.backends.cloud.budget import STAY_ON
from scheduler_app.errors import BadInput
from scheduler_app.models import Experiment, Job, JobRun
from scheduler_app.reports.tables.renting import offers_table
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.settings import Settings

SHOWN = 6


@require_POST  # a search uses up the account's quota
def offers(request: HttpRequest) -> HttpResponse:
    """The part of the submit page that shows what its fields would rent. It takes that page's query."""
    rules.check_rent(request.user)
    try:
        job, earlier = form_subject(request)
        kept = renting.kept_for(signed_in_user(request))
        found, quote = renting.search(*_planned_runs(request, job, earlier), job=job, kept=kept)
    except BadInput as error:
        return render(request, "renting/offers.html", {"problem": error})
    table = offers_table(found[: max(SHOWN, len(quote.chosen))])
    context = {"table": table, "quote": str(quote), "hourly": quote.hourly, "stay_on": STAY_ON}
    return render(request, "renting/offers.html", context)


def form_subject(request: HttpRequest) -> tuple[Job | None, dict[str, Any] | None]:
    """The job of `?job=3`, or else of `?from=7.2`, and the settings that `from` had."""
    job, earlier = None, None
    if label := request.GET.get("from"):
        experiment = Experiment.find(label)
        job = experiment.job
        earlier = (JobRun.find(label) if "." in label else experiment).settings
    if (pk := whole_number(request, "job")) is not None and not (job := Job.objects.filter(pk=pk).first()):
        raise Http404("That job is not stored here.")
    return job, earlier


def shown_hourly(request: HttpRequest) -> float:
    """The price on the button that was pressed. A button without one agrees to nothing."""
    return renting.read_price(request.POST.get("shown_hourly") or "0")


def _planned_runs(request: HttpRequest, job: Job | None, earlier: dict[str, Any] | None) -> list[Settings]:
    """Read as submitting will read them, so that the job's header and a sweep count."""
    outline = job.outline if job else Outline()
    form = SubmitForm(outline, rules.allowed_backends(request.user), earlier, request.POST)
    if not form.is_valid():
        raise BadInput(" ".join(str(fault) for faults in form.errors.values() for fault in faults))
    return renting.planned_runs(outline, form.given())
