"""Starts the worker program on any machine, sending it there once per version."""

import asyncio
import base64
import hashlib
import io
import logging
import os
import secrets
import zipfile
import zlib
from collections.abc import Awaitable, Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import scheduler_app
from scheduler_app.backends.machine import Machine
from scheduler_app.backends.terminal import Terminal
from scheduler_app.engine.machines import Facts
from scheduler_app.engine.ports import Stream
from scheduler_app.engine.sessions.link import Link, validated
from scheduler_app.errors import NodeError
from scheduler_app.protocol import messages
from scheduler_app.protocol.frames import ProtocolError

PACKAGE = Path(scheduler_app.__file__).parent
PROGRAM = (
    "roundhouse/__init__.py",
    "roundhouse/run.py",
    "scheduler_app/__init__.py",
    "scheduler_app/merging/*.py",
    "scheduler_app/protocol/*.py",
    "scheduler_app/worker/**/*.py",
)
SUPERVISOR = "scheduler_app.worker.node.supervisor"
LANE = "scheduler_app.worker.node.hub"
MAX_LOGIN_NOISE = 1 << 20
START_SECONDS = 120
logger = logging.getLogger(__name__)


@runtime_checkable
class Striping(Protocol):
    """A machine that can give a stream more lanes, as protocol/stripes.py describes."""

    def striped(self, main: Any, start_lane: Callable[[Any], Awaitable[Any]]) -> Stream: ...


async def start_worker(machine: Machine, module: str = SUPERVISOR) -> Stream:
    """A stream on which the `main` of that module of the worker program waits for its first frame."""
    hub = f"lanes-{secrets.token_hex(8)}"
    stream = await _load(machine, module, hub, machine.run_python)
    logger.debug("%s: the worker program has started.", machine.name)
    if isinstance(machine, Striping):
        return machine.striped(stream, partial(_load, machine, LANE, hub))
    return stream


async def _load(
    machine: Machine, module: str, hub: str, run_python: Callable[..., Awaitable[Stream]]
) -> Stream:
    program = _program()
    digest = hashlib.sha256(program).hexdigest()
    marker = secrets.token_hex(8)
    stream = await run_python(_one_line("loader.py"), machine.home, digest, marker, module, hub)
    try:
        async with asyncio.timeout(START_SECONDS):
            if await _skip_past(stream, marker.encode()) == b"-":
                logger.debug("%s: sending the worker program, %s bytes.", machine.name, len(program))
                await stream.write(len(program).to_bytes(4, "little") + program)
    except (OSError, EOFError, ProtocolError) as error:
        raise await _failure(machine, stream, error) from None
    except BaseException:
        await stream.close()
        raise
    return stream


async def probe(machine: Machine) -> Facts:
    stream = await start_worker(machine)
    try:
        async with asyncio.timeout(START_SECONDS):
            await (link := Link(stream)).send(messages.Probe())
            reply = await link.receive()
        if not isinstance(reply, messages.Facts):
            raise ProtocolError(f"{type(reply).__name__} instead of its facts")
        return validated(Facts, reply.facts)
    except (OSError, EOFError, ProtocolError) as error:
        raise await _failure(machine, stream, error) from None
    finally:
        await stream.close()


async def start_terminal(machine: Machine, pid: int, term: str, size: os.terminal_size) -> Terminal:
    """A shell in the folder of the process `pid`."""
    marker = secrets.token_hex(8)
    stream = await machine.run_python(_one_line("terminal.py"), marker, str(pid), term, *map(str, size))
    try:
        async with asyncio.timeout(START_SECONDS):
            await _skip_past(stream, marker.encode(), step=1)
    except (OSError, EOFError, ProtocolError) as error:
        raise await _failure(machine, stream, error) from None
    return Terminal(stream)


async def _skip_past(stream: Stream, marker: bytes, step: int = 1 << 16) -> bytes:
    """The byte after the marker. Whatever follows that within a `step` is lost."""
    seen = b""
    while not (answer := seen.partition(marker)[2]):
        if len(seen) > MAX_LOGIN_NOISE:
            raise ProtocolError("over 1 MiB of text at login")
        if not (chunk := await stream.read(step)):
            raise EOFError
        seen += chunk
    return answer[:1]


async def _failure(machine: Machine, stream: Stream, error: Exception) -> NodeError:
    ending = await stream.close()
    if isinstance(error, TimeoutError):
        ending = f"no answer in {START_SECONDS} s. Check that its login scripts wait for no input."
    elif isinstance(error, ProtocolError):
        ending = f"it sent {error}."
    return NodeError(
        f"The worker did not start on {machine.name}: {ending or 'Python ended without a word.'}"
    )


@cache
def _program() -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(path for pattern in PROGRAM for path in PACKAGE.parent.glob(pattern)):
            member = zipfile.ZipInfo(path.relative_to(PACKAGE.parent).as_posix())
            archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@cache
def _one_line(name: str) -> str:
    """One line without quotes of the kind that shells disagree about."""
    packed = base64.b64encode(zlib.compress((PACKAGE / "worker" / "boot" / name).read_bytes())).decode()
    return f'import base64, zlib; exec(zlib.decompress(base64.b64decode("{packed}")))'
