"""One stream over a round trip of 150 ms through real OpenSSH: striped, against one channel.

Each transfer has a new stream, so the time that its lanes take to open is counted. The line bounds each
connection to 4 MiB in a round trip, as Linux does.
"""

import asyncio
import os
import sys
import time
from argparse import Namespace
from statistics import median

from benchmarks.data import write_large
from benchmarks.support.report import Report, at_least, main, parser_for
from benchmarks.support.roundhouse import MANAGE, Bench, open_bench
from benchmarks.support.timing import wait_for
from benchmarks.support.transfers import FAR_END, FINDS_FAR_END, Transfers, machine_at
from scheduler_app.backends.launch import start_worker
from scheduler_app.backends.machine import Machine
from scheduler_app.backends.ssh.loopback import LoopbackSshd

ROUND_TRIP = 0.15
TARGET = 400
MBIT_PER_MIB = 8 * 2**20 / 1e6


class OneChannel:
    """The same machine, without its lanes."""

    def __init__(self, machine: Machine) -> None:
        self.name = machine.name
        self.home = machine.home
        self.run_python = machine.run_python
        self.close = machine.close


def far_line(bench: Bench, sshd: LoopbackSshd) -> str:
    relay = bench.spawn(sys.executable, "-m", "benchmarks.support.long_line", ROUND_TRIP, sshd.port)
    port = int(wait_for(relay, relay.log.read_text, "the relay"))
    return sshd.line.replace(f"-p {sshd.port}", f"-p {port}")


async def rates(machine: Machine, direction: str, mebibytes: int) -> tuple[float, float]:
    """Of a stream's first transfer, and of its second."""
    transfers = Transfers(await start_worker(machine, FAR_END))
    await transfers.download(0)
    found = []
    for _ in range(2):
        began = time.monotonic()
        await getattr(transfers, direction)(mebibytes)
        found.append(mebibytes * MBIT_PER_MIB / (time.monotonic() - began))
    await machine.close()
    return found[0], found[1]


async def small_exchanges(machines: list[Machine], count: int) -> list[float]:
    """The median microseconds on each. They take turns, so that they share the load of the host."""
    streams = [Transfers(await start_worker(machine, FAR_END)) for machine in machines]
    times: list[list[float]] = [[] for _ in machines]
    for _ in range(count):
        for transfers, seconds in zip(streams, times, strict=True):
            began = time.monotonic()
            await transfers.download(0)
            seconds.append(time.monotonic() - began)
    for machine in machines:
        await machine.close()
    return [1e6 * median(seconds) for seconds in times]


def seconds_of_run(bench: Bench, code: str, *flags: str) -> float:
    script = bench.folder / "script.py"
    script.write_text(code)
    began = time.monotonic()
    bench.spawn(*MANAGE, "run", script, "--backend=inventory", *flags).finish()
    return time.monotonic() - began


def measure_runs(report: Report, bench: Bench, line: str, megabytes: int) -> None:
    """All that a command takes beyond one that moves nothing, so with hashing and the disks."""
    bench.manage("nodes", "add", line)
    seconds_of_run(bench, "pass")
    idle = seconds_of_run(bench, "pass")
    tokens = write_large(bench.folder / "tokens.bin", megabytes)
    writing = f"open('model.bin', 'wb').write(bytes({megabytes} * 10**6))"
    for what, seconds in {
        "`data`": seconds_of_run(bench, "pass", f"--data={tokens}"),
        "A script's file": seconds_of_run(bench, writing),
    }.items():
        rate = 8 * megabytes / (seconds - idle)
        report.add(f"{what} of {megabytes:,} MB, in a whole run", rate, "Mbit/s", at_least(TARGET))


def measure(report: Report, options: Namespace) -> None:
    size = 20 if options.smoke else options.mebibytes
    with open_bench() as bench:
        sshd = bench.cleanup.enter_context(LoopbackSshd(bench.folder / "sshd", env=FINDS_FAR_END))
        line = far_line(bench, sshd)
        report.add("Load of the machine before", os.getloadavg()[0])
        for direction, what in (("upload", "To the node"), ("download", "From the node")):
            _, plain = asyncio.run(rates(OneChannel(machine_at(line)), direction, size // 10))
            report.add(f"{what}: one channel", plain, "Mbit/s")
            first, later = asyncio.run(rates(machine_at(line), direction, size))
            report.add(f"{what}: striped, the first {size} MiB", first, "Mbit/s", at_least(TARGET))
            report.add(f"{what}: striped, the next {size} MiB", later, "Mbit/s", at_least(TARGET))
        measure_runs(report, bench, line, 2 * size)
        near: list[Machine] = [OneChannel(machine_at(sshd.line)), machine_at(sshd.line)]
        plain, ours = asyncio.run(small_exchanges(near, 2 * size))
        report.add("A small exchange with no delay: one channel", plain, "µs")
        report.add("A small exchange with no delay: a stream that may be striped", ours, "µs")


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--mebibytes", type=int, default=500, help="Of one transfer (500, a 124M model)")
    main("long_link", measure, parser)
