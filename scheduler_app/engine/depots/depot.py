"""The coordinator's connections to one depot. Its machine is a stranger, so all that it says is checked."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import aclosing, asynccontextmanager, suppress
from itertools import count
from secrets import token_hex
from typing import Any, NoReturn, TypeVar, cast
from weakref import finalize

from scheduler_app.engine.attempt import Attempt
from scheduler_app.engine.policy import timeouts_of
from scheduler_app.engine.ports import Detachable, Placement, Stream
from scheduler_app.engine.records.account import Payload
from scheduler_app.engine.sessions.deadlines import DETACHED_SHARE
from scheduler_app.engine.sessions.link import Link, validated
from scheduler_app.engine.sessions.post import NotToBeHad
from scheduler_app.engine.sessions.reconnecting import RETRY_SECONDS, ReconnectingStream
from scheduler_app.engine.sessions.session import PING_SECONDS, Sessions
from scheduler_app.engine.tasks import Tasks, alongside
from scheduler_app.errors import NodeError, RoundhouseError
from scheduler_app.merging.versions import Parcel
from scheduler_app.protocol import depot_messages as d
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.frames import Bytes, ProtocolError
from scheduler_app.worker.depot import door

MISSED_SECONDS = 5.0  # without its link, while other machines have theirs
CHUNKS_AHEAD = 8
TRIES = 3  # of one chunk, while the depot itself answers
Result = TypeVar("Result")
logger = logging.getLogger(__name__)
_numbers = count(1)


class DepotLost(RoundhouseError):
    pass


class Depot:
    def __init__(self, attempt: Attempt, sessions: Sessions, placement: Placement) -> None:
        assert placement.connect and placement.find_address
        self.attempt = attempt
        self.sessions = sessions
        self.placement = placement
        self.node = placement.node
        self.number = next(_numbers)
        self.seat = f"{placement.seat}-depot"
        self.timeouts = timeouts_of(attempt.assignment)
        self.memory = 0
        self.lost = asyncio.Event()
        self.problem = ""  # why it is lost
        self._connect = placement.connect
        self._find_address = placement.find_address
        self._address: m.Address | None = None
        self._key = ""
        self._stream: ReconnectingStream | None = None
        self._tasks = Tasks[None]()
        self._mail: asyncio.Queue[m.ToWorker] = asyncio.Queue()
        self._ids = count(d.OPENING + 1)
        self._answers: dict[int, asyncio.Future[dict[str, Any] | None]] = {}  # None once it is lost
        self._forgotten: deque[str] = deque()

    async def open(self, python: str, *, is_likely: bool) -> None:
        """Raises DepotLost."""
        assignment = self.attempt.assignment
        run, lasts = assignment.folder.name, self.timeouts.orphan
        opening = d.OpenDepot(run, assignment.attempt, self.seat, python, lasts, is_likely)
        try:
            first = cast(Detachable, await self._connect())
            self._stream = ReconnectingStream(first, self._connect, opening, lambda: None)
            address = await self._find_address()
        except NodeError as error:
            self.lose(error.public or str(error))
            raise DepotLost from None
        link = Link(self._stream, self._take_notice)
        for work in (self._listen(link), self._keep_sending(link), self._watch(link, self._stream)):
            self._tasks.start(work)
        answer = self._answers[d.OPENING] = asyncio.get_running_loop().create_future()
        self.tell(opening)
        opened = await self.read(answer, d.Opened, seconds=self.timeouts.link)
        self.memory = opened.memory
        if not opened.key:
            self.lose(opened.problem)
            raise DepotLost
        self._address = address
        self._key = opened.key

    def door_from(self, node: str) -> m.Door:
        address = None if node == self.node else self._address
        return m.Door(number=self.number, seat=self.seat, address=address, key=self._key)

    def lose(self, problem: str) -> None:
        if self.lost.is_set():
            return
        logger.debug("The depot on %s is given up: %s", self.node, problem)
        self.problem = problem
        self.lost.set()
        while self._answers:
            self._answers.popitem()[1].set_result(None)

    async def close(self) -> None:
        self.lose("it was closed")
        self._tasks.finish(None)
        await self._tasks.end_all()
        if self._stream:
            await self._stream.close()

    # Orders.

    def tell(self, order: m.ToWorker) -> None:
        self._mail.put_nowait(order)

    def ask(self, make: Callable[[int], d.Request]) -> asyncio.Future[dict[str, Any] | None]:
        """`make` is given the id. The order has its place among the others at once."""
        answer = asyncio.get_running_loop().create_future()
        if self.lost.is_set():
            answer.set_result(None)
            return answer
        order = make(next(self._ids))
        self._answers[order.id] = answer
        self.tell(order)
        return answer

    async def read(
        self, answer: asyncio.Future[dict[str, Any] | None], kind: type[Result], seconds: float | None = None
    ) -> Result:
        """Raises DepotLost."""
        try:
            async with asyncio.timeout(seconds or self.timeouts.setup):
                if (fields := await asyncio.shield(answer)) is not None:
                    return validated(kind, fields)
        except ProtocolError as error:
            self.lose(f"it sent {error}")
        except TimeoutError:
            self.lose("it stood still")
        raise DepotLost

    def new_parcel(self, size: int, prefix: str = "") -> Parcel:
        return self.adopt(Parcel(self.number, prefix + token_hex(12), size))

    def adopt(self, parcel: Parcel) -> Parcel:
        finalize(parcel, self._forgotten.append, parcel.name)
        return parcel

    # Parcels. These raise DepotLost, or NotToBeHad.

    async def download(
        self,
        parcel: Parcel,
        take: Callable[[AsyncIterator[bytes]], Awaitable[Result]],
        payload: Payload,
        start: int = 0,
    ) -> Result:
        """Gives `take` its bytes from `start` on."""

        async def chunks() -> AsyncGenerator[bytes]:
            skipped, to_skip = divmod(start, door.CHUNK)
            wanted = door.chunks_of(parcel.name, parcel.size)[skipped:]
            requests = (([door.request(f"get {name}")], door.SIZE_BYTES + size) for name, size in wanted)
            async with aclosing(self._through_door(requests)) as answers:
                async for answer in answers:
                    self.attempt.account.carried(payload, len(answer) - door.SIZE_BYTES)
                    yield answer[door.SIZE_BYTES + to_skip :]
                    to_skip = 0

        async def carry() -> Result:
            async with aclosing(chunks()) as arriving:
                return await take(arriving)

        return await self._while_there(carry())

    async def upload(self, parts: Iterable[Bytes], size: int) -> Parcel:
        parcel = self.new_parcel(size, door.INCOMING)
        chunks = zip(door.chunks_of(parcel.name, size), door.in_chunks(parts), strict=True)
        requests = (
            ([door.request(f"put {name} {size}"), data], len(door.DONE)) for (name, size), data in chunks
        )

        async def carry() -> None:
            async for _ in self._through_door(requests):
                pass

        await self._while_there(carry())
        return parcel

    async def _while_there(self, work: Coroutine[Any, Any, Result]) -> Result:
        async def give_up() -> NoReturn:
            await self.lost.wait()
            raise DepotLost

        return await alongside(work, give_up())

    async def _through_door(self, requests: Iterable[tuple[list[bytes], int]]) -> AsyncGenerator[bytes]:
        """Each request has its bytes and the size of its answer. After a cut it goes on where it was."""
        coming = iter(requests)
        unanswered: deque[tuple[list[bytes], int]] = deque()
        failures = 0
        while failures < TRIES:
            with suppress(NodeError, EOFError, OSError, ProtocolError):
                async with self._door() as stream:
                    asked = 0
                    while True:
                        while len(unanswered) < CHUNKS_AHEAD and (request := next(coming, None)):
                            unanswered.append(request)
                        if not unanswered:
                            return
                        for parts, _ in list(unanswered)[asked:]:
                            await self._write(stream, parts)
                        answer = await self._read_exactly(stream, unanswered[0][1])
                        unanswered.popleft()
                        asked, failures = len(unanswered), 0
                        self.attempt.account.carried("messages", len(answer))
                        yield answer
            await asyncio.sleep(RETRY_SECONDS * (1 + failures))
            failures += bool(self._stream and self._stream.is_attached)
        raise NotToBeHad

    @asynccontextmanager
    async def _door(self) -> AsyncIterator[Stream]:
        stream = await self._connect()
        try:
            await stream.write(d.EnterDepot(self.seat).frame())
            if await self._read_exactly(stream, len(door.GREETING)) != door.GREETING:
                raise ProtocolError("no greeting")
            yield stream
        except BaseException:
            stream.cut()  # or the rest of what was asked for would still come
            raise
        finally:
            await stream.close()

    async def _write(self, stream: Stream, parts: list[bytes]) -> None:
        for part in parts:
            await stream.write(part)
            self.attempt.account.carried("messages", len(part))

    async def _read_exactly(self, stream: Stream, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            async with asyncio.timeout(self.timeouts.link):
                if not (more := await stream.read(size - len(data))):
                    raise EOFError
            data += more
        return bytes(data)

    # Its own stream.

    async def _keep_sending(self, link: Link) -> NoReturn:
        while True:
            await link.send(await self._mail.get())

    async def _listen(self, link: Link) -> None:
        try:
            while True:
                message = await link.receive()
                if not isinstance(message, d.Answer):
                    raise ProtocolError(type(message).__name__)
                if answer := self._answers.pop(message.id, None):
                    answer.set_result(message.fields)
        except ProtocolError as error:
            self.lose(f"it sent {error}")
        except EOFError:
            last_lines = m.storable(await link.stream.close()).splitlines()
            self.lose(last_lines[-1][:300] if last_lines else "its process ended")

    def _take_notice(self, notice: m.Notice) -> None:
        if isinstance(notice, m.Alive) and self._stream:
            self._stream.backlog.confirm(notice.received)

    async def _watch(self, link: Link, stream: ReconnectingStream) -> NoReturn:
        patience = self.timeouts.link * DETACHED_SHARE
        silent_for = detached_for = missed_for = 0.0
        while True:
            bytes_before = link.bytes_read
            await asyncio.sleep(PING_SECONDS)
            if stream.is_attached:
                detached_for = missed_for = 0.0
                silent_for = 0.0 if link.bytes_read > bytes_before else silent_for + PING_SECONDS
                self._keep_up(link)
                if silent_for > patience:
                    silent_for = 0.0
                    stream.cut()
                continue
            detached_for += PING_SECONDS
            # After an outage on our side it is waited for as the workers are.
            is_missed = any(not session.deadlines.detached_for for session in self.sessions.live)
            missed_for = missed_for + PING_SECONDS if is_missed else 0.0
            longest = patience if self.attempt.tasks.are_over else self.timeouts.orphan
            if missed_for > min(MISSED_SECONDS, patience) or detached_for > longest:
                self.lose("its connection was cut, and could not be made again")

    def _keep_up(self, link: Link) -> None:
        self.tell(m.Ping(link.bytes_read))
        if forgotten := [self._forgotten.popleft() for _ in range(len(self._forgotten))]:
            self.tell(d.Forget(forgotten, []))
