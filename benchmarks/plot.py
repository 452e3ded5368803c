"""Draws docs/images/performance.svg from the results of `rounds` and `speedup`."""

import argparse
import json
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from benchmarks.support.report import RESULTS
from benchmarks.support.workloads import ROOT

WIDTH, HEIGHT, MARGIN = 470, 170, 20  # of one panel
OURS, THEIRS, INK = "#2563eb", "#8b95a5", "#1f2937"


def text(x: float, y: float, words: str, anchor: str = "start", fill: str = INK, weight: int = 400) -> str:
    style = f'text-anchor="{anchor}" fill="{fill}" font-weight="{weight}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def duration(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def bars(title: str, timings: dict[str, dict[str, Any]], figure: str) -> Iterator[str]:
    yield text(0, 14, title, weight=600)
    left, longest = 162, max(timing[figure] for timing in timings.values())
    for index, (method, timing) in enumerate(timings.items()):
        top, length = 32 + 30 * index, (WIDTH - left - 85) * timing[figure] / longest
        fill = OURS if method.startswith("Roundhouse") else THEIRS
        yield text(left - 8, top + 15, method, "end")
        yield f'<rect x="{left}" y="{top}" width="{length:.1f}" height="20" rx="2" fill="{fill}"/>'
        yield text(left + length + 6, top + 15, duration(timing[figure]))


def times_to_a_loss(speedup: dict[str, Any]) -> dict[str, dict[str, float]]:
    """For one that takes one worker 100 s."""
    rows = {row["what"]: row["value"] for row in speedup["rows"]}
    speed_ups = {
        "Roundhouse, on a node": rows["Speed-up of 4 workers"],
        "Roundhouse, at home": rows["Speed-up of 4 workers, merging on the coordinator"],
        "One worker": 1,
        "Flower": max(value for what, value in rows.items() if what.startswith("Speed-up of Flower")),
    }
    return {name: {"seconds": 100 / speed_up} for name, speed_up in speed_ups.items()}


def drawing(rounds: dict[str, Any], speedup: dict[str, Any]) -> Iterator[str]:
    small, large = rounds["details"]["small"], rounds["details"]["large"]
    panels = [
        bars("Time to one worker's loss at 100 s, for 4 on a home line", times_to_a_loss(speedup), "seconds"),
        bars("Time per round, 0.4 MB model", small, "round"),
        bars("Time per round, 100 MB model", large, "round"),
        bars("Command start to end of first round, 0.4 MB model", small, "start"),
    ]
    width, height = 2 * (WIDTH + MARGIN), 2 * (HEIGHT + MARGIN) + 20
    font = 'font-family="system-ui, sans-serif" font-size="13"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {font}>'
    yield "<title>Roundhouse against Flower and gloo</title>"
    yield '<rect width="100%" height="100%" rx="6" fill="white"/>'
    for index, panel in enumerate(panels):
        yield f'<g transform="translate({MARGIN + index % 2 * WIDTH} {MARGIN + index // 2 * HEIGHT})">'
        yield from panel
        yield "</g>"
    machine = rounds["machine"]
    note = f"Lower is better. Rounds are of 2 workers on {machine['cores']} cores ({machine['cpu']}), "
    note += f"torch {machine['torch']}, Flower {rounds['details']['flower']} with start_server."
    smoke = rounds["smoke"] or speedup["smoke"]
    yield text(MARGIN, height - MARGIN, "A smoke run, whose figures mean nothing." if smoke else note)
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="DIR")
    parser.add_argument("--output", type=Path, default=ROOT / "docs/images/performance.svg", metavar="FILE")
    options = parser.parse_args()
    files = [options.results / f"{name}.json" for name in ("rounds", "speedup")]
    for file in files:
        if not file.exists():
            sys.exit(f"There is no {file}. Run benchmarks.{file.stem} first.")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text("\n".join(drawing(*(json.loads(file.read_text()) for file in files))) + "\n")
    print(f"Wrote {options.output}.")


if __name__ == "__main__":
    main()
