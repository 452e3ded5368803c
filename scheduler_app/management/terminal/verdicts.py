"""What the check made of some results."""

from collections.abc import Iterable, Iterator

from scheduler_app.history.wording import changed_before, sentence
from scheduler_app.management.terminal.screen import Line
from scheduler_app.models import Result
from scheduler_app.models.history import Verdict

LABELS = {  # the worst comes last, where a terminal leaves it in view
    Verdict.IMPROVEMENT: ("Improved: ", "green"),
    Verdict.FAILED: ("Failed: ", "yellow"),
    Verdict.REGRESSION: ("Regression: ", "bold red"),
}


def verdict_lines(results: Iterable[Result]) -> Iterator[Line]:
    results = list(results)
    for verdict, label in LABELS.items():
        for result in (each for each in results if each.verdict == verdict):
            yield [label, (sentence(result), "")]
            if verdict == Verdict.REGRESSION and (changed := changed_before(result)):
                yield [(f"  Since the previous point: {', '.join(changed)}", "dim")]
