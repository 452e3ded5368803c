"""Validation loss of DiLoCo with int4 against synchronous training, on jobs/char_gpt.py.

4 workers take 2,400 steps of batch 8 each, in rounds of 25. Synchronous training is one worker that
takes 2,400 steps of batch 32: the same gradients as an all-reduce at every step, and as many samples.
"""

import statistics
from argparse import Namespace

from benchmarks.support.report import Report, at_most, main, parser_for
from benchmarks.support.roundhouse import Training, open_bench
from benchmarks.support.timing import require
from benchmarks.support.workloads import CHAR_GPT

WORKERS, BATCH = 4, 8


def samples(training: Training) -> int:
    return sum(round["samples"] for round in training.rounds())


def measure(report: Report, options: Namespace) -> None:
    seeds, rounds, steps = ((0, 1), 6, 2) if options.smoke else ((0, 1, 2), 96, 25)
    shared = {"rounds": rounds, "local_steps": steps, "eval_every": rounds, "concurrency": len(seeds)}
    shared |= {"sweep": {"seed": ",".join(map(str, seeds))}, "param": {"context": options.context}}
    report.add("Context", options.context, "bytes")
    with open_bench() as bench:
        # Nothing here is timed, so all of it runs at once.
        synchronous = bench.train(CHAR_GPT, nodes=1, batch_size=WORKERS * BATCH, **shared)
        diloco = bench.train(
            CHAR_GPT, nodes=WORKERS, batch_size=BATCH, strategy="diloco", compress="int4", **shared
        )
        diloco.finish()
        synchronous.finish()
        require(samples(diloco) == samples(synchronous), "The two saw different numbers of samples.")
        losses = {"synchronous": synchronous.results("loss"), "DiLoCo with int4": diloco.results("loss")}

    for method, each in losses.items():
        for seed, loss in zip(seeds, each, strict=True):
            report.add(f"Validation loss: {method}, seed {seed}", loss)
    theirs, ours = map(statistics.fmean, losses.values())
    report.add("Mean validation loss: DiLoCo with int4 / synchronous", ours / theirs, target=at_most(1.02))


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--context", type=int, default=64, help="The job's parameter (64)")
    main("quality", measure, parser)
