"""Scheduling an experiment from its page."""

from typing import Any, cast

from django.contrib import messages
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from dashboard.accounts import rules
from dashboard.views.common import explains_refusals
from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.history.schedules import ScheduleForm, spent
from scheduler_app.models import Coordinator, Experiment, Schedule

LISTED = 20


@explains_refusals
def schedule_page(request: HttpRequest, label: str) -> HttpResponse:
    experiment = Experiment.find(label)
    saved = Schedule.objects.filter(experiment=experiment).first()
    # The form writes into this one, also when it is refused.
    draft = Schedule.objects.filter(experiment=experiment).first() or Schedule(experiment=experiment)
    form = ScheduleForm(request.POST if request.method == "POST" else None, instance=draft)
    if experiment.spec.backend != RENTING_BACKEND:
        del form.fields["budget"], form.fields["total_budget"]
    if form.is_bound:
        rules.check_change(request.user, experiment)
        draft.owner = cast(User, request.user)  # or a member could choose the times at which staff spend
        if form.is_valid():
            form.save()
            messages.success(request, "Scheduled." if draft.enabled else "The schedule is paused.")
            return redirect("schedule", experiment.pk)
    context: dict[str, Any] = {
        "experiment": experiment,
        "schedule": saved,
        "form": form,
        "can_change": rules.can_change(request.user, experiment),
        "no_scheduler": not Coordinator.scheduler_is_up(),
    }
    if saved:
        submitted = Experiment.objects.filter(pk__in=saved.submissions.values("experiment"))
        context |= {"spent": spent(saved), "submitted": submitted[:LISTED]}
    return render(request, "history/schedule.html", context, status=400 if form.errors else 200)


@require_POST
@explains_refusals
def unschedule(request: HttpRequest, label: str) -> HttpResponse:
    experiment = Experiment.find(label)
    rules.check_change(request.user, experiment)
    Schedule.objects.filter(experiment=experiment).delete()
    messages.success(request, "The schedule is removed. What it has submitted stays.")
    return redirect("run", experiment.pk)
