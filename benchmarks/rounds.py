"""Time per round and time to start, against Flower and gloo, with 2 workers of one thread each.

Flower needs a Python of its own, with the same torch:
    python -m venv peers && peers/bin/pip install torch==2.13.0 && peers/bin/pip install flwr==1.42.0
"""

import json
import math
import subprocess
import sys
from argparse import Namespace
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks.support.report import Report, at_most, main, parser_for, under
from benchmarks.support.roundhouse import Bench, Process, Training, open_bench
from benchmarks.support.timing import mean_round, require, run_for
from benchmarks.support.workloads import MLP, SMALL, Workload, large
from scheduler_app.backends.ssh.loopback import free_port

WORKERS = 2
LOCAL, SSH, FLOWER, GLOO = METHODS = "Roundhouse, local", "Roundhouse, OpenSSH", "Flower", "gloo"
ROUNDS_COMPARED, LOSS_TOLERANCE = 20, 1e-4
TARGETS = {
    "small": [(LOCAL, FLOWER, at_most(0.85)), (LOCAL, GLOO, at_most(1.2)), (SSH, FLOWER, None)],
    "large": [(LOCAL, FLOWER, at_most(0.25)), (LOCAL, GLOO, at_most(2)), (SSH, FLOWER, under(1))],
}


class Peer:
    def __init__(self, processes: list[Process], records: Path) -> None:
        self.processes, self.process, self.records = processes, processes[0], records

    def ends(self) -> list[float]:
        return self._column("end")

    def losses(self) -> list[float]:
        return self._column("loss")

    def check_alive(self) -> None:
        for process in self.processes:
            process.check_alive()

    def stop(self) -> None:
        for process in self.processes:
            process.kill()

    def _column(self, name: str) -> list[float]:
        whole_lines = self.records.read_text().split("\n")[:-1]
        return [json.loads(line)[name] for line in whole_lines]


@dataclass(frozen=True)
class Timing:
    round: float
    start: float
    losses: list[float]


def start(bench: Bench, method: str, workload: Workload, flower_python: Path) -> Training | Peer:
    if method in (LOCAL, SSH):
        backend = "local" if method == LOCAL else "inventory"
        return bench.train(MLP, nodes=WORKERS, backend=backend, **workload.settings)

    records, spec = bench.folder / f"{next(bench.numbers)}.rounds", json.dumps(asdict(workload))
    records.touch()
    if method == GLOO:
        python, env = sys.executable, {"GLOO_SOCKET_IFNAME": "lo"}
        commands = [["gloo", rank, WORKERS, spec, records] for rank in range(WORKERS)]
    else:
        python, env = str(flower_python), {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
        address = f"127.0.0.1:{free_port()}"
        commands = [["flower_server", address, WORKERS, records]]
        commands += [["flower_client", address, rank, spec] for rank in range(WORKERS)]
    env["OMP_NUM_THREADS"] = "1"
    return Peer(
        [bench.spawn(python, "-m", f"benchmarks.peers.{name}", *rest, **env) for name, *rest in commands],
        records,
    )


def timed(training: Training | Peer, seconds: float) -> Timing:
    run_for(training, seconds)
    ends = training.ends()
    training.stop()
    return Timing(mean_round(ends), ends[0] - training.process.began, training.losses()[:ROUNDS_COMPARED])


def compare(report: Report, size: str, timings: dict[str, Timing]) -> None:
    for ours, theirs, target in TARGETS[size]:
        ratio = timings[ours].round / timings[theirs].round
        report.add(f"{size}, round: {ours} / {theirs}", ratio, target=target)
    for ours, target in ((LOCAL, at_most(0.85)), (SSH, None)):
        ratio = timings[ours].start / timings[FLOWER].start
        report.add(f"{size}, start to end of first round: {ours} / {FLOWER}", ratio, target=target)
    for method, timing in timings.items():
        pairs = zip(timing.losses, timings[LOCAL].losses, strict=False)
        require(
            all(math.isclose(*pair, rel_tol=LOSS_TOLERANCE) for pair in pairs),
            f"{method} did other work. Its losses were {timing.losses}, not {timings[LOCAL].losses}.",
        )


def peer_versions(python: Path) -> list[str]:
    require(python.exists(), f"There is no {python}. See --help for how to make it.")
    code = "from importlib.metadata import version; print(version('flwr'), version('torch'))"
    versions = subprocess.run([python, "-c", code], capture_output=True, text=True).stdout.split()
    require(versions[1:] == [version("torch")], f"{python} needs flwr and torch {version('torch')}.")
    return versions


def measure(report: Report, options: Namespace) -> None:
    python = options.flower_python.absolute()
    report.details["flower"] = peer_versions(python)[0]
    with open_bench() as bench:
        bench.add_machines(WORKERS)
        if not options.smoke:  # neither should pay for a cold disk cache or for compiling its modules
            for training in [start(bench, method, SMALL, python) for method in (LOCAL, FLOWER)]:
                timed(training, 0.1)
        for size, workload in (("small", SMALL), ("large", large(options.smoke))):
            timings = {}
            for method in METHODS:
                timing = timed(start(bench, method, workload, python), 1 if options.smoke else 60)
                report.add(f"{size}, round: {method}", 1000 * timing.round, "ms")
                report.add(f"{size}, start to end of first round: {method}", timing.start, "s")
                timings[method] = timing
            report.details[size] = {method: asdict(timing) for method, timing in timings.items()}
            compare(report, size, timings)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--flower-python", type=Path, required=True, metavar="PATH", help="Has flwr")
    main("rounds", measure, parser)
