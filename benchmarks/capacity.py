"""Where one coordinator runs out: its CPU time and bytes for each worker in a round, over OpenSSH.

Each size and codec runs with 2 and with 6 workers, and the difference gives the cost of one more. The
workers that a core or a link can carry are as many as take it 6 s, a tenth of a round of 60 s.
"""

import time
from argparse import Namespace

import psutil

from benchmarks.support.report import Report, main, parser_for
from benchmarks.support.roundhouse import Bench, open_bench
from benchmarks.support.timing import wait_for
from benchmarks.support.workloads import MLP, SMALL, Workload, large

FEW, MANY = 2, 6
SPARE_SECONDS = 6.0
LINKS = {"100 Mbit/s": 100e6, "1 Gbit/s": 1e9}


def round_cost(
    bench: Bench, workload: Workload, compress: str, nodes: int, seconds: float
) -> tuple[float, float]:
    """CPU seconds and bytes of a round, over at least two. The first, with whole weights, is left out."""
    training = bench.train(MLP, nodes=nodes, backend="inventory", compress=compress, **workload.settings)
    process = psutil.Process(training.process.popen.pid)

    def at_end_of(rounds: int) -> tuple[int, float]:
        done = wait_for(training, lambda: training.ends()[rounds - 1 :], "a round", pause=0.05)
        return rounds - 1 + len(done), sum(process.cpu_times()[:2])

    first, cpu_before = at_end_of(1)
    time.sleep(seconds)
    last, cpu_after = at_end_of(max(first + 2, len(training.ends()) + 1))
    training.stop()
    latest = training.rounds()[-1]
    return (cpu_after - cpu_before) / (last - first), latest["pushed_bytes"] + latest["pulled_bytes"]


def measure(report: Report, options: Namespace) -> None:
    cases = [(SMALL, "int8"), *((large(options.smoke), compress) for compress in ("none", "int8", "int4"))]
    with open_bench() as bench:
        bench.add_machines(MANY)
        for workload, compress in cases:
            (few_cpu, _), (many_cpu, moved) = (
                round_cost(bench, workload, compress, nodes, 1 if options.smoke else 8)
                for nodes in (FEW, MANY)
            )
            cpu, bits = (many_cpu - few_cpu) / (MANY - FEW), 8 * moved / MANY
            shared = max(0.0, few_cpu - FEW * cpu)
            name = f"{workload.model_bytes / 1e6:.3g} MB, compress {compress}"
            report.add(f"{name}: CPU for the round itself", 1000 * shared, "ms")
            report.add(f"{name}: CPU for each worker", 1000 * cpu, "ms")
            report.add(f"{name}: moved for each worker", bits / 8e6, "MB")
            report.add(f"{name}: the link that one core fills", bits / cpu / 1e6, "Mbit/s")
            report.add(f"{name}: workers that one core carries", (SPARE_SECONDS - shared) // cpu)
            for link, rate in LINKS.items():
                report.add(f"{name}: workers that {link} carries", SPARE_SECONDS * rate // bits)


if __name__ == "__main__":
    main("capacity", measure, parser_for(__doc__))
