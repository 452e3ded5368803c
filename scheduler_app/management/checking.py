"""Shows how results compare with their history, for `--check` and `import_logs`."""

from collections.abc import Iterable, Iterator
from typing import Any

from django.db.models import F, QuerySet

from scheduler_app.history.runs import record_finished
from scheduler_app.history.wording import changed_before, regression_document, sentence, tally
from scheduler_app.management.terminal.screen import Line, Screen
from scheduler_app.models import JobRun, Result
from scheduler_app.models.history import Outcome

LABELS = {  # The worst comes last, where a terminal leaves it in view.
    Outcome.IMPROVEMENT: ("Improved: ", "green"),
    Outcome.FAILED: ("Failed: ", "yellow"),
    Outcome.REGRESSION: ("Regression: ", "bold red"),
}


def check_runs(runs: QuerySet[JobRun], screen: Screen) -> list[dict[str, Any]]:
    """Shows how the finished ones compare with their history, and returns the regressions."""
    # Record them here too: the scheduler only logs a failure to record, and the check would then pass.
    record_finished(runs)
    results = Result.objects.filter(case__run__in=runs, case__attempt=F("case__run__attempt")).in_full()
    regressions = [regression_document(result) for result in results.alerts()]
    screen.show(result_lines(results))
    screen.say(tally(results, len(regressions)))
    return regressions


def result_lines(results: Iterable[Result]) -> Iterator[Line]:
    results = list(results)
    for outcome, label in LABELS.items():
        for result in (result for result in results if result.verdict == outcome):
            yield [label, (sentence(result), "")]
            if outcome == Outcome.REGRESSION and (changed := changed_before(result)):
                yield [(f"  Since the previous point: {', '.join(changed)}", "dim")]
