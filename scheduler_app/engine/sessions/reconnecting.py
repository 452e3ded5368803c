"""The coordinator's end of a stream that outlives its connections. worker/node/relay.py has the theory."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from scheduler_app.engine.ports import Detachable, Stream
from scheduler_app.engine.sessions.link import Link
from scheduler_app.errors import NodeError
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.backlog import Backlog
from scheduler_app.protocol.depot_messages import OpenDepot

RETRY_SECONDS = 0.25
DISMISS_SECONDS = 60.0  # for a worker to save its optimizer's state
Connect = Callable[[], Awaitable[Detachable]]
logger = logging.getLogger(__name__)


class ReconnectingStream:
    def __init__(
        self, first: Detachable, connect: Connect, setup: m.Setup | OpenDepot, on_return: Callable[[], None]
    ) -> None:
        self._stream = first
        self._connect = connect
        self._setup = setup
        self._on_return = on_return
        self._attached = asyncio.Event()
        self._attached.set()
        self.backlog = Backlog()  # nothing changes its bytes before the worker has answered
        self._received = 0
        self._sending = asyncio.Lock()
        self._catching_up: asyncio.Task[None] | None = None

    @property
    def is_attached(self) -> bool:
        return self._attached.is_set()

    async def read(self, limit: int) -> bytes:
        """Tries to reconnect for as long as it is left to."""
        while not (data := await self._stream.read(limit)):
            if not (self._stream.was_cut and await self._reconnect()):
                return b""
        self._received += len(data)
        return data

    async def write(self, data: bytes | memoryview) -> None:
        while True:
            await self._attached.wait()
            async with self._sending:
                if self.is_attached:
                    self.backlog.add(data)
                    with suppress(OSError):  # the reader finds out why
                        await self._stream.write(data)
                    return

    def cut(self) -> None:
        """Leaves the worker running. A reader reconnects."""
        self._stream.cut()

    async def dismiss(self) -> None:
        """Ends the worker, which first keeps its optimizer's state."""
        if self.is_attached:
            await dismiss(self._connect, m.Dismiss(self._setup.run, self._setup.seat, keeps_state=True))

    async def close(self) -> str:
        if self._catching_up:
            self._catching_up.cancel()
        return await self._stream.close()

    async def _reconnect(self) -> bool:
        """False if the node answers, and the worker is no longer there."""
        self._attached.clear()
        await self._stream.close()
        while True:
            stream = None
            try:
                stream = await self._connect()
                link = Link(stream)
                await link.send(
                    m.Attach(self._setup.run, self._setup.seat, self._setup.attempt, self._received)
                )
                reply = await link.receive()
                break
            except (NodeError, EOFError) as error:
                logger.debug("%s: not reattached: %r", self._setup.run, error)
            except BaseException:
                if stream:
                    stream.cut()
                raise
            if stream:
                stream.cut()
            await asyncio.sleep(RETRY_SECONDS)
        self._stream = stream
        if not isinstance(reply, m.Attached) or reply.received is None:
            return False
        self.backlog.check(reply.received)
        # The worker may be unable to read until we do, so this must not hold up the reader.
        self._catching_up = asyncio.create_task(self._catch_up(stream, reply.received), name="catch-up")
        self._on_return()
        return True

    async def _catch_up(self, stream: Detachable, received: int) -> None:
        async with self._sending:
            with suppress(OSError):
                for part in self.backlog.after(received):
                    await stream.write(part)
                if stream is self._stream and not stream.was_cut:
                    self._attached.set()


async def dismiss(connect: Callable[[], Awaitable[Stream]], request: m.Dismiss) -> None:
    """A worker that cannot be reached ends by itself, after orphan-timeout."""
    with suppress(NodeError, TimeoutError):
        async with asyncio.timeout(DISMISS_SECONDS):
            stream = await connect()
            try:
                await Link(stream).send(request)
                await stream.read(1)
            finally:
                await stream.close()
