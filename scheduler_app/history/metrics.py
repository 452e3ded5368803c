"""What is measured, which way is better, and how a value is written."""

import re
from dataclasses import dataclass, field
from typing import Any

from scheduler_app.models.history import Better
from scheduler_app.reports.formats import number
from scheduler_app.reports.run.metric_directions import HIGHER_IS_BETTER, LOWER_IS_BETTER
from scheduler_app.spec.settings import watched_by

TIME_PER_WORK = re.compile(r"([mnuµ]?s|(milli)?sec(ond)?s?|min(ute)?s?|h|hrs?|hours?)\s*(/|per\b|$)", re.I)


@dataclass(frozen=True)
class Measurement:
    metric: str
    value: float | None  # It is None where the measurement failed.
    unit: str
    better: str  # It is empty where the direction is unknown.
    checked: bool = True
    uncertainty: float = 0.0
    failure: str = ""
    # Only the settings that affect this metric are here.
    settings: dict[str, Any] = field(default_factory=dict)


def speed_direction(unit: str) -> Better:
    """A time, such as s/epoch, should fall; a rate should rise."""
    return Better.LOWER if TIME_PER_WORK.match(unit) else Better.HIGHER


def evaluation_direction(name: str, best: str | None) -> str:
    """Takes the direction from the `best` setting, or else from the metric's name."""
    watched, highest = watched_by(best, [name])
    if watched == name:
        return Better.HIGHER if highest else Better.LOWER
    if LOWER_IS_BETTER.search(name):
        return Better.LOWER
    return Better.HIGHER if HIGHER_IS_BETTER.search(name) else ""


def amount(value: float | None, unit: str = "") -> str:
    if value is None:
        return "failed"
    written = f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else number(float(value))
    return written if unit in ("", "count") else f"{written} {unit}"
