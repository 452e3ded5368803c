"""Drives Roundhouse as a user does, through manage.py, and reads the records that it keeps."""

import itertools
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import Any

from benchmarks.support.link import Line
from benchmarks.support.timing import Broken, require, wait_for
from benchmarks.support.workloads import ROOT, WORKLOADS
from scheduler_app.backends.ssh.loopback import LoopbackSshd, free_port, kill_tree

MANAGE = [sys.executable, str(ROOT / "manage.py")]
ENDLESS = 10**9
ONE_THREAD = {"cpus": 0.01, "gpus": 0}  # any share of a core gets one thread, and 64 of these fit
KEPT_VARIABLES = ("PATH", "LANG", "LC_ALL", "TMPDIR", "LD_LIBRARY_PATH")


class Bench:
    """A throwaway data folder, and the processes that use it."""

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.folder, self.cleanup = folder, cleanup
        self.numbers = itertools.count()
        self.reached_at: dict[LoopbackSshd, int] = {}  # each machine's port in the inventory
        self.env = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
        self.env |= {"HOME": str(folder), "ROUNDHOUSE_HOME": str(folder / "data")}

    def spawn(self, *command: object, descriptors: Sequence[int] = (), **env: str) -> "Process":
        log = self.folder / f"{next(self.numbers)}.log"
        process = Process(list(map(str, command)), self.env | env, log, descriptors)
        self.cleanup.callback(process.kill)
        return process

    def manage(self, *arguments: object) -> None:
        self.spawn(*MANAGE, *arguments).finish()

    def train(self, job: Path, *switches: str, **settings: Any) -> "Training":
        """Starts `manage.py train`. Unless told otherwise it runs until stopped, uncompressed."""
        name = f"benchmark-{next(self.numbers)}"
        flags = list(switches)
        for setting, given in ({"rounds": ENDLESS, "compress": "none"} | ONE_THREAD | settings).items():
            values = (
                [f"{key}={value}" for key, value in given.items()] if isinstance(given, dict) else [given]
            )
            flags += [f"--{setting.replace('_', '-')}={value}" for value in values if value is not None]
        return Training(self, name, self.spawn(*MANAGE, "train", job, "--name", name, *flags))

    def beside_examples(self, workload: str) -> Path:
        """A workload that builds on an example job, in a copy of their folder."""
        shutil.copytree(ROOT / "jobs", self.folder / "jobs", dirs_exist_ok=True)
        return Path(shutil.copy(WORKLOADS / workload, self.folder / "jobs"))

    def add_machines(self, count: int, behind: Line | None = None, login: str = "") -> list[LoopbackSshd]:
        """Puts that many OpenSSH servers in the inventory, with room for one worker each."""
        folders = [self.folder / f"sshd-{number}" for number in range(count)]
        servers = [self.cleanup.enter_context(LoopbackSshd(folder, login=login)) for folder in folders]
        listing = self.folder / "machines.txt"
        ports = [server.port for server in servers]
        self.reached_at = dict(zip(servers, self.shape(behind, ports) if behind else ports, strict=True))
        reached = self.reached_at.items()
        listing.write_text(
            "".join(f"{server.line.replace(f'-p {server.port}', f'-p {port}')}\n" for server, port in reached)
        )
        self.manage("nodes", "import", listing)
        return servers

    def shape(self, line: Line, ports: list[int]) -> list[int]:
        """Returns ports that lead to those over one shared slow line."""
        near = [free_port() for _ in ports]
        pairs = (f"{ours}:{theirs}" for ours, theirs in zip(near, ports, strict=True))
        relay = self.spawn(sys.executable, "-m", "benchmarks.support.link", *astuple(line), *pairs)
        wait_for(relay, relay.log.read_text, "the relay")
        return near

    def query(self, sql: str, *values: object) -> list[sqlite3.Row]:
        with closing(sqlite3.connect(self.folder / "data" / "roundhouse.sqlite3", timeout=20)) as database:
            database.row_factory = sqlite3.Row
            return database.execute(sql, values).fetchall()


