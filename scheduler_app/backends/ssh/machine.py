import asyncio
import base64
import logging
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import cast
from weakref import WeakSet

import asyncssh

from scheduler_app.backends.machine import DEFAULT_HOME
from scheduler_app.backends.ssh.login import LOGIN_SECONDS, HostKeyChanged, HostKeys, KeyRefused, log_in
from scheduler_app.backends.ssh.pythons import find_python, shell_path
from scheduler_app.backends.ssh.route import Hop
from scheduler_app.backends.ssh.scripts import SCRIPT_SECONDS, run_script
from scheduler_app.backends.ssh.stream import SshStream, TimedProcess
from scheduler_app.backends.ssh.striped import StripedStream, UseLane
from scheduler_app.backends.tasks import finish_all
from scheduler_app.errors import NodeError

WINDOW = 16 << 20  # seven times the default's download speed at a 50 ms round trip
LANE_WINDOW = 4 << 20
MORE_CONNECTIONS = 4  # for the lanes of a stream, which also has some on its own connection
LANES_PER_CONNECTION = 2
StartLane = Callable[[Callable[..., Awaitable[SshStream]]], Awaitable[SshStream]]
logger = logging.getLogger(__name__)


class SshMachine:
    """Gives each process its own connection, so that none can stall or drop another, sshd's limit of
    ten sessions does not apply, and there is never a stale connection to notice."""

    def __init__(
        self,
        name: str,
        route: Callable[[], list[Hop]],
        host_keys: HostKeys,
        *,
        python: str = "",
        home: str = "",
        link_timeout: float = 60.0,
    ) -> None:
        self.name = name
        self.home = home or DEFAULT_HOME
        self._route = route
        self._host_keys = host_keys
        self._link_timeout = link_timeout
        self._given_python = python
        self._python = ""
        self._streams: WeakSet[SshStream | StripedStream] = WeakSet()

    async def run_python(self, code: str, *arguments: str) -> SshStream:
        async with self._connection() as (connection, links):
            must_search = not self._python
            if must_search:
                self._python = await find_python(connection, self.name, self._given_python)
            try:
                process = await self._start(connection, WINDOW, code, *arguments)
            except asyncssh.ChannelOpenError:
                if not must_search:
                    raise
                links.close()  # with MaxSessions 1, the search has used this connection up
                return await self.run_python(code, *arguments)
            stream = SshStream(connection, process, links.pop_all().close)
        self._streams.add(stream)
        return stream

    def striped(self, main: SshStream, start_lane: StartLane) -> StripedStream:
        """Takes the place of `main`. `start_lane` is given a function like `run_python`."""
        stream = StripedStream(main, partial(self._open_lanes, main.connection, start_lane))
        self._streams.discard(main)
        self._streams.add(stream)
        return stream

    async def run_script(self, script: str, seconds: float = SCRIPT_SECONDS) -> str:
        async with self._connection() as (connection, _):
            return await run_script(connection, self.name, script, seconds)

    async def close(self) -> None:
        await finish_all(stream.close() for stream in list(self._streams))

    async def _start(
        self, connection: asyncssh.SSHClientConnection, window: int, code: str, *arguments: str
    ) -> TimedProcess:
        # Encoded, as csh and fish would each mangle quoted newlines or backslashes.
        program = f'exec(__import__("base64").b64decode("{base64.b64encode(code.encode()).decode()}"))'
        command = f"exec {shell_path(self._python)} {shlex.join(['-c', program, *arguments])}"
        async with asyncio.timeout(LOGIN_SECONDS):
            _, process = await connection.create_session(TimedProcess, command, encoding=None, window=window)
        return cast(TimedProcess, process)

    async def _open_lanes(
        self, own: asyncssh.SSHClientConnection, start_lane: StartLane, use: UseLane
    ) -> None:
        """A server may refuse any session or login. The stream makes do with the lanes that it gets."""

        async def run_python(connection: asyncssh.SSHClientConnection, *command: str) -> SshStream:
            process = await self._start(connection, LANE_WINDOW, *command)
            return SshStream(connection, process, process.close)

        async def keep_lane(connection: asyncssh.SSHClientConnection) -> None:
            try:
                lane = await start_lane(partial(run_python, connection))
            except (NodeError, OSError, asyncssh.Error) as error:
                logger.debug("%s: no session for a lane: %r", self.name, error)
            else:
                await use(lane)

        async def keep_lanes(connection: asyncssh.SSHClientConnection) -> None:
            await finish_all(keep_lane(connection) for _ in range(LANES_PER_CONNECTION))

        async def keep_connection() -> None:
            try:
                async with self._connection() as (connection, _):
                    await keep_lanes(connection)
            except NodeError as error:
                logger.debug("%s: no login for more lanes: %s", self.name, error)

        logger.debug("%s: a stream fills its channel, and gets more lanes.", self.name)
        await finish_all([keep_lanes(own), *(keep_connection() for _ in range(MORE_CONNECTIONS))])

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[tuple[asyncssh.SSHClientConnection, ExitStack]]:
        with ExitStack() as links:
            connection = None
            try:
                for hop in await asyncio.to_thread(self._route):
                    connection = await log_in(hop, connection, self._host_keys, self._link_timeout)
                    links.callback(connection.abort)
            except NodeError as error:
                raise self._failed_login(error) from None
            assert connection
            try:
                yield connection, links
            except (OSError, asyncssh.Error) as error:
                cause = str(error) or "no answer"
                raise NodeError(f"{self.name} let us log in, but started no command: {cause}.") from None

    def _failed_login(self, error: NodeError) -> NodeError:
        check = f"nodes check {shlex.quote(self.name)}"
        cause = f"it cannot be reached. `{check}` says more."
        if isinstance(error, KeyRefused):
            cause = f"it refuses our keys. Put one of them in its authorized_keys. `{check}` says more."
        if isinstance(error, HostKeyChanged):
            fix = (
                f"If the machine was reinstalled, run `{check} --forget-host-key`; "
                "otherwise someone may be posing as it."
            )
            cause = f"its host key has changed. {fix}"
            error = HostKeyChanged(f"{error} {fix}")
        error.public = f"No login to {self.name}: {cause}"
        return error
