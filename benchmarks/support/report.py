"""A benchmark's flags, its table of figures and targets, and its JSON file."""

import argparse
import json
import os
import platform
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from benchmarks.support.timing import Broken
from benchmarks.support.workloads import ROOT
from scheduler_app.engine.events import strict_json
from scheduler_app.worker.resources import cpu_name

RESULTS = ROOT / "benchmarks" / "results"
MISSED, BROKEN = 1, 2


@dataclass(frozen=True)
class Target:
    text: str
    is_met: Callable[[float], bool]


def at_most(limit: float) -> Target:
    return Target(f"at most {limit:g}", lambda value: value <= limit)


def at_least(limit: float) -> Target:
    return Target(f"at least {limit:g}", lambda value: value >= limit)


def under(limit: float) -> Target:
    return Target(f"under {limit:g}", lambda value: value < limit)


def between(low: float, high: float) -> Target:
    return Target(f"{low:g} to {high:g}", lambda value: low <= value <= high)


@dataclass(frozen=True)
class Row:
    what: str
    value: float
    unit: str
    target: str
    outcome: str

    def __str__(self) -> str:
        value = f"{self.value:,.0f}" if abs(self.value) >= 1000 else f"{self.value:.4g}"
        return f"  {self.what:<66}{value:>9} {self.unit:<8}{self.target:<15}{self.outcome}".rstrip()


class Report:
    """Prints each row as soon as it is known."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.details: dict[str, Any] = {}  # for the JSON file alone

    def add(self, what: str, value: float, unit: str = "", target: Target | None = None) -> None:
        outcome = "" if not target else "MET" if target.is_met(value) else "MISSED"
        self.rows.append(Row(what, value, unit, target.text if target else "", outcome))
        print(self.rows[-1], flush=True)


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--smoke", action="store_true", help="Tiny sizes, whose figures mean nothing")
    parser.add_argument(
        "--results", type=Path, metavar="DIR", help="For the JSON (benchmarks/results, unless --smoke)"
    )
    return parser


def main(name: str, measure: Callable[[Report, Any], None], parser: argparse.ArgumentParser) -> None:
    """Exits with 1 if a target is missed, and with 2 if the measurement itself failed."""
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    report, began, load = Report(), time.monotonic(), os.getloadavg()[0]
    print(f"{name}{' (smoke)' * options.smoke}: {(parser.description or '').splitlines()[0]}", flush=True)
    try:
        measure(report, options)
    except Broken as error:
        print(f"BROKEN: {error}", file=sys.stderr)
        sys.exit(BROKEN)
    seconds = time.monotonic() - began
    print(f"  Took {seconds:.0f} s.\n")

    if folder := options.results or (None if options.smoke else RESULTS):
        document = {
            "smoke": options.smoke,
            "seconds": seconds,
            "machine": _machine() | {"load_before": load},
            "rows": list(map(asdict, report.rows)),
            "details": report.details,
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(strict_json(document), indent=1) + "\n")
    if not options.smoke and any(row.outcome == "MISSED" for row in report.rows):
        sys.exit(MISSED)


def _machine() -> dict[str, Any]:
    return {
        "cpu": cpu_name(),
        "cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "python": platform.python_version(),
        "torch": version("torch"),
    }
