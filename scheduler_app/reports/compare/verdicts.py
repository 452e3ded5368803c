"""A race in sentences, such as "8.1 (4 workers): 2.6 times sooner, for 1.5 times the money."""

from scheduler_app.models import JobRun
from scheduler_app.reports.compare.differences import differences
from scheduler_app.reports.compare.reaching import Race, Reach
from scheduler_app.reports.formats import number, one_line, pairs
from scheduler_app.units import counted

LONGEST_DIFFERENCE = 60  # characters
WORTH_SAYING = 1.1  # the factor between the two kinds of time


def goal(race: Race) -> str:
    if race.level is None:
        return f"These runs have no values of {one_line(race.metric)} yet."
    text = f"To reach {one_line(race.metric)} {'≥' if race.is_higher_better else '≤'} {number(race.level)}"
    if len(race.reaches) == 1:
        return text
    workers = counted(race.baseline.run.settings["nodes"], "worker")
    return f"{text}, against {race.baseline.run} ({workers})"


def verdict(race: Race, reach: Reach) -> str:
    """Empty for the baseline, unless it has not reached the level."""
    name = _name(reach.run, race.baseline.run)
    if reach.best is None:
        return f"{name}: has no value of it." if race.level is not None else ""
    if not reach.effort:
        return f"{name}: {'did not reach it' if reach.run.ended else 'has not reached it yet'}."
    if reach is race.baseline:
        return ""
    ratios = race.ratios(reach)
    if not ratios.training_seconds:
        return f"{name}: reached it."
    text = f"{name}: {_sooner(ratios.training_seconds)}"
    text += f", for {times(ratios.usd)} times the money." if ratios.usd else "."
    overall = ratios.seconds_since_submission
    if overall and not 1 / WORTH_SAYING < overall / ratios.training_seconds < WORTH_SAYING:
        text += f" Counted from submission, {_sooner(overall)}."
    return text


def caveats(race: Race) -> list[str]:
    sentences = []
    if race.is_smoothed and race.level is not None:
        sentences.append("A training metric counts by its mean over the last tenth of the steps so far.")
    if not race.counts_start:
        sentences.append("Dollars count from the first round, as machines passed from run to run.")
    if early := [reach.run.label for reach in race.reaches if reach.is_at_first_value]:
        sentences.append(f"The first value of {', '.join(early)} was at the level already.")
    return sentences


def times(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.1f}" if ratio >= 1 else f"{ratio:.2g}"


def _sooner(ratio: float) -> str:
    factor = times(max(ratio, 1 / ratio))
    if factor == "1.0":
        return "as soon"
    return f"{factor} times {'sooner' if ratio < 1 else 'later'}"


def _name(run: JobRun, baseline: JobRun) -> str:
    """With what sets it apart, where that is short."""
    apart = {name: own for name, (own, _) in differences([run, baseline]).items()}
    if "nodes" in apart:
        return f"{run} ({counted(apart['nodes'], 'worker')})"
    text = pairs(apart)
    return f"{run} ({text})" if 0 < len(text) <= LONGEST_DIFFERENCE else run.label
