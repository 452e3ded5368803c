"""How much sooner several workers reach a loss than one, by the clock, from behind a home line.

jobs/char_gpt.py trains for real over OpenSSH, with its steps padded by a sleep. Links are scaled so that
bytes over step time are those of 124M parameters at 0.3 s a step: with a home line of 100 Mbit/s down, 20 up
and 40 ms, and 500 Mbit/s and 30 ms between nodes. Our clock runs from when the workers are ready until the
last checkpoint is home. One worker's is only its steps, at the best of several rates for each length of
schedule.
"""

import json
import math
import shutil
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.support.link import Line
from benchmarks.support.report import Report, at_least, main, parser_for
from benchmarks.support.roundhouse import Bench, free_port, open_bench
from benchmarks.support.timing import require
from benchmarks.support.worth import steps_for

REAL_WEIGHTS, REAL_STEP_SECONDS = 124e6, 0.3
BALLAST, WEIGHTS = 15, 16 * 118_528
STEP_SECONDS = 0.1  # With shorter ones, eight workers would wait for two cores.
RATES = "3e-3,6e-3"
TARGETS = {2: 1.6, 4: 2.5, 8: 3.8}
# Stands before the real one on each node, and leads it to the fast link in place of the home line.
SSH = """#!/bin/sh
for word; do shift; case $word in {ports} esac; set -- "$@" "$word"; done
exec {ssh} "$@"
"""


def scaled(up_mbit: float, down_mbit: float, round_trip: float) -> Line:
    faster = REAL_STEP_SECONDS / STEP_SECONDS
    share = WEIGHTS / REAL_WEIGHTS * faster
    return Line(up_mbit * share, down_mbit * share, round_trip / faster)


HOME, BETWEEN_NODES = scaled(20, 100, 0.04), scaled(500, 500, 0.03)


@dataclass(frozen=True)
class Outcome:
    loss: float
    seconds: float


class OneWorker:
    def __init__(self, losses: dict[int, float]) -> None:
        self.losses = losses  # by the length of its schedule

    def speed_up(self, outcome: Outcome) -> float:
        return steps_for(outcome.loss, self.losses) * STEP_SECONDS / outcome.seconds


def one_worker(bench: Bench, job: Path, lengths: list[int]) -> OneWorker:
    sweep = {"steps": ",".join(map(str, reversed(lengths))), "lr": RATES}
    training = bench.train(
        job, nodes=1, rounds=None, local_steps=400, eval_every=999, sweep=sweep, concurrency=2
    )
    training.process.finish()
    losses: dict[int, float] = {}
    for run, loss in zip(training.runs(), training.results("loss"), strict=True):
        steps = json.loads(run["settings"])["steps"]
        losses[steps] = min(loss, losses.get(steps, math.inf))
    return OneWorker(losses)


def add_machines(bench: Bench, count: int) -> None:
    programs = bench.folder / "bin"
    programs.mkdir()
    bench.add_machines(count, behind=HOME, login=f"PATH={programs}:$PATH")
    ports = (
        f"{port}) word={bench.shape(BETWEEN_NODES, [server.port])[0]};;"
        for server, port in bench.reached_at.items()
    )
    (programs / "ssh").write_text(SSH.format(ports=" ".join(ports), ssh=shutil.which("ssh")))
    (programs / "ssh").chmod(0o755)


def ours(report: Report, bench: Bench, job: Path, workers: int, steps: int, merge_on: str) -> Outcome:
    """Rented machines merge on a node unasked, and the inventory's do not. All else is the default."""
    training = bench.train(
        job,
        backend="inventory",
        nodes=workers,
        rounds=None,
        steps=steps,
        compress="auto",
        merge_on=merge_on,
        param={"ballast": BALLAST, "step_seconds": STEP_SECONDS},
    )
    training.process.finish()
    seconds = time.time() - max(event["time"] for event in training.rows("event", "kind = 'deploy'"))
    notes = [json.loads(event["data"])["text"] for event in training.rows("event", "kind = 'note'")]
    require(any(" merges: " in note for note in notes) == (merge_on == "node"), f"It said: {notes}")
    name = f"{workers} workers, merging on {'a node' if merge_on == 'node' else 'the coordinator'}"
    outcome = Outcome(training.results("loss")[0], seconds)
    report.add(f"{name}: steps in a round, on average", steps / len(training.rounds()))
    report.add(f"{name}: loss", outcome.loss)
    report.add(f"{name}: time / that of its steps", seconds / (steps * STEP_SECONDS))
    report.details[name] = {"notes": notes, "account": json.loads(training.runs()[0]["account"])}
    return outcome


