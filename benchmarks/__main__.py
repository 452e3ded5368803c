"""Runs the benchmarks of speed one after another, which takes about 90 minutes. Keep the machine quiet.

Each also runs alone, as `python -m benchmarks.rounds --help` shows. `benchmarks.churn` takes 12 minutes
more, `benchmarks.fleet` 3 and `benchmarks.projection` 5, and `benchmarks.plot` draws the results. The exit
status is 1 if a target is missed, and 2 if a measurement failed.
"""

import subprocess
import sys
from pathlib import Path

from benchmarks.support.report import parser_for

NAMES = [
    "footprint",
    "scaling",
    "capacity",
    "responsiveness",
    "unequal",
    "busy",
    "rounds",
    "rule",
]
NAMES += ["import_logs", "data", "join", "programs", "long_link", "speedup", "second_try"]

parser = parser_for(__doc__)
parser.add_argument("--flower-python", type=Path, required=True, metavar="PATH", help="See benchmarks.rounds")
options = parser.parse_args()
shared = ["--smoke"] * options.smoke + (["--results", options.results] if options.results else [])
own = {name: ["--flower-python", options.flower_python] for name in ("rounds", "speedup")}
statuses = [
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *shared, *own.get(name, [])]).returncode
    for name in NAMES
]
sys.exit(max(map(abs, statuses)))
