"""How often the regression check cries wolf, and how often it misses, on series with 3% Gaussian noise.

Nothing is timed, so the figures are the same on any machine.
"""

import random
from argparse import Namespace
from statistics import fmean

from benchmarks.support.report import Report, at_least, main, parser_for, under
from scheduler_app.history.check import Value, judge

POINTS = 60


def alarms(value: float, earlier: list[Value]) -> bool:
    return judge(Value(value), earlier, higher_is_better=True, threshold=0.05).regression


def simulate(chance: random.Random) -> list[tuple[bool, bool]]:
    """For each point after the first: whether it alarms, and whether it would have if 15% lower."""
    earlier, outcomes = [Value(chance.gauss(100, 3))], []
    for _ in range(1, POINTS):
        value = chance.gauss(100, 3)
        outcomes.append((alarms(value, earlier), alarms(0.85 * value, earlier)))
        earlier.append(Value(value, regression=outcomes[-1][0]))
    return outcomes


def measure(report: Report, options: Namespace) -> None:
    chance = random.Random(1)
    series = [simulate(chance) for _ in range(10 if options.smoke else 700)]
    for length in (10, 30, 40, POINTS):
        false, caught = zip(*(outcome for values in series for outcome in values[: length - 1]), strict=True)
        target = under(2) if length == POINTS else None
        report.add(f"Series of {length}: false alarms", 100 * fmean(false), "%", target)
        report.add(f"Series of {length}: drops of 15% caught", 100 * fmean(caught), "%", at_least(95))


if __name__ == "__main__":
    main("alerts", measure, parser_for(__doc__))
