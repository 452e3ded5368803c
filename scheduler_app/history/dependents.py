"""What else changes when an experiment is deleted."""

from scheduler_app.models import Experiment, Schedule
from scheduler_app.models.runs import ID
from scheduler_app.reports.formats import one_line, usd


def dependents(experiment: Experiment) -> list[str]:
    """A sentence for each. Experiments that started from its weights have their own copy of them."""
    schedules = Schedule.objects.select_related("experiment").order_by("pk")
    sentences = [
        f"Its schedule ({each.cron}) is deleted too." for each in schedules.filter(experiment=experiment)
    ]
    others = schedules.exclude(experiment=experiment)
    for each in others:
        source = ID.fullmatch(each.experiment.settings["init_from"] or "")
        if source and int(source[1]) == experiment.pk:
            sentences.append(
                f"{_named(each)} starts from its weights (init-from), and will submit nothing more."
            )
    for each in others.filter(submissions__experiment=experiment, total_budget__isnull=False):
        budget = each.submissions.get(experiment=experiment).budget
        sentences.append(f"{_named(each)} will count its whole budget of {usd(budget)} as spent.")
    return sentences


def _named(schedule: Schedule) -> str:
    return f"The schedule of experiment {schedule.experiment} ({one_line(schedule.experiment.name)})"
