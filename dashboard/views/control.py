"""The buttons of a run or a set: stop, resume, delete and TensorBoard."""

import shlex
from functools import partial
from typing import Any

from django.contrib import messages
from django.db.models import Count, Max, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from dashboard import boards
from dashboard.accounts import rules
from dashboard.views.common import explains_refusals
from dashboard.views.offers import shown_hourly
from dashboard.views.release import release_unneeded
from scheduler_app import actions, consumers
from scheduler_app.actions.control import CHANGEABLE_ON_RESUME, FIXED_FOR_A_SCRIPT, check_whole
from scheduler_app.actions.extending import can_be_extended
from scheduler_app.actions.renting import PriceNotShown
from scheduler_app.actions.steering import CHANGEABLE_WHILE_LIVE
from scheduler_app.backends.cloud.budget import advised_total
from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.errors import BadInput, RoundhouseError
from scheduler_app.history.schedules import dependents
from scheduler_app.models import ENDED, Board, Experiment, JobRun, Reason, State
from scheduler_app.reports.text.page_wording import for_page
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
        rounds=Max("rounds_done"),
        steps=Max("steps_done"),
    )
    settings = runs[0].settings if page == "run" else experiment.settings
    settings = settings | {"budget": experiment.settings["budget"]}  # the runs of a set share it
    length, unused = ("steps", "rounds") if settings["steps"] else ("rounds", "steps")
    suggested = {
        length: None if counts["cut_short"] else 2 * max(settings[length], counts[length]),
        "budget": _higher_budget(runs, settings["budget"]),
    }
    is_script = settings["args"] is not None
    fixed = (*FIXED_FOR_A_SCRIPT, "lr") if is_script else (unused, "args")
    can_go_on = counts["ended"]
    if is_script:
        settings["args"] = shlex.join(settings["args"])
        suggested["args"] = None if "\n" in settings["args"] else settings["args"]  # a field would drop that
        finished = runs.filter(state=State.FINISHED).first()
        can_go_on = counts["cut_short"] or (finished and can_be_extended(finished))
    fields = [
        {
            "name": name,
            "label": name.replace("_", "-"),
            "help": Settings.model_fields[name].description,
            "now": settings.get(name),
            "suggested": suggested.get(name) or "",
            "typed": request.POST.get(name, ""),
        }
        for name in CHANGEABLE_ON_RESUME
        if name not in fixed
        and (Settings.group_of(name) != "Renting" or settings["backend"] == RENTING_BACKEND)
    ]
    return counts | {
        "label": label,
        "can_submit": rules.can_submit(request.user),
        "can_change": rules.can_change(request.user, experiment),
        "can_resume": can_go_on and not experiment.dry_run_of,
        "is_script": is_script,
        "can_delete": page == "experiment" or not experiment.is_set,
        "whole_set": page == "experiment" and experiment.is_set,
        "dependents": partial(dependents, experiment),  # called only if the page offers to delete
        "stop_url": reverse(f"{page}-stop", args=[label]),
        "resume_url": reverse(f"{page}-resume", args=[label]),
        "resume_fields": [field for field in fields if field["name"] != "params"],
        "kept_rounds": runs[0].kept_rounds[::-1] if page == "run" and settings["keep_every"] else [],
        "steer_url": reverse(f"{page}-steer", args=[label]),
        "steer_fields": [field for field in fields if field["name"] in CHANGEABLE_WHILE_LIVE],
    }


@require_POST
@explains_refusals
def stop(request: HttpRequest, label: str) -> HttpResponse:
    rules.check_change(request.user, Experiment.find(label))
    runs = _chosen(request, label)
    stopped = actions.stop(runs)
    release_unneeded()
    if not stopped:
        messages.info(request, "It had already ended." if len(runs) == 1 else "They had already ended.")
    elif "runs" in request.POST:
        messages.success(request, f"Stopping {counted(stopped, 'ticked run')}.")
    return _back(label)


@require_POST
@explains_refusals
def resume(request: HttpRequest, label: str) -> HttpResponse:
    rules.check_resume(request.user, Experiment.find(label))
    changes = {name: request.POST.get(name, "").strip() or None for name in (*CHANGEABLE_ON_RESUME, "round")}
    runs = _chosen(request, label)
    try:
        resumed = actions.resume(runs, changes, shown_hourly=shown_hourly(request))
    except BadInput as refusal:
        return _ask_again(request, "resume", label, changes, refusal)
    consumers.nudge()
    messages.success(request, f"Resumed {counted(len(resumed), 'run')}.", extra_tags="resumed")
    return _back(label)


@require_POST
@explains_refusals
def steer(request: HttpRequest, label: str) -> HttpResponse:
    check_growth = rules.check_steer(request.user, Experiment.find(label))
    changes = {name: request.POST.get(name, "").strip() or None for name in CHANGEABLE_WHILE_LIVE}
    try:
        changed = actions.steer(
            JobRun.named(label), changes, shown_hourly=shown_hourly(request), check_growth=check_growth
        )
    except BadInput as refusal:
        return _ask_again(request, "change", label, changes, refusal)
    messages.success(request, f"Changed {counted(len(changed), 'run')}, from the next round on.")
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
        messages.error(request, for_page(error))
        return _back(label)
    release_unneeded()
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
        messages.error(request, for_page(error))
    return _back(label)


def _ask_again(
    request: HttpRequest, verb: str, label: str, typed: dict[str, str | None], refusal: BadInput
) -> HttpResponse:
    """A page that keeps what was typed, and either shows the price or says what is wrong."""
    ticked = [run for run in request.POST.getlist("runs") if run]
    context = {
        "verb": verb,
        "label": label,
        "typed": typed,
        "ticked": ticked,
        "back": _back(label)["Location"],
    }
    if isinstance(refusal, PriceNotShown):
        return render(request, "renting/resume.html", context | {"price": refusal})
    experiment = Experiment.find(label)
    page = "run" if "." in label else "experiment"
    shown = controls(request, experiment, JobRun.named(label), page, label)
    form = {"refusal": refusal, "experiment": experiment, "controls": shown}
    return render(request, "run/refused.html", context | form)


def _chosen(request: HttpRequest, label: str) -> QuerySet[JobRun]:
    """The runs that are ticked on a set's page, or else all that `label` names."""
    runs = JobRun.named(label)
    if "runs" not in request.POST:
        return runs
    if not (ticked := set(request.POST.getlist("runs")) - {""}):
        raise BadInput("No run is ticked. Tick those that you mean.")
    numbers = {run.label: run.number for run in runs.only("experiment", "number")}
    if strays := sorted(ticked - numbers.keys()):
        raise BadInput(f"{strays[0]:.40} is not a run of {label}. Tick only runs on its page.")
    return runs.filter(number__in=[numbers[label] for label in ticked])


def _higher_budget(runs: QuerySet[JobRun], budget: float | None) -> str | None:
    total = advised_total(runs.filter(reason=Reason.BUDGET)) if budget else None
    return total if total and budget and float(total) > budget else None


def _back(label: str) -> HttpResponse:
    return redirect("run" if "." in label else "experiment", label)
