"""A team's server: PostgreSQL, Redis, web processes and schedulers, and clients that follow its runs."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psycopg
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from benchmarks.support.roundhouse import MANAGE, Bench, Process, open_bench
from benchmarks.support.timing import PATIENCE, require, wait_for
from tests import services


class Team:
    def __init__(self, bench: Bench, postgres: services.Postgres) -> None:
        self.bench, self.postgres = bench, postgres
        self.database = bench.cleanup.enter_context(psycopg.connect(postgres.url, autocommit=True))
        (token := bench.spawn(*MANAGE, "token")).finish()
        self.headers = {"Authorization": f"Bearer {token.log.read_text().split()[0]}"}
        self.webs: dict[int, Process] = {}  # by port
        self.schedulers: list[Process] = []

    def add_web(self, port: int) -> None:
        web = self.webs[port] = self.bench.spawn(*MANAGE, "serve", "--no-scheduler", "--port", port)
        wait_for(web, lambda: "listening" in web.log.read_text(), "a web process")

    def add_scheduler(self) -> None:
        self.schedulers.append(self.bench.spawn(*MANAGE, "scheduler"))
        self.await_lease(self.schedulers[-1])

    def await_lease(self, scheduler: Process) -> None:
        lease = "SELECT 1 FROM scheduler_app_coordinator WHERE pid = %s"
        wait_for(self, lambda: self.query(lease, scheduler.popen.pid), "a scheduler's lease")

    def query(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        return self.database.execute(sql.encode(), values).fetchall()

    def post(self, path: str, **body: Any) -> None:
        url = f"http://127.0.0.1:{min(self.webs)}/api/{path}"
        reply = httpx.post(url, headers=self.headers, timeout=PATIENCE, trust_env=False, **body)
        require(reply.is_success, f"{url} answered {reply.text}")

    def submit(self, job: Path, **settings: Any) -> None:
        form = {"files": {"job": (job.name, job.read_bytes())}, "data": {"settings": json.dumps(settings)}}
        self.post("experiments", **form)

    def check_alive(self) -> None:
        for process in (*self.webs.values(), *self.schedulers):
            process.check_alive()
            said = process.log.read_text()
            require("Traceback" not in said, f"{' '.join(process.command)} met a fault:\n{said[-3000:]}")
        failed = self.query("SELECT message FROM scheduler_app_jobrun WHERE state = 'FAILED'")
        require(not failed, f"A run failed: {failed[:1]}")


@contextmanager
def open_team(webs: int, schedulers: int) -> Iterator[Team]:
    programs = [services.find(name) for name in ("pg_ctl", "redis-server")]
    require(all(programs), "Install PostgreSQL and Redis: apt-get install postgresql redis-server.")
    env = services.addresses()
    with ExitStack() as stack:
        postgres = stack.enter_context(services.Postgres(programs[0], env["DATABASE_URL"], durable=True))
        stack.enter_context(services.Redis(programs[1], env["REDIS_URL"]))
        team = Team(stack.enter_context(open_bench(**env)), postgres)
        for _ in range(webs):
            team.add_web(services.free_port())
        for _ in range(schedulers):
            team.add_scheduler()
        yield team


class Follower:
    """Reads one run's events from one web process and, as a page does, comes back with its cursor."""

    def __init__(self, team: Team, port: int, run: str) -> None:
        self.run, self.connections = run, 0
        self.arrivals: list[tuple[int, float, float]] = []  # number, when it happened, when it came
        self.address, self.headers = f"ws://127.0.0.1:{port}/ws/runs/{run}/", team.headers
        self.done = threading.Event()
        team.bench.cleanup.callback(self.done.set)
        threading.Thread(target=self._follow, daemon=True).start()

    @property
    def cursor(self) -> int:
        return self.arrivals[-1][0] if self.arrivals else 0

    def _follow(self) -> None:
        options = {"proxy": None, "ping_interval": None, "open_timeout": PATIENCE}
        while not self.done.wait(0.5):
            address = f"{self.address}?after={self.cursor}"
            with (
                suppress(OSError, WebSocketException),
                connect(address, additional_headers=self.headers, **options) as stream,
            ):
                self.connections += 1
                for text in stream:
                    now = time.time()
                    self.arrivals += [
                        (event["seq"], event["time"], now) for event in json.loads(text)["events"]
                    ]
