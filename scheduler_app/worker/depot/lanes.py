"""A worker's connections to the door of one depot: OpenSSH's client, or the door itself on its own machine.

One SSH channel cannot fill a fast link, so several lanes carry a parcel's chunks at once. A lane is opened
only when a chunk finds all others busy, and one that breaks is replaced.
"""

from __future__ import annotations

import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, TypeVar, cast

from scheduler_app.protocol.frames import Bytes
from scheduler_app.protocol.messages import Address, Door
from scheduler_app.worker.depot import door
from scheduler_app.worker.depot.keys import door_command

LANES = 4  # each way
RETRY_SECONDS = 0.3
MOST_LOGIN_LINES = 1000
# Nothing of this account's own SSH set-up is used, or shown to the other machine.
OPTIONS = (
    "BatchMode=yes",
    "IdentitiesOnly=yes",
    "IdentityAgent=none",
    "PubkeyAcceptedKeyTypes=ssh-ed25519",
    "StrictHostKeyChecking=yes",
    "GlobalKnownHostsFile=/dev/null",
    "UserKnownHostsFile=known",
    "HostKeyAlias=depot",
    "CheckHostIP=no",
    "UpdateHostKeys=no",
    "ConnectTimeout=10",
    "ServerAliveInterval=5",
    "Ciphers=aes128-gcm@openssh.com,chacha20-poly1305@openssh.com,aes128-ctr",
    "LogLevel=ERROR",
)
Result = TypeVar("Result")


class Closed(Exception):
    """The depot is no longer the one to use."""


def depot_folder(home: Path, seat: str) -> Path:
    return home / "depots" / seat


class Lane:
    """Its methods raise OSError."""

    def __init__(self, command: list[str], folder: Path) -> None:
        self._errors = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, stderr=self._errors)
        self._requests = cast(IO[bytes], self._process.stdin)
        self._answers = cast(IO[bytes], self._process.stdout)

    def await_greeting(self) -> None:
        lines = (self._answers.readline(1000) for _ in range(MOST_LOGIN_LINES))
        if not any(line.endswith(door.GREETING) for line in lines):
            raise ConnectionError("its door did not open")

    def put(self, name: str, data: Bytes) -> None:
        self._ask(door.request(f"put {name} {len(data)}"), data)
        if self._answers.read(1) != door.DONE:
            raise ConnectionError("it hung up")

    def get(self, name: str, size: int) -> bytes:
        self._ask(door.request(f"get {name}"))
        is_announced = self._answers.read(door.SIZE_BYTES) == size.to_bytes(door.SIZE_BYTES, "little")
        data = self._answers.read(size) if is_announced else b""
        if len(data) != size:
            raise ConnectionError("it hung up")
        return data

    def cut(self) -> None:
        self._process.kill()

    def close(self) -> str:
        """Returns the last that it complained of."""
        with suppress(OSError), self._process:
            self.cut()
        with self._errors:
            self._errors.seek(max(0, self._errors.tell() - 300))
            return self._errors.read().decode(errors="replace").strip()

    def _ask(self, *parts: Bytes) -> None:
        self._requests.writelines(parts)
        self._requests.flush()


class Lanes:
    """`put`, `get` and `carry` try until they succeed. They raise Closed, or what `complain` does."""

    def __init__(self, way: Door, home: Path, folder: Path, complain: Callable[[str, float], None]) -> None:
        """`complain` is told why a chunk cannot pass, and for how many seconds. `folder` is for the key."""
        self.number = way["number"]
        self._complain = complain
        self._folder = Path(tempfile.mkdtemp(prefix="door-", dir=folder))
        address = way["address"]
        self._command = (
            self._ssh(address, way["key"]) if address else door_command(depot_folder(home, way["seat"]))
        )
        self._all: set[Lane] = set()
        self._idle: list[Lane] = []
        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        self._up = ThreadPoolExecutor(LANES)
        self._down = ThreadPoolExecutor(LANES)

    def put(self, parcel: str, data: Bytes, *, can_wait: bool = False) -> None:
        """One that can wait takes a single lane, and leaves the rest to updates."""
        view = memoryview(data)
        puts = [
            partial(Lane.put, name=name, data=view[index * door.CHUNK :][:size])
            for index, (name, size) in enumerate(door.chunks_of(parcel, len(view)))
        ]
        list((map if can_wait or len(puts) == 1 else self._up.map)(self.carry, puts))

    def get(self, parcel: str, size: int) -> list[bytes]:
        gets = [partial(Lane.get, name=name, size=size) for name, size in door.chunks_of(parcel, size)]
        return list((map if len(gets) == 1 else self._down.map)(self.carry, gets))

    def close(self) -> None:
        with self._lock:
            self._is_closed.set()
            for lane in self._all:
                lane.cut()
            while self._idle:
                self._idle.pop().close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def carry(self, work: Callable[[Lane], Result]) -> Result:
        failing_since = None
        while True:
            lane = None
            try:
                lane, is_new = self._take()
                if is_new:
                    lane.await_greeting()
                result = work(lane)
            except OSError as error:
                problem = (lane and self._discard(lane)) or str(error)
            else:
                with self._lock:
                    self._idle.append(lane)
                return result
            if self._is_closed.wait(RETRY_SECONDS):
                raise Closed
            failing_since = failing_since or time.monotonic()
            self._complain(problem, time.monotonic() - failing_since)

    def _ssh(self, address: Address, key: str) -> list[str]:
        (self._folder / "known").write_text(f"depot {address['host_key']}\n")
        (self._folder / "key").touch(0o600)
        (self._folder / "key").write_text(key)
        options = [f"-o{option}" for option in OPTIONS]
        login = ["-i", "key", "-p", str(address["port"]), "-l", address["user"], "--", address["host"]]
        return ["ssh", "-F", "/dev/null", "-T", "-e", "none", *options, *login, "door"]

    def _take(self) -> tuple[Lane, bool]:
        with self._lock:
            if self._is_closed.is_set():
                raise Closed
            if self._idle:
                return self._idle.pop(), False
            lane = Lane(self._command, self._folder)
            self._all.add(lane)
            return lane, True

    def _discard(self, lane: Lane) -> str:
        with self._lock:
            self._all.remove(lane)
        return lane.close()
