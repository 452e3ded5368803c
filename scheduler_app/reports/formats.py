"""How figures, times and other people's text are written. None is unknown, and shows as a dash."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from scheduler_app import units
from scheduler_app.engine.core.failures import cause_of_exit
from scheduler_app.engine.events import strict_json
from scheduler_app.units import GIB

UNKNOWN = "-"
SYMBOLS = {"CREATED": "○", "FINISHED": "✓", "FAILED": "✗", "KILLED": "✗"}
ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
# Control characters other than tab and line feed, those that reverse the text, and lone surrogates.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def size(count: float | None) -> str:
    return UNKNOWN if count is None else units.size(count)


def gib(count: float | None) -> str:
    return UNKNOWN if count is None else f"{count / GIB:.1f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 59.995:
        return f"{seconds:.3f}s" if 0 < seconds < 0.01 else f"{seconds:.2f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s"


def age(since: datetime | None, now: datetime | None = None) -> str:
    if since is None:
        return UNKNOWN
    seconds = max(0, int(((now or datetime.now(UTC)) - since).total_seconds()))
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length}{unit}"
    return f"{seconds}s"


def moment(when: datetime | None) -> str:
    return UNKNOWN if when is None else when.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%SZ")


def number(value: Any) -> str:
    """A parameter or a result: fractions to five significant digits, anything else as it is."""
    value = strict_json(value)
    if value is None:
        return UNKNOWN
    if isinstance(value, float):
        return f"{value:.5g}"
    return one_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{one_line(key)}={'None' if value is None else number(value)}"
        for key, value in sorted(values.items())
    )


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.0%}"


def usd(amount: float) -> str:
    return f"${amount:.3f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def symbol(state: str) -> str:
    return SYMBOLS.get(state, "●")


def state_text(state: str) -> str:
    return f"{symbol(state)} {state}"


def plain(text: str) -> str:
    """`text` with nothing that a terminal would act on. Of a line that redraws itself, the last state."""
    lines = ESCAPES.sub("", text).split("\n")
    return CONTROLS.sub("", "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines))


def one_line(text: str) -> str:
    return " ".join(CONTROLS.sub(" ", ESCAPES.sub("", text)).split())


def gist(message: str) -> str:
    """One line of a message. For a traceback that is the exception, and for a bare exit the last words."""
    if cause := cause_of_exit(plain(message)):
        return one_line(cause)
    _, traceback, frames = plain(message).rpartition("Traceback (most recent call last):")
    exception = re.search(r"^\S.*", frames, re.MULTILINE) if traceback else None
    return one_line(exception[0] if exception else message)


def natural(name: str) -> list[str]:
    """Sorts week2 before week10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
