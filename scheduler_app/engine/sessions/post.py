"""The coordinator's end of one worker's courier (worker/node/courier.py), for runs in which a node merges."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NoReturn, Protocol, TypeVar

from scheduler_app.engine.sessions.link import Link
from scheduler_app.engine.sessions.outbox import Outbox
from scheduler_app.engine.tasks import Changes, alongside
from scheduler_app.errors import RoundhouseError
from scheduler_app.merging.versions import Parcel
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.checksum import CHECKSUM_BYTES
from scheduler_app.protocol.depot_messages import Errand
from scheduler_app.protocol.frames import Bytes, ProtocolError

Result = TypeVar("Result")
_senders = count()
_tickets = count()


class NotToBeHad(RoundhouseError):
    """What was waited for went with its worker, or with its depot."""


@dataclass(frozen=True)
class Posting:
    """The data of a worker's message."""

    post: "Post"
    parcel: Parcel


class MergingElsewhere(Protocol):
    """What a session needs of engine/depots."""

    def route(self, post: "Post") -> None: ...

    async def take_update(self, posting: Posting, fragments: list[int], buffers: list[int]) -> float: ...

    async def take_state(
        self, posting: Posting, kept: m.Kept, name: str, *, at_once: bool, only_extends: bool
    ) -> bool:
        """Whether it is here, for a latecomer."""

    async def exact_bytes_again(self) -> Sequence[Bytes | Parcel]: ...

    def note_cut_off(self, rank: int, notice: m.CutOff) -> None: ...

    @property
    def seconds_between_checkpoints(self) -> float: ...


