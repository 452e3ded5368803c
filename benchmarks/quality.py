"""Validation loss of each strategy against synchronous training, on three workloads in short and long runs.

4 workers take steps of batch 8 in rounds of 25, with overlap and int8 as remote workers have them by default.
Synchronous training is one worker with batch 32: the same gradients as an all-reduce at every step. The
strategies are compared on local workers. char_gpt's long run is then repeated over OpenSSH with no method
named.
"""

import json
import statistics
import sysconfig
from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks.support.report import Report, at_most, main, parser_for
from benchmarks.support.roundhouse import Bench, Training, open_bench
from benchmarks.support.workloads import CHAR_GPT

WORKERS, BATCH, LOCAL_STEPS = 4, 8, 25
STRATEGIES = ("average", "diloco")


def mean_loss(training: Training) -> float:
    training.process.finish()
    return statistics.fmean(training.results("loss"))


def automatic_strategy(bench: Bench, job: Path, **settings: Any) -> str:
    queued = bench.train(job, "--detach", backend="inventory", compress="auto", **settings)
    queued.process.finish()
    return json.loads(queued.runs()[0]["settings"])["strategy"]


def compare(report: Report, bench: Bench, name: str, job: Path, **settings: Any) -> float:
    """Returns the loss of synchronous training."""
    settings |= {"local_steps": LOCAL_STEPS, "eval_every": settings["rounds"]}
    name = f"{name}, {settings['rounds']} rounds"
    synchronous = mean_loss(bench.train(job, nodes=1, batch_size=WORKERS * BATCH, concurrency=3, **settings))
    report.add(f"{name}: synchronous loss", synchronous)
    settings |= {"nodes": WORKERS, "batch_size": BATCH}
    losses = {}
    for strategy in STRATEGIES:
        losses[strategy] = mean_loss(
            bench.train(job, strategy=strategy, overlap="on", compress="int8", **settings)
        )
        report.add(f"{name}: {strategy} / synchronous", losses[strategy] / synchronous)
    chosen = automatic_strategy(bench, job, **settings)
    report.add(f"{name}: auto ({chosen}) / average", losses[chosen] / losses["average"], target=at_most(1))
    return synchronous


def measure(report: Report, options: Namespace) -> None:
    seeds, lengths = ("0", (2,)) if options.smoke else ("0,1,2", (16, 96))
    sweep, context = {"seed": seeds}, {"context": options.context}
    report.add("Context", options.context, "bytes")
    with open_bench() as bench:
        bench.add_machines(WORKERS)
        for rounds in lengths:
            synchronous = compare(
                report, bench, "char_gpt", CHAR_GPT, rounds=rounds, sweep=sweep, param=context
            )
        remote = {"backend": "inventory", "nodes": WORKERS, "compress": "auto", "rounds": lengths[-1]}
        loss = mean_loss(by_default := bench.train(CHAR_GPT, sweep=sweep, param=context, **remote))
        report.add(
            "char_gpt over OpenSSH, by default / synchronous", loss / synchronous, target=at_most(1.03)
        )

        pretrained, text = bench.folder / "pretrained.safetensors", bench.folder / "source.txt"
        bench.manage("export", f"{by_default.runs()[0]['experiment_id']}.1", pretrained)
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py"))
        text.write_bytes(b"".join(path.read_bytes() for path in modules))
        others = {"convnet": {}, "lora_gpt": context | {"pretrained": pretrained, "text": text}}
        for name, param in others.items():
            for rounds in lengths:
                compare(
                    report,
                    bench,
                    name,
                    bench.beside_examples(f"{name}.py"),
                    rounds=rounds,
                    sweep=sweep,
                    param=param,
                )


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--context", type=int, default=32, help="char_gpt's parameter (32)")
    main("quality", measure, parser)
