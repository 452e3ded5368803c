import asyncio
import base64
import shlex
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from weakref import WeakSet

import asyncssh

from scheduler_app.backends.machine import DEFAULT_HOME
from scheduler_app.backends.ssh.login import LOGIN_SECONDS, HostKeyChanged, HostKeys, KeyRefused, log_in
from scheduler_app.backends.ssh.pythons import find_python, shell_path
from scheduler_app.backends.ssh.route import Hop
from scheduler_app.backends.ssh.scripts import SCRIPT_SECONDS, run_script
from scheduler_app.backends.ssh.stream import SshStream
from scheduler_app.backends.tasks import finish_all
from scheduler_app.errors import NodeError

WINDOW = 16 << 20  # seven times the default's download speed at a 50 ms round trip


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
        self._streams: WeakSet[SshStream] = WeakSet()

    async def run_python(self, code: str, *arguments: str) -> SshStream:
        # Encoded, as csh and fish would each mangle quoted newlines or backslashes.
        program = f'exec(__import__("base64").b64decode("{base64.b64encode(code.encode()).decode()}"))'
        async with self._connection() as (connection, links):
            self._python = self._python or await find_python(connection, self.name, self._given_python)
            command = f"exec {shell_path(self._python)} {shlex.join(['-c', program, *arguments])}"
            async with asyncio.timeout(LOGIN_SECONDS):
                process: asyncssh.SSHClientProcess[bytes] = await connection.create_process(
                    command, encoding=None, window=WINDOW
                )
            stream = SshStream(process, links.pop_all().close)
        self._streams.add(stream)
        return stream

    async def run_script(self, script: str, seconds: float = SCRIPT_SECONDS) -> str:
        async with self._connection() as (connection, _):
            return await run_script(connection, self.name, script, seconds)

    async def close(self) -> None:
        await finish_all(stream.close() for stream in list(self._streams))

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