@contextmanager
def open_bench(**env: str) -> Iterator[Bench]:
    with ExitStack() as cleanup:
        bench = Bench(Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="roundhouse-"))), cleanup)
        bench.env |= env
        bench.manage("status")  # makes the database, which only a user's very first command pays for
        yield bench


class Process:
    def __init__(
        self, command: list[str], env: dict[str, str], log: Path, descriptors: Sequence[int]
    ) -> None:
        self.command, self.log, self.began = command, log, time.time()
        with log.open("wb") as file:
            streams: dict[str, Any] = {
                "stdin": subprocess.DEVNULL,
                "stdout": file,
                "stderr": file,
                "pass_fds": descriptors,
            }
            # Linux shares cores out by session. Our workers have one each, so a peer's must too.
            self.popen = subprocess.Popen(command, env=env, cwd=ROOT, start_new_session=True, **streams)

    def check_alive(self) -> None:
        if self.popen.poll() is not None:
            raise self._failure()

    def finish(self) -> None:
        if self.popen.wait():
            raise self._failure()

    def stop(self) -> None:
        self.check_alive()
        self.popen.terminate()
        self.popen.wait()

    def kill(self) -> None:
        kill_tree(self.popen)

    def _failure(self) -> Broken:
        said = self.log.read_text(errors="replace")[-3000:]
        return Broken(f"{' '.join(self.command)} ended with status {self.popen.returncode}:\n{said}")


class Training:
    """One experiment, and the process that coordinates it."""

    def __init__(self, bench: Bench, name: str, process: Process) -> None:
        self.bench, self.name, self.process = bench, name, process

    def runs(self) -> list[sqlite3.Row]:
        experiment = "SELECT id FROM scheduler_app_experiment WHERE name = ?"
        return self.bench.query(
            f"SELECT * FROM scheduler_app_jobrun WHERE experiment_id = ({experiment}) ORDER BY number",
            self.name,
        )

    def rows(self, table: str, where: str = "1") -> list[sqlite3.Row]:
        """Of its first run, oldest first."""
        sql = f"SELECT * FROM scheduler_app_{table} WHERE run_id = ? AND {where} ORDER BY id"
        return [row for run in self.runs()[:1] for row in self.bench.query(sql, run["id"])]

    def rounds(self) -> list[sqlite3.Row]:
        return self.rows("round")

    def ends(self) -> list[float]:
        return list(map(end_of, self.rounds()))

    def losses(self) -> list[float]:
        return [round["loss"] for round in self.rounds()]

    def results(self, metric: str) -> list[float]:
        return [json.loads(run["result"])[metric] for run in self.runs()]

    def check_alive(self) -> None:
        self.process.check_alive()

    def stop(self) -> None:
        self.process.stop()
        self._check_undisturbed()

    def finish(self) -> None:
        self.process.finish()
        self._check_undisturbed()

    def _check_undisturbed(self) -> None:
        nodes = json.loads(self.runs()[0]["settings"])["nodes"]
        workers = self.rows("worker")
        require(len(workers) == nodes, f"Workers were restarted: {[worker['message'] for worker in workers]}")
        require(all(round["survivors"] == nodes for round in self.rounds()), "A round lacked a worker.")
        threads = {json.loads(worker["environment"])["threads"] for worker in workers}
        require(threads == {1}, f"The workers had {threads} threads instead of one.")
        require(json.loads(self.runs()[0]["checkpoints"]), "No checkpoint was written.")


def end_of(round: sqlite3.Row) -> float:
    return round["started_at"] + round["seconds"]


def per_second(rounds: Sequence[sqlite3.Row], column: str) -> float:
    """A column's sum over the rounds after the first, for each second that they took."""
    return sum(round[column] for round in rounds[1:]) / (end_of(rounds[-1]) - end_of(rounds[0]))
