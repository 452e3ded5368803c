"""The buttons of a run or a set: stop, resume, delete and TensorBoard."""

from typing import Any

from django.contrib import messages
from django.db.models import Count, Max, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.views.decorators.http import require_POST

from dashboard import boards
from dashboard.accounts import rules
from dashboard.views.common import explains_refusals
from scheduler_app import actions, consumers
from scheduler_app.actions.control import CHANGEABLE_ON_RESUME, check_whole
from scheduler_app.errors import BadInput, RoundhouseError
from scheduler_app.models import ENDED, Board, Experiment, JobRun, State
from scheduler_app.spec.settings import Settings
from scheduler_app.units import counted


def controls(
    request: HttpRequest, experiment: Experiment, runs: QuerySet[JobRun], page: str, label: str
) -> dict[str, Any]:
    """What the buttons for `runs` need, on the `page` "run" or "experiment"."""
    counts = runs.aggregate(
        going=Count("pk", filter=~Q(state__in=ENDED) & Q(stop_requested=False)),
        stopping=Count("pk", filter=Q(stop_requested=True)),
        ended=Count("pk", filter=Q(state__in=ENDED)),
        cut_short=Count("pk", filter=Q(state__in=(State.FAILED, State.KILLED))),
        rounds_done=Max("rounds_done"),
    )
    settings = runs[0].settings if page == "run" else experiment.settings
    more_rounds = "" if counts["cut_short"] else 2 * max(settings["rounds"], counts["rounds_done"])
    fields = [
        {
            "name": name,
            "label": name.replace("_", "-"),
            "help": Settings.model_fields[name].description,
            "now": settings.get(name),
            "suggested": more_rounds if name == "rounds" else "",
        }
        for name in CHANGEABLE_ON_RESUME
        if Settings.group_of(name) != "Renting" or settings["backend"] == "vast"
    ]
    return counts | {
        "label": label,
        "can_submit": rules.can_submit(request.user),
        "can_change": rules.can_change(request.user, experiment),
        "can_resume": counts["ended"] and not experiment.dry_run_of,
        "can_delete": page == "experiment" or not experiment.is_set,
        "stop_url": reverse(f"{page}-stop", args=[label]),
        "resume_url": reverse(f"{page}-resume", args=[label]),
        "resume_fields": fields,
    }


@require_POST
@explains_refusals
def stop(request: HttpRequest, label: str) -> HttpResponse:
    rules.check_change(request.user, Experiment.find(label))
    if not actions.stop(JobRun.named(label)):
        messages.info(request, "It had already ended.")
    return _back(label)


@require_POST
@explains_refusals
def resume(request: HttpRequest, label: str) -> HttpResponse:
    rules.check_resume(request.user, Experiment.find(label))
    changes = {name: request.POST.get(name, "").strip() or None for name in CHANGEABLE_ON_RESUME}
    try:
        resumed = actions.resume(JobRun.named(label), changes)
    except BadInput as error:
        messages.error(request, str(error))
    else:
        consumers.nudge()
        messages.success(request, f"Resumed {counted(len(resumed), 'run')}.")
    return _back(label)


@require_POST
@explains_refusals
def delete(request: HttpRequest, label: str) -> HttpResponse:
    experiment = Experiment.find(label)
    rules.check_change(request.user, experiment)
    check_whole(experiment, label)
    try:
        actions.delete(experiment)
    except BadInput as error:
        messages.error(request, str(error))
        return _back(label)
    messages.success(request, f"Deleted experiment {label.partition('.')[0]} and its files.")
    return redirect("home")


@require_POST
@explains_refusals
def switch_board(request: HttpRequest, label: str, *, on: bool) -> HttpResponse:
    experiment = Experiment.find(label)
    rules.check_change(request.user, experiment)
    try:
        if on:
            boards.start(experiment)
        else:
            Board.objects.filter(experiment=experiment).delete()
    except RoundhouseError as error:
        messages.error(request, str(error))
    return _back(label)


def _back(label: str) -> HttpResponse:
    return redirect("run" if "." in label else "experiment", label)
