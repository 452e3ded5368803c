"""The coordinator's end of one worker's stream: sending, receiving, and noticing that it is lost."""

import asyncio
import re
import signal
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from scheduler_app.engine import messages
from scheduler_app.engine.clock import AwakeClock
from scheduler_app.engine.machines import storable
from scheduler_app.engine.masking import Masker
from scheduler_app.engine.ports import Stream
from scheduler_app.engine.reading import read_exactly, read_header, read_some
from scheduler_app.engine.roster import Lost
from scheduler_app.wire import frames
from scheduler_app.wire.frames import Bytes, ProtocolError

PING_SECONDS = 0.5
WATCH_SECONDS = 0.1
Aside = messages.Printed | messages.Status | messages.Caution | messages.Sample


@dataclass(frozen=True)
class Limit:
    """Drops a worker `seconds` after `since`, or without that, after its last sign of progress."""

    seconds: float
    reason: str
    message: str
    since: float | None = None


class Link:
    def __init__(
        self,
        stream: Stream,
        clock: AwakeClock,
        *,
        link_timeout: float,
        secrets: Iterable[str],
        on_aside: Callable[[Aside], None],
        on_loss: Callable[[Lost], None],
    ) -> None:
        self.stream, self.clock, self.link_timeout = stream, clock, link_timeout
        self.masker, self.on_aside, self.on_loss = Masker(secrets), on_aside, on_loss
        self.loss: Lost | None = None
        self.gone = asyncio.Event()
        self.tail = ""  # the end of what it printed
        self._inbox: asyncio.Queue[messages.Reply | bytes] = asyncio.Queue(maxsize=2)
        self._unread = memoryview(b"")
        self._writing = asyncio.Lock()
        self._listening_since: float | None = None
        self._progress_at = clock.now()
        self._scope: asyncio.Timeout | None = None
        self._limits: tuple[Limit, ...] = ()
        self._tasks: list[asyncio.Task[None]] = []

    def open(self, **setup: Any) -> None:
        """Sends the first frame, which must come before any ping."""
        first = frames.message_frame("setup", **setup, link_timeout=self.link_timeout)
        self._tasks = [
            asyncio.create_task(work, name="link")
            for work in (self._listen(), self._ping(first), self._watch())
        ]

    async def close(self) -> None:
        self.loss = self.loss or Lost("closed", "the run ended")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.stream.close()

    @asynccontextmanager
    async def exchange(self, *limits: Limit) -> AsyncIterator[None]:
        """Encloses a request and its replies. Raises Lost as soon as the worker is, whatever it waits for."""
        if self.loss:
            raise self.loss
        self._progress_at, self._limits = self.clock.now(), limits
        try:
            async with asyncio.timeout(None) as self._scope:
                yield
        except ProtocolError as error:
            self._scope = None
            raise self.drop(Lost("protocol", f"sent {error}")) from None
        except TimeoutError:
            if not self.loss:
                raise
            raise self.loss from None
        finally:
            self._scope, self._limits = None, ()

    def drop(self, loss: Lost) -> Lost:
        if not self.loss:
            self._print(self.masker.flush())
            self.loss = loss
            if self._scope:
                self._scope.reschedule(0)
            self.gone.set()
            self.on_loss(loss)
        return self.loss

    async def send(self, type: str, data: Iterable[Bytes] = (), **fields: Any) -> None:
        await self._write(frames.message_frame(type, **fields))
        for header, body in frames.data_frames(data):
            await self._write(header, body)
            self._progress_at = self.clock.now()

    async def receive(self) -> messages.Reply:
        reply = self._unread or await self._inbox.get()
        if isinstance(reply, bytes | memoryview):
            raise ProtocolError("more data than it announced")
        return reply

    async def data(self, size: int) -> AsyncIterator[memoryview]:
        while size:
            if not self._unread:
                if not isinstance(chunk := await self._inbox.get(), bytes):
                    raise ProtocolError("less data than it announced")
                self._unread = memoryview(chunk)
            part, self._unread = self._unread[:size], self._unread[size:]
            size -= len(part)
            self._progress_at = self.clock.now()
            yield part

    @property
    def last_line(self) -> str:
        return re.split(r"[\r\n]", self.tail.rstrip())[-1][-200:]

    async def _write(self, *parts: Bytes) -> None:
        async with self._writing:
            with suppress(OSError):  # _listen finds out why
                for part in parts:
                    await self.stream.write(memoryview(part))

    async def _read(self, limit: int) -> bytes:
        self._listening_since = self.clock.now()
        chunk = await self.stream.read(limit)
        self._listening_since = None
        return chunk

    async def _listen(self) -> None:
        try:
            while not self.loss:
                kind, length = await read_header(self._read)
                if kind == frames.MESSAGE:
                    await self._take(messages.parse(await read_exactly(self._read, length)))
                while kind == frames.DATA and length:
                    length -= len(chunk := await read_some(self._read, length))
                    await self._inbox.put(chunk)
                await asyncio.sleep(0)  # a node that floods us must not starve the others
        except ProtocolError as error:
            self.drop(Lost("protocol", f"sent {error}"))
        except EOFError:
            ending = self.masker.whole(storable(await self.stream.close()))
            self.drop(Lost("disconnected", ending or "its process or its connection ended"))

    async def _take(self, message: messages.Message) -> None:
        match message:
            case messages.Alive(type="progress"):
                self._progress_at = self.clock.now()
            case messages.Alive():
                pass
            case messages.Printed():
                self._print(self.masker.feed(message.text.encode()))
            case messages.Status() | messages.Caution():
                self.on_aside(message.model_copy(update={"text": self.masker.whole(message.text)}))
            case messages.Sample():
                self.on_aside(message)
            case messages.Error():
                reason = "job_error" if message.signature else "setup_failed"
                self.drop(Lost(reason, self.masker.whole(message.text), 1, message.signature))
            case messages.Exited():
                self.drop(Lost("died", _cause_of_death(message.code), message.code))
            case messages.Update() | messages.Evaluation() if self.masker.secrets:
                metrics = {self.masker.whole(name): value for name, value in message.metrics.items()}
                await self._inbox.put(message.model_copy(update={"metrics": metrics}))
            case _:
                await self._inbox.put(message)

    def _print(self, masked: bytes) -> None:
        if text := masked.decode(errors="replace"):
            self.tail = (self.tail + text[-2000:])[-2000:]
            self.on_aside(messages.Printed.model_construct(type="output", text=text))

    async def _ping(self, first: bytes) -> None:
        await self._write(first)
        while True:
            await asyncio.sleep(PING_SECONDS)
            await self._write(frames.message_frame("ping"))

    async def _watch(self) -> None:
        while not self.loss:
            await asyncio.sleep(WATCH_SECONDS)
            now = self.clock.now()
            if self._listening_since is not None and now - self._listening_since > self.link_timeout:
                self.drop(Lost("silent", f"not a byte from it for {self.link_timeout:g} s"))
            for limit in self._limits:
                if now - (self._progress_at if limit.since is None else limit.since) > limit.seconds:
                    self.drop(Lost(limit.reason, limit.message))


def _cause_of_death(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hints: dict[int, str] = {
        signal.SIGKILL: " (often for lack of memory)",
        signal.SIGSEGV: " (a segmentation fault)",
    }
    return f"killed by signal {-code}{hints.get(-code, '')}"
