"""A dry run on the stand-in's RTX 3090, against real runs of two commands that its table gives for a 4090.

The steps are sleeps that follow vast.ai's score, so this checks the arithmetic, and neither the score nor the
speed-up. The time runs from the first worker's start to the run's end, and the cost is the stand-in's bill.
"""

import json
import shlex
import subprocess
from argparse import Namespace
from datetime import datetime

from benchmarks.support.report import Report, between, main, parser_for
from benchmarks.support.roundhouse import MANAGE, open_bench
from benchmarks.support.workloads import WORKLOADS
from scheduler_app.backends.cloud.vast.standin import StandIn

PACE = 0.1
PRICE_FACTOR = 100  # so that a few minutes cost what hours do, beside the image's download


def measure(report: Report, options: Namespace) -> None:
    flags = (
        "--backend vast --gpu-type RTX_3090 --budget 50 --nodes 2 --batch-size 2 --cpus 1 --local-steps 16"
    )
    flags += f" --steps {16 if options.smoke else 128}"
    with open_bench() as bench:
        vast = bench.cleanup.enter_context(
            StandIn(bench.folder / "vast", pace=PACE, boot_seconds=5, price_factor=PRICE_FACTOR)
        )
        bench.env |= {"VAST_URL": vast.url, "VAST_API_KEY": vast.key, "ROUNDHOUSE_VAST_PACE": str(PACE)}
        dry_run = [
            *MANAGE,
            "train",
            str(WORKLOADS / "paced_by_score.py"),
            *flags.split(),
            "--dry-run",
            "--json",
        ]
        table = json.loads(subprocess.check_output(dry_run, env=bench.env))["dry_run"]["options"]
        for nodes in (1, 2):
            [option] = (
                option
                for option in table
                if (option["gpu_name"], option["machines"], option["gpus"]) == ("RTX 4090", nodes, 1)
            )
            billed = vast.spent()
            bench.manage(*shlex.split(option["command"])[2:])
            [run] = bench.query(
                "SELECT started_at, ended_at FROM scheduler_app_jobrun ORDER BY id DESC LIMIT 1"
            )
            began, ended = map(datetime.fromisoformat, run)
            for what, projected, real, unit in (
                ("time", option["seconds"], (ended - began).total_seconds(), "s"),
                ("cost", option["cost_usd"], vast.spent() - billed, "USD"),
            ):
                report.add(f"{nodes} × RTX 4090: the run's {what}", real, unit)
                report.add(
                    f"{nodes} × RTX 4090: projected / real {what}", projected / real, "", between(0.85, 1.15)
                )


if __name__ == "__main__":
    main("projection", measure, parser_for(__doc__))
