"""Wall time to a given loss on a slow link, against blocking rounds and Flower at their best lengths.

4 workers train jobs/char_gpt.py at a constant rate, over OpenSSH and behind one shaped link with latency, on
which a blocking int8 exchange takes as long as 12 steps. Blocking rounds use the same strategy and
compression as the defaults. The loss to reach is the lowest validation loss that the other method has within
a minute.
"""

import json
import time
from argparse import Namespace
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.support.link import Line
from benchmarks.support.report import Report, at_most, main, parser_for
from benchmarks.support.roundhouse import ENDLESS, Bench, free_port, open_bench
from benchmarks.support.timing import wait_for

WORKERS, LINE, STEPS_BETWEEN_EVALUATIONS = 4, Line(35, 35, 0.04), 96
Curve = list[tuple[float, float]]  # seconds since the first round began, and the loss


def ours(bench: Bench, seconds: float, **settings: Any) -> Curve:
    job = bench.beside_examples("paced_gpt.py")
    training = bench.train(
        job, backend="inventory", nodes=WORKERS, compress="auto", param={"context": 32}, **settings
    )
    began = wait_for(training, training.rounds, "the first round")[0]["started_at"]
    time.sleep(max(0.0, began + seconds - time.time()))
    wait_for(training, lambda: training.rows("metric", "name = 'eval/loss'"), "an evaluation")
    training.process.stop()
    return [
        (metric["time"] - began, metric["value"]) for metric in training.rows("metric", "name = 'eval/loss'")
    ]


def flower(bench: Bench, python: Path, seconds: float, steps: int) -> Curve:
    (folder := bench.folder / f"flower-{steps}").mkdir()
    peer = [python, "-m", "benchmarks.peers.flower_gpt"]
    env = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    env["SCHEDULE"] = json.dumps({"steps": 0, "ballast": 0, "step_seconds": 0.03})
    port = free_port()
    [near] = bench.shape(
        Line(LINE.down_mbit, LINE.up_mbit, LINE.round_trip), [port]
    )  # here the workers connect
    server = bench.spawn(*peer, "server", f"127.0.0.1:{port}", WORKERS, folder, ENDLESS, **env)
    clients = [
        bench.spawn(*peer, "client", f"127.0.0.1:{near}", rank, steps, **env) for rank in range(WORKERS)
    ]
    wait_for(server, lambda: list(folder.glob("at-*")), "Flower's first round")
    time.sleep(max(0.0, float((folder / "began").read_text()) + seconds - time.time()))
    for process in (server, *clients):
        process.kill()
    bench.spawn(*peer, "score", folder, **env).finish()
    return json.loads((folder / "curve.json").read_text())


def time_to(loss: float, curve: Curve) -> float:
    """Between two evaluations the loss is taken to fall in a straight line."""
    for (before, higher), (after, lower) in pairwise([(0.0, float("inf")), *curve]):
        if lower <= loss:
            return after - (after - before) * (loss - lower) / (higher - lower)
    return float("inf")


def compare(report: Report, name: str, curves: dict[int, Curve], default: Curve, target: Any = None) -> None:
    steps, (seconds, loss) = min(
        ((steps, min(curve, key=lambda point: point[1])) for steps, curve in curves.items()),
        key=lambda item: item[1][1],
    )
    report.add(f"{name}: best round length", steps, "steps")
    report.add(f"{name}: lowest loss", loss)
    report.add(f"{name}: time to it", seconds, "s")
    report.add(f"Time to that loss: the defaults / {name}", time_to(loss, default) / seconds, target=target)
    report.details[name] = curves[steps]


def measure(report: Report, options: Namespace) -> None:
    seconds, lengths = (5, (24,)) if options.smoke else (60, (12, 24, 48))
    report.details["link"] = str(LINE)
    with open_bench() as bench:
        bench.add_machines(WORKERS, behind=LINE)
        default = report.details["the defaults"] = ours(
            bench, seconds, rounds=None, steps=10**6, eval_every=4
        )
        blocking = {
            steps: ours(
                bench,
                seconds,
                overlap="off",
                local_steps=steps,
                eval_every=STEPS_BETWEEN_EVALUATIONS // steps,
            )
            for steps in lengths
        }
        compare(report, "blocking rounds", blocking, default, at_most(0.8))
        python = options.flower_python.absolute()
        # Flower sends four times the bytes, so its best rounds are longer.
        theirs = {4 * steps: flower(bench, python, seconds, 4 * steps) for steps in lengths}
        compare(report, "Flower", theirs, default)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument(
        "--flower-python", type=Path, required=True, metavar="PATH", help="See benchmarks.rounds"
    )
    main("slow_link", measure, parser)
