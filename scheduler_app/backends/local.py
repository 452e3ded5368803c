"""This machine."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, Any, Self

from scheduler_app.engine.machines import Facts
from scheduler_app.engine.ports import Stream
from scheduler_app.errors import NodeError
from scheduler_app.protocol.frames import CHUNK
from scheduler_app.worker import boot
from scheduler_app.worker.resources import machine_facts

# All that a local worker sees of the coordinator's environment, beside what `env` names.
PASSED_VARIABLES = frozenset(
    [
        "PATH",
        "HOME",
        "USER",
        "LOGNAME",
        "LANG",
        "LANGUAGE",
        "TZ",
        "TMPDIR",
        "LD_LIBRARY_PATH",
        "DYLD_LIBRARY_PATH",
        "CC",
        "CXX",
        "CUDA_HOME",
        "XDG_CACHE_HOME",
        "XDG_CONFIG_HOME",
        "SSL_CERT_FILE",
        "SSL_CERT_DIR",
        "REQUESTS_CA_BUNDLE",
        "CURL_CA_BUNDLE",
        "HTTP_PROXY",
        "HTTPS_PROXY",
        "NO_PROXY",
        "http_proxy",
        "https_proxy",
        "no_proxy",
        "TORCH_HOME",
        "HF_HOME",
        "HF_ENDPOINT",
    ]
)
PASSED_PREFIXES = ("LC_", "PIP_", "UV_", "HF_HUB_", "OPENBLAS_", "PYTORCH_")
EXIT_SECONDS = 6
_one_at_a_time = threading.Lock()


@cache
def local_facts() -> Facts:
    return Facts.model_validate(machine_facts())


@dataclass
class LocalMachine:
    home: str
    name: str = "local"

    async def run_python(self, code: str, *arguments: str) -> Stream:
        try:
            stream, theirs = LocalStream.pair()
            with theirs:
                await asyncio.to_thread(_start, [code, *arguments], theirs, stream.errors)
        except OSError as error:
            raise NodeError(f"This machine cannot start another process: {error}.") from None
        return stream

    async def close(self) -> None:
        pass


class LocalStream:
    def __init__(self, connection: socket.socket, errors: IO[bytes]) -> None:
        connection.setblocking(False)
        self.connection, self.errors = connection, errors

    @classmethod
    def pair(cls) -> tuple[Self, socket.socket]:
        """A stream, and the end to give to a process."""
        ours, theirs = socket.socketpair()
        with suppress(OSError):
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * CHUNK)
        return cls(ours, tempfile.TemporaryFile()), theirs

    async def read(self, limit: int) -> bytes:
        try:
            return await asyncio.get_running_loop().sock_recv(self.connection, limit)
        except OSError:
            return b""

    async def write(self, data: bytes | memoryview) -> None:
        await asyncio.get_running_loop().sock_sendall(self.connection, data)

    async def close(self) -> str:
        if self.errors.closed:
            return ""
        with self.connection, self.errors:
            with suppress(OSError):  # a timeout is one too
                self.connection.shutdown(socket.SHUT_WR)
                async with asyncio.timeout(EXIT_SECONDS):
                    while await self.read(CHUNK):
                        pass
            self.errors.seek(max(0, self.errors.seek(0, os.SEEK_END) - 2000))
            return self.errors.read().decode(errors="replace").strip()

    def abandon(self) -> None:
        """Closes it without waiting for the other end."""
        self.connection.close()
        self.errors.close()


class ForkServer:
    """It ends once `requests` is closed, as happens when this process ends."""

    def __init__(self, variables: dict[str, str]) -> None:
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            script = Path(boot.__file__).with_name("forkserver.py")
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            self.process = start_python(["-P", str(script)], variables, stdin=theirs, **quiet)


@lru_cache(maxsize=3)
def _fork_server(variables: frozenset[tuple[str, str]]) -> ForkServer:
    return ForkServer(dict(variables))


def warm_up() -> ForkServer | None:
    """Has torch imported now, by the server that later workers fork from. None where that is of no use."""
    # Elsewhere a process that has imported torch cannot fork safely, and a trainer with GPUs starts afresh.
    if sys.platform != "linux" or local_facts().gpus:
        return None
    with _one_at_a_time:
        key = frozenset(worker_variables(os.environ).items())
        if _fork_server(key).process.poll() is not None:
            _fork_server.cache_clear()
        return _fork_server(key)


def worker_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name in PASSED_VARIABLES or name.startswith(PASSED_PREFIXES)
    } | {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"}


def _start(arguments: list[str], stream: socket.socket, errors: IO[bytes]) -> None:
    if server := warm_up():
        socket.send_fds(server.requests, [json.dumps(arguments).encode()], [stream.fileno(), errors.fileno()])
    else:
        variables = worker_variables(os.environ)
        start_python(["-c", *arguments], variables, stdin=stream, stdout=stream, stderr=errors)


def start_python(arguments: list[str], variables: dict[str, str], **streams: Any) -> subprocess.Popen[bytes]:
    # A session of its own keeps Ctrl-C from reaching it before the run has been checkpointed.
    return subprocess.Popen(
        [sys.executable, *arguments], env=variables, start_new_session=True, cwd="/", **streams
    )
