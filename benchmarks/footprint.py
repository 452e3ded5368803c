"""The coordinator's peak memory and the bytes in a round, on the large workload.

Memory is the peak of resident memory plus that of tmpfs, above the idle size, in model sizes. Each run
lasts through several checkpoints. Bytes are those of the tensors, both ways, after the first round.
"""

import statistics
from argparse import Namespace

from benchmarks.support.gauge import Gauge
from benchmarks.support.report import Report, at_most, main, parser_for
from benchmarks.support.roundhouse import Training, open_bench
from benchmarks.support.timing import run_for, wait_for
from benchmarks.support.workloads import MLP, large

MB = 1e6


def bytes_per_round(training: Training) -> float:
    return statistics.fmean(
        merged["pushed_bytes"] + merged["pulled_bytes"] for merged in training.rounds()[1:]
    )


def measure(report: Report, options: Namespace) -> None:
    workload = large(options.smoke)
    report.add("Model", workload.model_bytes / MB, "MB")
    with open_bench() as bench:
        uncompressed = {}
        for nodes in (2, 8):
            training = bench.train(MLP, nodes=nodes, **workload.settings)
            gauge = Gauge(training)
            run_for(training, 1 if options.smoke else 12)
            wait_for(training, lambda training=training: len(training.ends()) >= 5, "five rounds")
            training.stop()
            use, uncompressed[nodes] = gauge.use(), bytes_per_round(training)
            report.add(f"{nodes} workers: idle size", use.idle / MB, "MB")
            report.add(
                f"{nodes} workers: peak above it",
                (use.peak - use.idle) / workload.model_bytes,
                "models",
                at_most(4),
            )
            report.add(f"{nodes} workers: spooled to disk", use.spool / workload.model_bytes, "models")

        # The method that holds the most: weights, momentum, a compressed base and its last step.
        for overlap in ("off", "on"):
            method = {"strategy": "diloco", "compress": "int8", "overlap": overlap}
            training = bench.train(
                MLP, nodes=4, **workload.settings | method | {"local_steps": 8 if overlap == "on" else 1}
            )
            gauge = Gauge(training)
            wait_for(training, lambda training=training: len(training.ends()) >= 4, "four rounds")
            training.process.stop()
            use = gauge.use()
            name = f"4 workers, diloco, int8, overlap {overlap}: peak above idle"
            report.add(name, (use.peak - use.idle) / workload.model_bytes, "models", at_most(4))

        report.add("Bytes in a round of 2 workers: fp32", uncompressed[2] / MB, "MB")
        for compress, limit in (("int8", 0.26), ("int4", 0.135)):
            training = bench.train(MLP, nodes=2, rounds=3, compress=compress, **workload.settings)
            training.finish()
            ratio = bytes_per_round(training) / uncompressed[2]
            report.add(f"Bytes in a round: {compress} / fp32", ratio, target=at_most(limit))


if __name__ == "__main__":
    main("footprint", measure, parser_for(__doc__))
