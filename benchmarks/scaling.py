"""How the coordinator's CPU time and memory grow with workers, rounds and the model.

The base is 8 workers, 100 rounds of one step, and 101,770 values. Time counts from RUNNING, and memory from
the base's idle size, so that the seconds and megabytes of importing torch do not flatter the ratios.
"""

from argparse import Namespace
from dataclasses import replace

from benchmarks.support.gauge import Gauge, Use
from benchmarks.support.report import Report, at_most, main, parser_for
from benchmarks.support.roundhouse import Bench, open_bench
from benchmarks.support.workloads import MLP, SMALL, Workload


def use_of(bench: Bench, report: Report, name: str, nodes: int, rounds: int, workload: Workload) -> Use:
    training = bench.train(MLP, nodes=nodes, rounds=rounds, eval_every=rounds, **workload.settings)
    gauge = Gauge(training)
    training.finish()
    use = gauge.use()
    report.add(f"{name}: CPU time", use.cpu, "s")
    report.add(f"{name}: peak memory", use.peak / 1e6, "MB")
    return use


def measure(report: Report, options: Namespace) -> None:
    nodes, rounds = (1, 10) if options.smoke else (8, 100)
    workload = replace(SMALL, local_steps=1, batch_size=2)
    grown = {
        f"{8 * nodes} workers": (8, (8 * nodes, rounds, workload)),
        "10 times the rounds": (10, (nodes, 10 * rounds, workload)),
        "10 times the model": (10, (nodes, rounds, replace(workload, hidden=10 * workload.hidden))),
    }
    with open_bench() as bench:
        base = use_of(bench, report, "Base", nodes, rounds, workload)
        report.add("Base: idle memory", base.idle / 1e6, "MB")
        for name, (factor, shape) in grown.items():
            use = use_of(bench, report, name, *shape)
            report.add(f"{name}: CPU time / base", use.cpu / base.cpu, target=at_most(factor))
            growth = (use.peak - base.idle) / (base.peak - base.idle)
            report.add(f"{name}: memory above idle / base", growth, target=at_most(factor))


if __name__ == "__main__":
    main("scaling", measure, parser_for(__doc__))
