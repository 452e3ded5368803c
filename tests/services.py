"""A real PostgreSQL and a real Redis on loopback ports of their own, for tests and benchmarks."""

import os
import random
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

NONE = {"DATABASE_URL": "", "REDIS_URL": ""}
LOCALE = ["-E", "UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en-US"]  # sorts unlike Python
AUTHENTICATION = ["--auth-local=trust", "--auth-host=scram-sha-256"]


def find(program):
    debians = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    return shutil.which(program, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin", *map(str, debians)]))


def free_port():
    """Below those that the system hands out, so that no client takes it while its server is down."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", random.randrange(15000, 32000))) as free:
            return free.getsockname()[1]


def addresses():
    password = secrets.token_hex(12)
    return {
        "DATABASE_URL": f"postgresql://roundhouse:{password}@127.0.0.1:{free_port()}/roundhouse",
        "REDIS_URL": f"redis://:{password}@127.0.0.1:{free_port()}/0",
    }


class Service:
    stop_signal = signal.SIGTERM

    def __init__(self, program, url):
        self.program, self.url, self.address = Path(program), url, urlsplit(url)
        self.options = {}

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="roundhouse-service-"))
        self.options["cwd"] = self.folder
        self.create()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def create(self):
        self.start()

    def start(self):
        log = self.folder / "log"
        with log.open("w") as file:
            self.process = subprocess.Popen(self.command(), stdout=file, stderr=file, **self.options)
        while "ready to accept connections" not in log.read_text().lower():
            assert self.process.poll() is None, log.read_text()
            time.sleep(0.02)

    def stop(self, how=None):
        self.process.send_signal(how or self.stop_signal)
        self.process.wait()

    @contextmanager
    def down(self, how):
        self.stop(how)
        try:
            yield
        finally:
            self.start()


class Redis(Service):
    def command(self):
        address = ["--bind", "127.0.0.1", "--port", str(self.address.port)]
        return [self.program, *address, "--requirepass", self.address.password]


class Postgres(Service):
    """`program` is any of its programs. As in a real set-up, the role is no superuser."""

    stop_signal = signal.SIGINT  # SIGTERM would wait for the clients, and SIGQUIT is a crash

    def __init__(self, program, url, *, durable=False):
        super().__init__(Path(program).resolve(), url)
        self.durable = durable

    def create(self):
        if os.geteuid() == 0:  # it refuses to run as root
            shutil.chown(self.folder, "nobody")
            self.options |= {"user": "nobody", "extra_groups": []}
        self.run("initdb", "data", "--no-sync", "-U", "postgres", *LOCALE, *AUTHENTICATION)
        self.start()
        self.sql(f"CREATE ROLE roundhouse LOGIN CREATEDB PASSWORD '{self.address.password}'")
        self.new_database("roundhouse")

    def command(self):
        address = ["-h", "127.0.0.1", "-p", str(self.address.port), "-k", self.folder]
        return [self.program.with_name("postgres"), "-D", "data", *address, *["-F"] * (not self.durable)]

    def new_database(self, name):
        self.sql(f"CREATE DATABASE {name} OWNER roundhouse")
        return self.address._replace(path=f"/{name}").geturl()

    def sql(self, statement):
        """As the superuser."""
        address = ["-h", self.folder, "-p", str(self.address.port), "-U", "postgres"]
        return self.run("psql", *address, "-XAtc", statement)

    def run(self, name, *arguments):
        command = [self.program.with_name(name), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, **self.options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()
