"""Results in words and as JSON, for commands, messages and pages alike."""

from collections.abc import Iterable, Mapping
from typing import Any

from scheduler_app.history.metrics import amount
from scheduler_app.models.history import Better, Case, Outcome, Result
from scheduler_app.reports.formats import UNKNOWN, one_line
from scheduler_app.units import counted

BASES = {"mean": "the recent mean", "best": "the best", "pinned": "the pinned baseline"}


def signed(change: float) -> str:
    return f"{change:+.1%}"


def deciding(result: Result) -> tuple[str, dict[str, float]] | None:
    """The base that made it a regression, or else the mean, with its comparison."""
    sign = 1 if result.series.better == Better.HIGHER else -1
    compared = [(name, result.comparisons[name]) for name in BASES if name in result.comparisons]
    crossed = [
        (name, comparison)
        for name, comparison in compared
        if -sign * comparison["change"] >= comparison["threshold"]
    ]
    return next(iter(crossed or compared), None)


def finding(result: Result) -> str:
    """Such as: 94 samples/s, -6.0% from the recent mean of 100 (threshold 5.0%)."""
    if result.verdict == Outcome.FAILED:
        return f"failed. {result.failure}"
    return f"{amount(result.value, result.series.unit)}, {comparison_of(result)}"


def comparison_of(result: Result) -> str:
    """What a result that has a value was compared with, and how that came out."""
    decided = deciding(result)
    if decided is None:
        checked = result.series.checked and result.series.better
        return "with nothing to compare it with" if checked else "not checked"
    base, comparison = decided
    against = f"{BASES[base]} of {amount(comparison['base'])}"
    return f"{signed(comparison['change'])} from {against} (threshold {comparison['threshold']:.1%})"


def sentence(result: Result) -> str:
    return one_line(f"{result.series} ({result.case}): {finding(result)}")


def short_facts(case: Case) -> dict[str, str]:
    facts = {name.replace("_", " "): text for name, text in sorted(case.facts.items())}
    return facts | ({"commit": facts["commit"][:10]} if "commit" in facts else {})


def version_of(case: Case) -> str:
    """The shortest name that tells this case from others."""
    if case.attempt is not None:
        return case.name
    facts = case.environment
    return facts.get("framework") or facts.get("commit", "")[:7] or f"{case.measured_at:%b %d}"


def differences(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [
        f"{name} {before.get(name, UNKNOWN)} → {after.get(name, UNKNOWN)}"
        for name in sorted({*before, *after})
        if before.get(name) != after.get(name)
    ]


def changed_before(result: Result) -> list[str]:
    """What differs from the previous point of its series."""
    others = result.series.results.select_related("case")
    earlier = others.filter(place__lt=result.place) | others.filter(place=result.place, pk__lt=result.pk)
    previous = earlier.last()
    return differences(short_facts(previous.case), short_facts(result.case)) if previous else []


def result_document(result: Result) -> dict[str, Any]:
    series, case = result.series, result.case
    return {
        "file" if case.attempt is None else "run": case.name,
        "model": series.job,
        "machine_type": series.machine_type,
        "metric": series.metric,
        "value": result.value,
        "unit": series.unit,
        "failed": result.verdict == Outcome.FAILED,
    }


def regression_document(result: Result) -> dict[str, Any]:
    against, comparison = deciding(result) or (None, {})
    more = {"better": result.series.better, "against": against, "comparisons": result.comparisons}
    return result_document(result) | comparison | more | {"series": result.series_id}


def tally(results: Iterable[Result], regressions: int) -> str:
    """Also says how many results had a history, since "no regression" means little where none had."""
    compared = [bool(result.comparisons) for result in results]
    found = counted(regressions, "regression") if regressions else "No regression"
    return f"{found}. Compared {sum(compared):,} of {counted(len(compared), 'new result')} with earlier ones."
