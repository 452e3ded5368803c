"""`--check`, for the commands that train."""

from typing import Any

from django.db.models import F, QuerySet

from scheduler_app.history.runs import record_finished
from scheduler_app.history.wording import regression_document, tally
from scheduler_app.management.terminal.screen import Screen
from scheduler_app.management.terminal.verdicts import verdict_lines
from scheduler_app.models import JobRun, Result


def check_runs(runs: QuerySet[JobRun], screen: Screen) -> list[dict[str, Any]]:
    """Shows how the finished ones compare with their history, and returns the regressions."""
    record_finished(runs)  # the scheduler only logs its failure to, and a check must not pass on that
    results = Result.objects.filter(case__run__in=runs, case__attempt=F("case__run__attempt")).in_full()
    regressions = [regression_document(each) for each in results.alerts()]
    screen.show(verdict_lines(results))
    screen.say(tally(results, len(regressions)))
    return regressions
