"""Names the line of a program whose collectives take much of its time."""

from __future__ import annotations

import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from scheduler_app.worker.errors import OUR_CODE

LEAST_CALLS = 20
LEAST_SHARE = 0.2  # of the time since the first
LEAST_SECONDS = 5.0
BETWEEN = (*OUR_CODE, str(Path(torch.__file__).with_name("distributed")))


class Waits:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._calls: Counter[str] = Counter()
        self._seconds: dict[str, float] = {}
        self._named: set[str] = set()

    def note(self, seconds: float) -> str | None:
        """Takes a collective that has just ended. Returns a warning, once for each line that deserves one."""
        line = _calling_line()
        self._calls[line] += 1
        spent = self._seconds[line] = self._seconds.get(line, 0.0) + seconds
        share = spent / (time.monotonic() - self._began + seconds)
        if (
            line in self._named
            or self._calls[line] < LEAST_CALLS
            or spent < LEAST_SECONDS
            or share < LEAST_SHARE
        ):
            return None
        self._named.add(line)
        return (
            f"The collective in {line} takes {share:.0%} of the time, as each call waits for the other "
            "machines. Make it more rarely, such as only when the program logs."
        )


def _calling_line() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(BETWEEN):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
