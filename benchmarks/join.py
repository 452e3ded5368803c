"""What `roundhouse.join` adds to a step of 10 ms, and how long `import roundhouse` takes.

One script is started in turn with plain Python, where our lines do nothing, and with `run` on one worker. It
times its own steps. The target is for the hook, `shard` and `log`, so no round ends while that is measured.
"""

import re
import sys
from argparse import Namespace
from statistics import median

from benchmarks.support.report import Report, main, parser_for, under
from benchmarks.support.roundhouse import MANAGE, Bench, open_bench
from benchmarks.support.workloads import ROOT, WORKLOADS

SCRIPT = WORKLOADS / "joined_loop.py"
STEP_SECONDS, ROUND_STEPS = 0.010, 50
IMPORT = (
    "import time; t = time.perf_counter(); import roundhouse; print(f'seconds={time.perf_counter() - t:f}')"
)


def seconds_of(bench: Bench, *command: object, **env: str) -> float:
    process = bench.spawn(*command, **env)
    process.finish()
    return float(re.findall(r"seconds=([\d.]+)", process.log.read_text())[0])


def step_seconds(bench: Bench, rows: int, steps: int, local_steps: int | None = None) -> float:
    """With plain Python, unless it is given the length of a round."""
    args = [f"--rows={rows}", f"--steps={steps}"]
    if local_steps is None:
        return seconds_of(bench, sys.executable, SCRIPT, *args, PYTHONPATH=str(ROOT))
    flags = ["--cpus=1", "--gpus=0", f"--local-steps={local_steps}"]
    return seconds_of(bench, *MANAGE, "run", SCRIPT, *flags, "--", *args)


def measure(report: Report, options: Namespace) -> None:
    steps, times = (20, 1) if options.smoke else (options.steps, options.times)
    with open_bench() as bench:
        imports = [seconds_of(bench, sys.executable, "-c", IMPORT) for _ in range(2 * times + 1)]
        report.add("import roundhouse", 1000 * median(imports), "ms", under(50))

        rows = 512
        for _ in range(0 if options.smoke else 3):
            rows = max(1, round(rows * STEP_SECONDS / step_seconds(bench, rows, 100)))
        lengths = (None, 2 * steps, ROUND_STEPS)
        turns = [[step_seconds(bench, rows, steps, length) for length in lengths] for _ in range(times)]
    report.details |= {"rows": rows, "seconds alone, joined and with rounds": turns}
    report.add("A step with plain Python", 1000 * median(alone for alone, _, _ in turns), "ms")
    hook, rounds = (100 * median(turn[index] / turn[0] - 1 for turn in turns) for index in (1, 2))
    report.add("What join, shard and log add to it", hook, "%", under(2))
    report.add(f"The same with a blocking merge every {ROUND_STEPS} steps", rounds, "%")


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=500, help="That are timed at each start (500)")
    parser.add_argument("--times", type=int, default=11, help="Starts of each, for the median (11)")
    main("join", measure, parser)
