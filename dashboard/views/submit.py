"""Submitting takes two steps: choose a job, then fill in the form made for it."""

from contextlib import AbstractContextManager, suppress
from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db.models import Max
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from dashboard.accounts import rules
from dashboard.accounts.views import signed_in_user
from dashboard.forms import SubmitForm
from dashboard.middleware import INSUFFICIENT_STORAGE
from dashboard.uploads import uploaded_job
from dashboard.views.common import explains_refusals
from dashboard.views.offers import form_subject, shown_hourly
from scheduler_app import actions, consumers
from scheduler_app.actions.renting import PriceNotShown
from scheduler_app.actions.submission import warnings_of
from scheduler_app.disk import DiskFull, noticing_full_disk
from scheduler_app.errors import BadInput, RoundhouseError
from scheduler_app.models import Job
from scheduler_app.spec.outline import read_outline
from scheduler_app.spec.project import COMMAND, whole_entry
from scheduler_app.spec.scripts import outline_of_script
from scheduler_app.spec.settings import Settings

RECENT_JOBS = 6


@explains_refusals
def submit_page(request: HttpRequest) -> HttpResponse:
    """`?job=3` is the form for a stored job; `?from=7` or `?from=7.2` fills it in as that one was."""
    rules.check_member(request.user)
    job, earlier = form_subject(request)
    if job:
        return (_replace_file if "job" in request.FILES else _configure)(request, job, earlier)
    if request.method != "POST":
        return _choices(request)
    try:
        with _chosen_job(request) as job, suppress(PriceNotShown):  # the form shows the price
            if "start" in request.POST:
                return _start(request, job, {})
        return redirect(f"{request.path}?job={job.pk}")
    except (BadInput, DiskFull) as error:
        return _choices(request, error)


def _choices(request: HttpRequest, problem: RoundhouseError | None = None) -> HttpResponse:
    examples = {
        name: read_outline(path.name, {path.name: path.read_bytes()}.get).summary
        for name, path in actions.examples().items()
    }
    scripts = {
        name: outline_of_script(path.parent, path.name).summary
        for name, path in actions.script_examples().items()
    }
    own = Job.objects.filter(experiments__owner=signed_in_user(request))
    recent = own.annotate(used_at=Max("experiments__created_at")).order_by("-used_at")[:RECENT_JOBS]
    context = {"examples": examples, "scripts": scripts, "recent": recent, "problem": problem}
    return render(request, "submit/choose.html", context, status=_status(problem))


def _chosen_job(request: HttpRequest) -> AbstractContextManager[Job]:
    if example := actions.examples().get(request.POST.get("example", "")):
        return actions.tentative_snapshot(example)
    if example := actions.script_examples().get(request.POST.get("script", "")):
        return actions.tentative_snapshot(example, ())
    if "job" not in request.FILES:
        raise BadInput("Choose an example, or upload a .py file or a zip with job.py in it.")
    kind = request.POST.get("kind")
    entry = COMMAND if kind == "command" else None
    return uploaded_job(request, is_script=kind in ("script", "command"), entry=entry)


def _configure(request: HttpRequest, job: Job, earlier: dict[str, Any] | None) -> HttpResponse:
    data = request.POST if request.method == "POST" else None
    form = SubmitForm(job.outline, rules.allowed_backends(request.user), earlier, data)
    status = 400 if form.is_bound else 200
    if form.is_valid():
        try:
            with noticing_full_disk():
                return _start(request, job, form.given())
        except PriceNotShown as error:
            return _show_form(request, job, form, price=error)
        except BadInput as error:
            form.refuse(error)
        except DiskFull as error:
            form.add_error(None, str(error))
            status = INSUFFICIENT_STORAGE
        except PermissionDenied as error:
            form.add_error("backend", str(error))
            status = 403
    return _show_form(request, job, form, status)


def _replace_file(request: HttpRequest, job: Job, earlier: dict[str, Any] | None) -> HttpResponse:
    """Starts nothing. A field that was left at the old code's default takes the new code's."""
    backends = rules.allowed_backends(request.user)
    kept = SubmitForm(job.outline, backends, earlier, request.POST).changes()
    try:
        lines = filter(None, map(str.strip, request.POST.get("include", "").splitlines()))
        include = Settings.parse({"include": list(lines)}).include
        entry = whole_entry(job.entry)
        with uploaded_job(request, is_script=job.outline.is_script, entry=entry, include=include) as new:
            form = SubmitForm(new.outline, backends, earlier, kept=kept)
    except (BadInput, DiskFull) as error:
        form = SubmitForm(job.outline, backends, earlier, kept=kept)
        return _show_form(request, job, form, _status(error), problem=error)
    dropped = [f"{name.removeprefix('params.')}={kept[name]}" for name in kept if name not in form.fields]
    return _show_form(request, new, form, replaced=True, same=new.digest == job.digest, dropped=dropped)


def _show_form(
    request: HttpRequest, job: Job, form: SubmitForm, status: int = 200, **news: Any
) -> HttpResponse:
    query = urlencode(request.GET.dict() | {"job": job.pk})  # the job is another once its file is replaced
    return render(
        request, "submit/form.html", {"job": job, "form": form, "query": query, **news}, status=status
    )


def _status(problem: RoundhouseError | None) -> int:
    return INSUFFICIENT_STORAGE if isinstance(problem, DiskFull) else 400 if problem else 200


def _start(request: HttpRequest, job: Job, given: dict[str, Any]) -> HttpResponse:
    rules.check_submit(request.user, job, given)
    experiment = actions.submit(job, given, user=signed_in_user(request), shown_hourly=shown_hourly(request))
    consumers.nudge()
    for warning in warnings_of(experiment):
        messages.warning(request, warning)
    return redirect("experiment", experiment) if experiment.is_set else redirect("run", f"{experiment}.1")
