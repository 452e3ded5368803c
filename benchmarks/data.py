"""Sending `data` to a node, against scp and tar through the same sshd.

Our time is all that `run --data` takes beyond the same command without data, so it includes hashing the data
here and verifying it there. Every copy starts with the data in the page cache and nothing left to write. The
full size needs 11 GB of disk.
"""

import json
import os
import shlex
import shutil
import subprocess
import time
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

from benchmarks.support.report import Report, at_most, main, parser_for
from benchmarks.support.roundhouse import MANAGE, Bench, open_bench
from benchmarks.support.timing import require
from scheduler_app.backends.ssh.loopback import LoopbackSshd

MB = 10**6
SCRIPT = "print('started')\n"


@dataclass(frozen=True)
class Sent:
    seconds: float
    bytes: int
    coordinator_mb: float
    node_mb: float


class Trial:
    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        # The forced command of the server leaves only scp's own protocol, not SFTP.
        [self.sshd] = bench.add_machines(1)
        self.target = self.sshd.home / "copied"
        self.script = bench.folder / "idle.py"
        self.script.write_text(SCRIPT)
        self.ours()  # sends the worker program

    def ours(self, data: Path | None = None, *, afresh: bool = True) -> Sent:
        if afresh:
            self.clear()
        flags = ["--backend=inventory", *([f"--data={data}"] if data else [])]
        began, peaks = time.monotonic(), [0, 0]
        process = self.bench.spawn(*MANAGE, "run", self.script, *flags)
        coordinator = psutil.Process(process.popen.pid)
        while True:
            with suppress(subprocess.TimeoutExpired):
                process.popen.wait(0.25)
                break
            with suppress(psutil.Error):
                peaks[0] = max(peaks[0], coordinator.memory_info().rss)
                peaks[1] = max(peaks[1], 0, *(process.memory_info().rss for process in self.sshd.sessions()))
        seconds = time.monotonic() - began
        process.finish()
        [run] = self.bench.query("SELECT account FROM scheduler_app_jobrun ORDER BY id DESC LIMIT 1")
        return Sent(seconds, json.loads(run["account"])["bytes"].get("data", 0), peaks[0] / MB, peaks[1] / MB)

    def theirs(self, command: str) -> float:
        self.clear()
        began = time.monotonic()
        self.bench.spawn("sh", "-c", command).finish()
        return time.monotonic() - began

    def clear(self) -> None:
        for folder in (self.target, *self.sshd.home.glob("*/data"), *self.sshd.home.glob("*/*/data")):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.rmtree(self.bench.folder / "data" / "data", ignore_errors=True)  # with the remembered hashes
        self.target.mkdir()
        os.sync()

    def compare(self, report: Report, what: str, data: Path, peer: str, command: str, times: int) -> float:
        """Returns our time as a multiple of the peer's, and leaves the data on the node."""
        rows = [(self.theirs(command), self.ours().seconds, self.ours(data)) for _ in range(times)]
        size = sum(path.stat().st_size for path in [data, *data.rglob("*")] if path.is_file())
        require(all(sent.bytes >= size for _, _, sent in rows), "The data was not sent whole.")
        theirs, idle = median(row[0] for row in rows), median(row[1] for row in rows)
        ours = median(row[2].seconds for row in rows) - idle
        report.add(f"{what}: {peer}", theirs, "s")
        report.add(f"{what}: ours, beyond a run without data ({idle:.1f} s)", ours, "s")
        self.latest = rows[-1][2]
        return ours / theirs


def ssh_options(sshd: LoopbackSshd) -> str:
    options = [
        "IdentityAgent=none",
        "StrictHostKeyChecking=no",
        "UserKnownHostsFile=/dev/null",
        f"Port={sshd.port}",
    ]
    return shlex.join(["-q", "-F", "none", "-i", str(sshd.key), *(f"-o{option}" for option in options)])


def write_large(path: Path, megabytes: int) -> Path:
    with path.open("wb") as file:
        for _ in range(megabytes):
            file.write(os.urandom(MB))
    return path


def write_small(folder: Path, count: int) -> Path:
    for index in range(count):
        (parent := folder / f"class{index % 100}").mkdir(parents=True, exist_ok=True)
        (parent / f"{index}.jpg").write_bytes(os.urandom(1000 + index % 7 * 1000))
    return folder


def measure(report: Report, options: Namespace) -> None:
    scale, times = (0.01, 1) if options.smoke else (options.scale, options.times)
    large, count = round(5000 * scale), round(100_000 * scale)
    with open_bench() as bench:
        require(shutil.disk_usage(bench.folder).free > 2.3 * large * MB, "The disk has too little room.")
        trial = Trial(bench)
        flags, host = ssh_options(trial.sshd), f"{trial.sshd.user}@127.0.0.1"

        small = trial.ours(write_large(bench.folder / "tokens.bin", large // 10))
        tokens = write_large(bench.folder / "tokens.bin", large)
        scp = f"scp -O {flags} {tokens} {host}:{trial.target}"
        ratio = trial.compare(report, f"One file of {large:,} MB", tokens, "scp", scp, times)
        report.add("Our time as a multiple of scp's", ratio, "", at_most(1.3))
        for side in ("coordinator", "node"):
            low, high = (getattr(peaks, f"{side}_mb") for peaks in (small, trial.latest))
            report.add(f"Peak memory of the {side} at {large // 10:,} MB", low, "MB")
            report.add(
                f"Peak memory of the {side} at {large:,} MB, beyond that", high - low, "MB", at_most(50)
            )
        trial.script.write_text(SCRIPT + "# an edit\n")
        again = trial.ours(tokens, afresh=False)
        report.add("A second run, with edited code: data sent", again.bytes, "bytes", at_most(0))
        report.add("A second run, with edited code: the whole command", again.seconds, "s")
        tokens.unlink()

        images = write_small(bench.folder / "images", count)
        tar = f"tar -C {bench.folder} -c images | ssh {flags} {host} tar -C {trial.target} -x"
        ratio = trial.compare(report, f"{count:,} files of 1 to 7 KB", images, "tar through ssh", tar, times)
        report.add("Our time as a multiple of tar's", ratio, "", at_most(2))
        again = trial.ours(images, afresh=False)
        report.add("A second run: data sent", again.bytes, "bytes", at_most(0))
        report.add("A second run: the whole command", again.seconds, "s")


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="Of the sizes, 5 GB and 100,000 files (1)")
    parser.add_argument("--times", type=int, default=3, help="That each copy is timed, for the median (3)")
    main("data", measure, parser)
