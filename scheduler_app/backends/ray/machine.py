"""The coordinator's side of `driver.py`."""

import asyncio
import json
import logging
import os
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from scheduler_app.backends import allotment
from scheduler_app.backends.local import LocalStream, start_python
from scheduler_app.backends.machine import DEFAULT_HOME
from scheduler_app.backends.ray.address import checked_address
from scheduler_app.errors import NodeError
from scheduler_app.spec.settings import Settings
from scheduler_app.units import GIB

CONNECT_SECONDS = 120
CONNECT_TRIES = 3
# A head starts a server for each ray:// client, which now and then dies as it is forked.
PASSING_FAILURE = "Initialization failure from server"
EXIT_SECONDS = 6
logger = logging.getLogger(__name__)


class NoNodeFits(NodeError):
    pass


class Cluster:
    """One attempt's connection to Ray, which Ray lists as a job. Its actors end with it."""

    def __init__(self, namespace: str, attempt: int) -> None:
        """Connecting ends the actors that earlier attempts have left in the run's `namespace`."""
        self.namespace = namespace
        self.attempt = attempt
        self.was_reached = False
        self._driver: Driver | None = None
        self._connecting = asyncio.Lock()

    async def open_stream(self) -> LocalStream:
        """A stream on which the driver waits for a request. Connects first if need be."""
        async with self._connecting:
            try:
                if not (self._driver and self._driver.process.poll() is None):
                    await self._connect()
                assert self._driver
                return self._driver.open_stream()
            except OSError as error:
                raise NodeError(f"This machine cannot start or reach its Ray driver: {error}.") from None

    async def close(self) -> None:
        if driver := self._driver:
            self._driver = None
            await asyncio.to_thread(driver.end)

    async def _connect(self) -> None:
        await self.close()
        address = await asyncio.to_thread(checked_address)
        for _ in range(CONNECT_TRIES):
            if not (failure := await self._start_driver(address)):
                logger.debug("Connected to Ray, in the namespace %s.", self.namespace)
                self.was_reached = True
                return
            await self.close()
            logger.debug("Ray was not reached: %s", failure)
            if PASSING_FAILURE not in failure:
                break
        raise NodeError(f"Cannot use the Ray cluster at {address} (RAY_ADDRESS): {failure}")

    async def _start_driver(self, address: str) -> str:
        """Why it did not connect, or nothing."""
        self._driver = driver = await asyncio.to_thread(Driver, address, self.namespace, self.attempt)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                answer = await _next_message(driver.control)
                return answer.get("failed", "") if answer else f"Ray ended: {await driver.control.close()}"
        except TimeoutError:
            return f"no answer in {CONNECT_SECONDS} s. Check that this is the address of a running head."
        except asyncio.CancelledError:
            driver.process.kill()
            await self.close()
            raise


class Driver:
    def __init__(self, address: str, namespace: str, attempt: int) -> None:
        self.control, theirs = LocalStream.pair()
        with theirs:
            self.process = start_python(
                ["-P", str(Path(__file__).with_name("driver.py")), address, namespace, str(attempt)],
                # Under `uv run`, Ray would send the driver's working folder to every node.
                os.environ | {"RAY_ADDRESS": address, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"},
                stdin=theirs,
                stdout=self.control.errors,
                stderr=self.control.errors,
            )

    def open_stream(self) -> LocalStream:
        stream, theirs = LocalStream.pair()
        with theirs:
            socket.send_fds(self.control.connection, [b"+"], [theirs.fileno(), stream.errors.fileno()])
        return stream

    def end(self) -> None:
        self.control.abandon()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_SECONDS)
        self.process.kill()
        self.process.wait()


@dataclass(frozen=True)
class Needs:
    """What Ray reserves for one worker. One actor holds it all, so its processes share a node."""

    cpus: float
    memory: int  # bytes
    gpus: int | None  # None takes one if the cluster has any

    @classmethod
    def of(cls, wanted: Settings) -> Self:
        return cls(allotment.reserved_cores(wanted), round((wanted.mem or 0) * GIB), wanted.gpus)


@dataclass
class RayMachine:
    """Whichever node Ray finds room on. `name`, `node_id` and `gpu_uuids` tell of it once Python runs."""

    cluster: Cluster
    needs: Needs
    patience: float  # seconds for an autoscaler to add a node, while none is large enough
    on_wait: Callable[[str], None]
    name: str = "the Ray cluster"
    home: str = DEFAULT_HOME
    node_id: str = ""
    gpu_uuids: list[str] = field(default_factory=list)

    async def run_python(self, code: str, *arguments: str) -> LocalStream:
        request = asdict(self.needs) | {"patience": self.patience}
        stream = await self.cluster.open_stream()
        try:
            with suppress(OSError):  # reading finds out why
                await stream.write(json.dumps(request | {"arguments": [code, *arguments]}).encode() + b"\n")
            while "waiting" in (answer := await _next_message(stream)):
                self.on_wait(answer["waiting"])
            if "refused" in answer:
                raise NoNodeFits(
                    f"{answer['refused']}, and none was added in {self.patience:g} s (ROUNDHOUSE_RAY_WAIT). "
                    "Lower cpus, mem, gpus or procs, or add a larger node."
                )
            if not answer:
                raise NodeError(f"Ray started no worker: {await stream.close()}")
        except BaseException:
            stream.abandon()  # which withdraws the request
            raise
        placed = answer["placed"]
        self.node_id = placed["node_id"][:8]
        self.gpu_uuids = placed["gpus"]
        self.name = f"{placed['host'][:200]} (ray {self.node_id})"
        return stream

    async def close(self) -> None:
        """An actor ends with its stream."""


async def _next_message(stream: LocalStream) -> dict[str, Any]:
    """Empty at the stream's end. Byte by byte, as what follows the line is not ours to read."""
    line = bytearray()
    while (byte := await stream.read(1)) not in (b"\n", b""):
        line += byte
    return json.loads(line) if byte else {}