def flower(bench: Bench, python: Path, steps: int, rounds: list[int]) -> dict[int, Outcome]:
    """With each number of rounds at once, on lines of their own. They mostly wait for those."""
    peer = [python, "-m", "benchmarks.peers.flower_gpt"]
    env = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    env["SCHEDULE"] = json.dumps({"steps": steps, "ballast": BALLAST, "step_seconds": STEP_SECONDS})
    servers = {}
    for count in rounds:
        (folder := bench.folder / f"flower-{count}").mkdir()
        port = free_port()
        [near] = bench.shape(Line(HOME.down_mbit, HOME.up_mbit, HOME.round_trip), [port])  # workers connect
        servers[count] = folder, bench.spawn(*peer, "server", f"127.0.0.1:{port}", 4, folder, count, **env)
        for rank in range(4):
            bench.spawn(*peer, "client", f"127.0.0.1:{near}", rank, steps // count, **env)
    outcomes = {}
    for count, (folder, server) in servers.items():
        server.finish()
        bench.spawn(*peer, "score", folder, **env).finish()
        seconds, loss = json.loads((folder / "curve.json").read_text())[-1]
        outcomes[count] = Outcome(loss, seconds)
    return outcomes


def measure(report: Report, options: Namespace) -> None:
    steps = 48 if options.smoke else options.steps
    report.details |= {"home line": str(HOME), "between nodes": str(BETWEEN_NODES)}
    with open_bench() as bench:
        job = bench.beside_examples("ballasted_gpt.py")
        alone = one_worker(bench, job, [steps * times for times in (1, 2, 4)])
        for length, loss in sorted(alone.losses.items()):
            report.add(f"One worker, {length} steps: loss", loss)
        add_machines(bench, max(options.workers))
        speed_ups = {}
        for workers in options.workers:
            speed_ups[workers] = alone.speed_up(ours(report, bench, job, workers, steps, "node"))
            report.add(
                f"Speed-up of {workers} workers", speed_ups[workers], target=at_least(TARGETS[workers])
            )
        if 4 not in speed_ups:
            return
        with ThreadPoolExecutor() as beside:  # Both mostly wait for their lines.
            python = options.flower_python
            peer = python and beside.submit(flower, bench, python.absolute(), steps, [1, 2, 3])
            at_home = alone.speed_up(ours(report, bench, job, 4, steps, "coordinator"))
        report.add("Speed-up of 4 workers, merging on the coordinator", at_home)
        report.add("Merging on a node / on the coordinator", speed_ups[4] / at_home, target=at_least(2))
        if peer:
            for rounds, outcome in peer.result().items():
                name = f"Flower, in rounds of {steps // rounds} steps"
                report.add(f"{name}: loss", outcome.loss)
                report.add(f"{name}: time / that of its steps", outcome.seconds / (steps * STEP_SECONDS))
                report.add(f"Speed-up of {name}", alone.speed_up(outcome))
            ratio = speed_ups[4] / max(map(alone.speed_up, peer.result().values()))
            report.add("Merging on a node / Flower at its best", ratio, target=at_least(2))


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--flower-python", type=Path, metavar="PATH", help="See benchmarks.rounds")
    parser.add_argument("--steps", type=int, default=2400, help="Of each worker (2400)")
    parser.add_argument("--workers", type=int, nargs="+", choices=TARGETS, default=[4, 2, 8])
    main("speedup", measure, parser)
