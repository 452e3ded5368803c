"""Submits an experiment again at the times of a cron expression."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from django import forms
from django.conf import settings
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import Q, Sum
from django.utils import timezone
from django.utils.module_loading import import_string

from scheduler_app import actions
from scheduler_app.actions.secrets import secrets_for
from scheduler_app.errors import BadInput, RoundhouseError
from scheduler_app.models import ENDED, Experiment, JobRun
from scheduler_app.models.history import Schedule
from scheduler_app.models.runs import ID
from scheduler_app.notify import post
from scheduler_app.reports.formats import one_line, usd

EXAMPLE = "such as 0 3 * * 1 for Mondays at 03:00"


def next_time(cron: str, time_zone: str, after: datetime) -> datetime:
    # It is slow to import, and the admin loads this module.
    from croniter import CroniterBadDateError, croniter

    try:
        zone = ZoneInfo(time_zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        advice = "Write it as UTC or Europe/Berlin."
        raise BadInput(f"There is no time zone called {time_zone}. {advice}", "time_zone") from None
    if len(cron.split()) != 5 and not cron.startswith("@"):
        raise BadInput(f"A cron expression has five parts, {EXAMPLE}.", "cron")
    # Count in local time without a zone, so that a time which the autumn repeats comes only once.
    try:
        times = croniter(cron, after.astimezone(zone).replace(tzinfo=None))
        while (found := times.get_next(datetime).replace(tzinfo=zone).astimezone(UTC)) <= after:
            pass
    except CroniterBadDateError:
        raise BadInput(f"{cron} names a day that never comes. Check the day and the month.", "cron") from None
    except ValueError:
        raise BadInput(f"{cron} is not a cron expression. Write one {EXAMPLE}.", "cron") from None
    return found


def prepare(schedule: Schedule) -> None:
    """Sets the next time of a new or changed schedule, or refuses what could never be submitted."""
    schedule.next_at = next_time(schedule.cron, schedule.time_zone, timezone.now())
    schedule.problem = ""
    if not schedule.enabled:
        return
    spec = schedule.experiment.spec
    _check_owner(schedule, schedule.experiment.settings)
    secrets_for(spec, queued=True)
    if spec.init_from and not ID.fullmatch(spec.init_from):
        raise BadInput("A schedule cannot read init-from from a file. Start from the id of a run.")
    if any(entry["path"] for entry in schedule.experiment.data):
        raise BadInput(
            "A schedule cannot read data from a path. Submit it through the server, which uploads it."
        )
    per_submission = schedule.budget or spec.budget
    if per_submission and schedule.total_budget and schedule.total_budget < per_submission:
        raise BadInput(
            f"That is below the ${per_submission:.2f} for one submission. Raise it.", "total_budget"
        )


def spent(schedule: Schedule) -> float:
    """A deleted experiment counts with its whole budget."""
    runs = JobRun.objects.filter(experiment__in=schedule.submissions.values("experiment"))
    deleted = schedule.submissions.filter(experiment=None).aggregate(usd=Sum("budget"))["usd"]
    return (runs.aggregate(usd=Sum("cost_usd"))["usd"] or 0.0) + (deleted or 0.0)


class AlreadyHandled(Exception):
    """Another scheduler has dealt with this time, or someone has changed the schedule."""


def fire_due(now: datetime) -> None:
    for schedule in Schedule.objects.filter(enabled=True, next_at__lte=now).order_by("next_at"):
        with suppress(AlreadyHandled, Experiment.DoesNotExist):
            try:
                _submit(schedule, now)
            except (RoundhouseError, PermissionDenied) as error:
                _skip(schedule, now, one_line(str(error)))


def _advance(schedule: Schedule, now: datetime, problem: str = "") -> None:
    """Sets the next time in the submission's transaction, so no crash or other scheduler repeats one."""
    unchanged = Schedule.objects.filter(pk=schedule.pk, enabled=True, next_at=schedule.next_at)
    if not unchanged.update(next_at=next_time(schedule.cron, schedule.time_zone, now), problem=problem):
        raise AlreadyHandled