class Post:
    def __init__(self, rank: int, outbox: Outbox, on_missed: Callable[[m.ToWorker], None]) -> None:
        """`on_missed` gets a message whose exact weights were lost with their depot."""
        self.rank = rank
        self.outbox = outbox
        self.on_missed = on_missed
        self.sender = next(_senders)  # a rank's next session has another
        self.node = ""
        self.is_routed = False
        self.is_over = False
        self.bytes_carried = 0
        self.changes = Changes()
        self._mail: asyncio.Queue[m.ToWorker] = asyncio.Queue()
        self._fetching: deque[tuple[m.ToWorker, Parcel]] = deque()
        self._reposting: dict[str, bool] = {}  # whether each may still come
        self._trials: dict[int, str | None] = {}  # by depot: the problem, "" for none, None until it is known
        self._errands: dict[int, str | None] = {}  # the same, by ticket
        self._depositing: set[str] = set()  # a script's states that are not yet whole in the depot
        self._has_echoed = False
        self._start: tuple[int, asyncio.Future[Parcel]] | None = None  # its size, and what waits for it

    def end(self) -> None:
        self.is_over = True
        self._fetching.clear()
        self.changes.note()

    # To the courier.

    def send(self, message: m.ToWorker) -> None:
        """Ahead of all that waits in the outbox."""
        if isinstance(message, m.Route):
            self.is_routed = True
        if isinstance(message, m.Route) and not message.door:
            self._depositing.clear()
            self.changes.note()
        self._mail.put_nowait(message)

    async def keep_sending(self, link: Link) -> NoReturn:
        while True:
            await link.send(await self._mail.get())

    def fetch_for(self, message: m.ToWorker, parcel: Parcel) -> m.Fetch:
        self._fetching.append((message, parcel))
        self.bytes_carried += parcel.size
        return m.Fetch(message.as_fields(), parcel.depot or 0, parcel.name, parcel.size)

    async def echo(self, size: int) -> None:
        self._has_echoed = False
        self.send(m.Echo("." * size))
        await self.changes.until(lambda: self._has_echoed or self.is_over)

    async def try_door(self, door: m.Door, size: int) -> str:
        """Returns why it failed, or "". One that is lost meanwhile is no obstacle."""
        self._trials[door["number"]] = None
        self.send(m.TryDoor(door, size))
        await self.changes.until(lambda: self._trials[door["number"]] is not None or self.is_over)
        return self._trials.pop(door["number"]) or ""

    async def run_errand(self, make: Callable[[int], Errand]) -> str:
        """`make` is given the ticket. Returns why it failed, or "". Raises NotToBeHad."""
        ticket = next(_tickets)
        self._errands[ticket] = None
        self.send(make(ticket))
        await self.changes.until(lambda: self._errands[ticket] is not None or self.is_over)
        if (problem := self._errands.pop(ticket)) is None:
            raise NotToBeHad
        return problem

    async def ask_for_start(self, request: m.SendWeights | m.SendBase, size: int) -> Posting:
        """Raises NotToBeHad."""
        answer: asyncio.Future[Parcel] = asyncio.get_running_loop().create_future()
        self._start = size, answer
        self.outbox.put_first(request)
        return Posting(self, await self.while_there(answer))

    async def while_there(self, work: Awaitable[Result], *, reposting: str = "") -> Result:
        """Raises NotToBeHad if the session ends first, or if the worker no longer has that parcel."""

        async def wait() -> Result:
            return await work

        async def give_up() -> NoReturn:
            await self.changes.until(lambda: self.is_over or not self._reposting.get(reposting, True))
            raise NotToBeHad

        if reposting:
            self._reposting[reposting] = True
            self.send(m.Repost(reposting))
        try:
            main: Coroutine[Any, Any, Result] = wait()
            return await alongside(main, give_up())
        finally:
            self._reposting.pop(reposting, None)

    async def unless_cut_short(self, state: Parcel, work: Coroutine[Any, Any, Result]) -> Result:
        """Raises NotToBeHad if the session ends before that is whole in the depot."""

        async def give_up() -> NoReturn:
            await self.changes.until(lambda: self.is_over and state.name in self._depositing)
            raise NotToBeHad

        return await alongside(work, give_up())

    async def await_deposits(self) -> None:
        await self.changes.until(lambda: not self._depositing)

    # From it.

    async def receive(self, message: m.FromWorker, link: Link) -> Posting | None:
        """What stands for the data of that message, if it went to the depot."""
        size = _posted_size(message) if self.is_routed else 0
        if not size:
            return None
        posted = await link.receive()
        if not isinstance(posted, m.Posted):
            raise ProtocolError(f"{type(posted).__name__} in place of its data")
        self.bytes_carried += size
        if isinstance(message, m.Kept) and posted.depot is not None:
            self._depositing.add(posted.parcel)
        return Posting(self, Parcel(posted.depot, posted.parcel, size))

    def take_start(self, posting: Posting) -> None:
        if not self._start or self._start[0] != posting.parcel.size:
            raise ProtocolError("weights of the wrong size")
        (_, answer), self._start = self._start, None
        if not answer.done():
            answer.set_result(posting.parcel)

    def take_notice(self, notice: m.CourierNotice) -> None:
        match notice:
            case m.Fetched() if self._fetching:
                message, _ = self._fetching.popleft()
                if not (notice.has_come or isinstance(message, m.Base)):
                    self.on_missed(message)
            case m.Discarded() if notice.parcel in self._reposting:
                self._reposting[notice.parcel] = False
            case m.CutOff() if notice.depot in self._trials:
                self._trials[notice.depot] = notice.problem or "no answer"
            case m.TriedDoor() if notice.depot in self._trials:
                self._trials[notice.depot] = ""
            case m.ErrandDone() if notice.ticket in self._errands:
                self._errands[notice.ticket] = notice.problem
            case m.Deposited():
                self._depositing.discard(notice.parcel)
            case m.Echoed():
                self._has_echoed = True
        self.changes.note()


def _posted_size(message: m.FromWorker) -> int:
    match message:
        case m.Update():
            return message.size + CHECKSUM_BYTES
        case m.Kept():
            return sum(message.sizes)
        case m.Weights() if message.is_start:
            return message.size
    return 0
