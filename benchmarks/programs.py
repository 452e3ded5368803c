"""Unedited torchrun programs behind a slow line: against themselves alone, and against torchrun on that line.

Two workers over OpenSSH share one line, with the default settings. A step sleeps for 100 ms. "Alone" is the
same program under torchrun with one process. torchrun's two nodes have the whole line between them, and need
root for their network namespaces.
"""

import re
import shutil
import socket
import sys
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from benchmarks.support.link import Line
from benchmarks.support.report import Report, at_least, main, parser_for
from benchmarks.support.roundhouse import MANAGE, Bench, Process, open_bench
from benchmarks.support.workloads import WORKLOADS

LINE = Line(100, 100, 0.1)
STYLES = {"ddp": "DDP", "trainer": "Trainer", "lightning": "Lightning"}
SMALL, LARGE = 500_000, 25_000_000  # values of 4 bytes
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


@dataclass(frozen=True)
class Span:
    """From the start of the first step to that of the last."""

    first: float
    last: float
    steps: int

    @classmethod
    def of(cls, process: Process, steps: int) -> "Span":
        process.finish()
        [(first, last)] = re.findall(r"first=([\d.]+) last=([\d.]+)", process.log.read_text())
        return cls(float(first), float(last), steps)

    @property
    def step_seconds(self) -> float:
        return (self.last - self.first) / (self.steps - 1)


def alone(bench: Bench, program: Path, style: str, values: int, steps: int) -> Span:
    command = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", program, style, values, steps]
    return Span.of(bench.spawn("env", "-C", program.parent, *command, OMP_NUM_THREADS="1"), steps)


def ours(bench: Bench, program: Path, style: str, values: int, steps: int) -> Span:
    settings = ["--backend=inventory", "--nodes=2", "--cpus=0.01", "--gpus=0"]
    return Span.of(bench.spawn(*MANAGE, "run", program, *settings, "--", style, values, steps), steps)


def over_the_line(bench: Bench, program: Path, values: int, steps: int) -> Span:
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    nodes = []
    for rank, end in enumerate(ends):
        tunnel = [
            "benchmarks.support.tunnel",
            end.fileno(),
            f"10.0.0.{rank + 1}",
            LINE.up_mbit,
            LINE.round_trip,
        ]
        torchrun = [*TORCHRUN, "--nnodes=2", f"--node-rank={rank}", "--master-addr=10.0.0.1"]
        command = [
            "unshare",
            "--net",
            sys.executable,
            "-m",
            *tunnel,
            *torchrun,
            program,
            "ddp",
            values,
            steps,
        ]
        nodes.append(
            bench.spawn(*command, descriptors=[end.fileno()], GLOO_SOCKET_IFNAME="line", OMP_NUM_THREADS="1")
        )
    return Span.of(nodes[0], steps)


def measure(report: Report, options: Namespace) -> None:
    steps, large = (10, SMALL) if options.smoke else (options.steps, LARGE)
    report.details["link"] = str(LINE)
    with open_bench() as bench:
        bench.add_machines(2, behind=LINE)
        (folder := bench.folder / "program").mkdir()
        program = Path(shutil.copy(WORKLOADS / "unedited.py", folder))
        for style, name in STYLES.items():
            theirs = alone(bench, program, style, SMALL, min(steps, 100)).step_seconds
            step = ours(bench, program, style, SMALL, steps).step_seconds
            report.add(f"{name}, 2 MB: a step alone", 1000 * theirs, "ms")
            report.add(f"{name}, 2 MB: our speed against that", 100 * theirs / step, "%", at_least(95))

        theirs = over_the_line(bench, program, large, 4).step_seconds
        span = ours(bench, program, "ddp", large, steps)
        [[ended]] = bench.query("SELECT max(started_at + seconds) FROM scheduler_app_round")
        step = (ended - span.first) / steps
        report.add("DDP, 100 MB: a step under torchrun", theirs, "s")
        report.add("DDP, 100 MB: ours, with the first weights and the last merge", step, "s")
        report.add("DDP, 100 MB: our steps for each of torchrun's", theirs / step, target=at_least(10))


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=600, help="Of each of our runs (600)")
    main("programs", measure, parser)
