"""int4 against fp32 on a slow link: jobs/char_gpt.py on 2 workers over OpenSSH. Needs root and tc.

The link is the loopback of a network namespace that this process makes for itself. It is slowed until
uncompressed rounds train 45 to 50% of the time. Both runs see the same batches at a constant learning
rate, and the loss to reach is the lowest training loss of a round in the uncompressed one.
"""

import ctypes
import json
import os
import shutil
import subprocess
from argparse import Namespace
from sqlite3 import Row

from benchmarks.support.report import Report, at_least, at_most, between, main, parser_for
from benchmarks.support.roundhouse import Training, end_of, open_bench
from benchmarks.support.timing import require, run_for, wait_for
from benchmarks.support.workloads import CHAR_GPT

CLONE_NEWNET = 0x40000000
WANTED_SHARE, CLOSE_ENOUGH = 0.475, 0.01
FRAMING = 1.07  # bytes on the link for each one of payload


class PrivateLink:
    """Making one moves this thread, and all that it starts, off the machine's own network."""

    def __init__(self) -> None:
        require(shutil.which("tc") and shutil.which("ip"), "This needs tc and ip: apt install iproute2.")
        failed = ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET)
        require(not failed, f"Cannot make a network namespace ({os.strerror(ctypes.get_errno())}). Be root.")
        subprocess.run(["ip", "link", "set", "lo", "mtu", "1500", "up"], check=True)
        self.bits_per_second = 0.0

    def shape(self, bits_per_second: float) -> None:
        """All workers and both directions share the rate."""
        self.bits_per_second = bits_per_second
        bucket = ["rate", f"{bits_per_second:.0f}bit", "burst", "4kb", "limit", "4mb"]
        subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", "tbf", *bucket], check=True)


def next_rounds(training: Training, count: int) -> list[Row]:
    """The round in flight, and `count` whole ones after it."""
    done = len(training.rounds())
    wait_for(training, lambda: len(training.rounds()) > done + count, "more rounds")
    return training.rounds()[done:]


def training_share(training: Training, rounds: list[Row]) -> float:
    """Of the rounds after the first, by the workers' own clocks: the link delays what they report."""
    numbers = f"round BETWEEN {rounds[1]['number']} AND {rounds[-1]['number']}"
    trained = [
        json.loads(each["data"])["seconds"]
        for each in training.rows("event", f"kind = 'train' AND {numbers}")
    ]
    return sum(trained) / rounds[-1]["workers"] / (end_of(rounds[-1]) - end_of(rounds[0]))


def odds(share: float) -> float:
    """Seconds of waiting for each second of training."""
    return 1 / share - 1


def calibrate(link: PrivateLink, training: Training, tries: int) -> None:
    free = next_rounds(training, 1)[-1]
    bits = 8 * FRAMING * (free["pushed_bytes"] + free["pulled_bytes"])
    link.shape(bits / (free["train_seconds"] * odds(WANTED_SHARE)))
    for _ in range(tries):
        share = training_share(training, next_rounds(training, 3))
        link.shape(link.bits_per_second * odds(share) / odds(WANTED_SHARE))
        if abs(share - WANTED_SHARE) < CLOSE_ENOUGH:
            break
    training.stop()


def curve(training: Training) -> list[tuple[float, float]]:
    """Seconds since the first round began, and the loss, for each round."""
    rounds = training.rounds()
    return [(end_of(round) - rounds[0]["started_at"], round["loss"]) for round in rounds]


def report_parts(report: Report, compress: str, rounds: list[Row], share: float) -> None:
    count = len(rounds) - 1
    whole = (end_of(rounds[-1]) - end_of(rounds[0])) / count
    moved = rounds[-1]["pushed_bytes"] + rounds[-1]["pulled_bytes"]
    rate = next(row.value for row in report.rows if row.what == "Link") * 1e6
    parts = {
        "training": share * whole,
        "its bytes on the link": 8 * FRAMING * moved / rate,
        "merging": sum(each["merge_seconds"] for each in rounds[1:]) / count,
    }
    for name, seconds in (parts | {"the rest": whole - sum(parts.values())}).items():
        report.add(f"A round, compress {compress}: {name}", 1000 * seconds, "ms")


def measure(report: Report, options: Namespace) -> None:
    link = PrivateLink()
    seconds, steps, tries = (3, 10, 1) if options.smoke else (60, 50, 2)
    settings = {"backend": "inventory", "nodes": 2, "local_steps": steps, "param": {"warmup": 0}}
    with open_bench() as bench:
        bench.add_machines(2)
        calibrate(link, bench.train(CHAR_GPT, **settings), tries)
        report.add("Link", link.bits_per_second / 1e6, "Mbit/s")
        for compress, target in (("none", between(45, 50)), ("int4", at_least(85))):
            training = bench.train(CHAR_GPT, compress=compress, **settings)
            run_for(training, seconds)
            training.stop()
            share = training_share(training, training.rounds())
            report.add(f"Time spent training: compress {compress}", 100 * share, "%", target)
            report_parts(report, compress, training.rounds(), share)
            report.details[compress] = curve(training)

    plain_seconds, loss = min(report.details["none"], key=lambda point: point[1])
    reached = [at for at, each in report.details["int4"] if each <= loss]
    report.add("Loss to reach", loss)
    report.add("Time to reach it: compress none", plain_seconds, "s")
    report.add("Time to reach it: compress int4", int4_seconds := min(reached, default=float("inf")), "s")
    report.add("Time to reach it: int4 / none", int4_seconds / plain_seconds, target=at_most(0.65))


if __name__ == "__main__":
    main("slow_link", measure, parser_for(__doc__))
