"""A script with a typo on a rented machine that boots in 60 s, and then the mended one on the same machine.

Each try is a new `run --keep-machines` against the stand-in, at the real service's pace. Its time runs from
the start of the command until the script reaches its first step, which is where the typo is.
"""

import re
from argparse import Namespace

from benchmarks.support.report import Report, main, parser_for, under
from benchmarks.support.roundhouse import MANAGE, Bench, open_bench
from benchmarks.support.timing import require
from scheduler_app.backends.cloud.vast.standin import StandIn

BOOT_SECONDS = 60
FLAGS = ["--backend=vast", "--budget=5", "--keep-machines=10"]
SCRIPT = """\
import time

import torch
from torch import nn

import roundhouse

model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run = roundhouse.join(model, optimizer)
for step in range(8):
    loss = model(torch.randn(4, 8)).square().mean()
    if step == 0:
        print(f"first step at {{time.time():f}}", flush=True)
    loss.{backward}()
    optimizer.step()
"""


def seconds_to_first_step(bench: Bench, backward: str, *, status: int) -> float:
    script = bench.folder / "project" / "train.py"
    script.parent.mkdir(exist_ok=True)
    script.write_text(SCRIPT.format(backward=backward))
    process = bench.spawn(*MANAGE, "run", script, *FLAGS)
    ended = process.popen.wait()
    said = process.log.read_text()
    reached = re.findall(r"first step at ([\d.]+)", said)
    require(reached and ended == status, f"The try with loss.{backward}() ended with {ended}:\n{said}")
    return float(reached[0]) - process.began


def measure(report: Report, options: Namespace) -> None:
    with open_bench() as bench:
        standin = StandIn(bench.folder / "vast", boot_seconds=1 if options.smoke else BOOT_SECONDS)
        vast = bench.cleanup.enter_context(standin)
        bench.env |= {"VAST_URL": vast.url, "VAST_API_KEY": vast.key}
        first = seconds_to_first_step(bench, "bakward", status=1)
        second = seconds_to_first_step(bench, "backward", status=0)
        require(len(vast.history) == 1, "The second try rented another machine.")
    report.add("The first try, until its first step", first, "s")
    report.add("The second try", second, "s")
    report.add("Second / first", second / first, "", under(0.1))


if __name__ == "__main__":
    main("second_try", measure, parser_for(__doc__))