@transaction.atomic
def _skip(schedule: Schedule, now: datetime, problem: str) -> None:
    _advance(schedule, now, problem)
    if problem != schedule.problem:
        _notify_skipped(schedule, problem)


def _submit(schedule: Schedule, now: datetime) -> None:
    its_own = Q(pk=schedule.experiment_id) | Q(pk__in=schedule.submissions.values("experiment"))
    if unfinished := Experiment.objects.filter(its_own).exclude(state__in=ENDED).first():
        raise BadInput(f"Experiment {unfinished} had not ended.")
    given = dict(schedule.experiment.settings)
    budget = given["budget"] = schedule.budget or given.get("budget")
    # A run that the remaining money cut short would cost money and give no result.
    if budget and schedule.total_budget and (used := spent(schedule)) + budget > schedule.total_budget + 1e-9:
        raise BadInput(
            f"It has spent ${used:.2f} of its total budget of ${schedule.total_budget:.2f}, "
            f"which leaves less than the ${budget:.2f} for one submission. Raise the total."
        )
    _check_owner(schedule, given)

    def note(experiment: Experiment) -> None:
        _advance(schedule, now)
        schedule.submissions.create(experiment=experiment, budget=budget or 0.0)

    # No lock is held around this: it may wait for the provider's offers.
    actions.submit(schedule.experiment.job, given, user=schedule.owner, together=note)


def _check_owner(schedule: Schedule, given: dict[str, Any]) -> None:
    owner = schedule.owner
    if not owner.is_active:
        raise PermissionDenied(f"The account of its owner, {owner.get_username()}, is switched off.")
    import_string(settings.ROUNDHOUSE_SUBMIT_RULE)(owner, schedule.experiment.job, given)


def _notify_skipped(schedule: Schedule, problem: str) -> None:
    experiment, owner = schedule.experiment, schedule.owner
    url = f"{settings.ROUNDHOUSE_URL}/experiments/{experiment}/" if settings.ROUNDHOUSE_URL else None
    post(
        f"The schedule of {one_line(experiment.name)} {experiment} submitted nothing",
        "\n\n".join(filter(None, [problem, "It tries again at its next time.", url])),
        {"event": "schedule.skipped", "experiment": str(experiment), "reason": problem, "url": url},
        also_to=[owner.email] if owner.is_active else [],
    )


class ScheduleForm(forms.ModelForm):
    """The admin and the experiment's page share this form."""

    class Meta:
        model = Schedule
        fields = ["cron", "time_zone", "budget", "total_budget", "enabled"]

    def _post_clean(self) -> None:
        super()._post_clean()  # type: ignore[misc]  # This puts the values into the instance.
        if self.errors:
            return
        try:
            prepare(self.instance)
        except BadInput as error:
            self.add_error(error.field if error.field in self.fields else None, str(error))
        except PermissionDenied as error:
            self.add_error(None, f"{self.instance.owner} could not submit it. {error}")


def dependents(experiment: Experiment) -> list[str]:
    """Says what else changes if `experiment` is deleted, in a sentence for each schedule.

    Experiments that started from its weights are not affected, since they have their own copy.
    """
    schedules = Schedule.objects.select_related("experiment").order_by("pk")
    sentences = [
        f"Its schedule ({schedule.cron}) is deleted too."
        for schedule in schedules.filter(experiment=experiment)
    ]
    others = schedules.exclude(experiment=experiment)
    for schedule in others:
        source = ID.fullmatch(schedule.experiment.settings["init_from"] or "")
        if source and int(source[1]) == experiment.pk:
            sentences.append(
                f"{_named(schedule)} starts from its weights (init-from), and will submit nothing more."
            )
    for schedule in others.filter(submissions__experiment=experiment, total_budget__isnull=False):
        budget = schedule.submissions.get(experiment=experiment).budget
        sentences.append(f"{_named(schedule)} will count its whole budget of {usd(budget)} as spent.")
    return sentences


def _named(schedule: Schedule) -> str:
    return f"The schedule of experiment {schedule.experiment} ({one_line(schedule.experiment.name)})"
