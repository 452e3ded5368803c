"""One start of one rank, from placing it until it is lost or the run ends."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from scheduler_app.engine import messages
from scheduler_app.engine.assignment import Assignment
from scheduler_app.engine.clock import AwakeClock
from scheduler_app.engine.events import Kind
from scheduler_app.engine.link import Aside, Limit, Link
from scheduler_app.engine.ports import Placement, Placer, Recorder
from scheduler_app.engine.roster import Lost
from scheduler_app.engine.rounds import Cursor, stray
from scheduler_app.errors import NodeError
from scheduler_app.wire.frames import CHUNK, ProtocolError

MAX_STRAY_UPDATES = 4
MAX_STATUSES = 10  # from a node; each becomes an event
Expected = TypeVar("Expected", bound=messages.Reply)


class Member:
    link: Link
    ready: messages.Ready

    def __init__(
        self,
        rank: int,
        assignment: Assignment,
        recorder: Recorder,
        clock: AwakeClock,
        *,
        on_status: Callable[[str, str], None],
        on_warning: Callable[[str], None],
    ) -> None:
        self.rank, self.assignment, self.recorder, self.clock = rank, assignment, recorder, clock
        self.on_status, self.on_warning = on_status, on_warning
        processes = assignment.settings.processes
        self.world_ranks = range(rank * processes, (rank + 1) * processes)
        self.record = recorder.worker(rank)
        self.linked = False
        self._statuses = 0
        self.had_status = False  # work was done for it, such as renting, so retrying is not free
        self.version: int | None = None  # the rounds merged into the base weights that it holds
        self.verdict = "none"  # on its last update; it hears this with its next round
        self.answered = ""  # the ticket of that update
        self.largest_update = 0
        self.steps_per_second: float | None = None
        self.activity: tuple[Kind, int | None, float] = (Kind.DEPLOY, None, time.time())  # kind, round, start

    @property
    def alive(self) -> bool:
        return self.linked and not self.link.loss

    def own(self, cursors: dict[int, Cursor]) -> list[Cursor]:
        return [cursors.get(rank, (0, 0)) for rank in self.world_ranks]

    def doing(self, kind: Kind, round: int | None = None) -> None:
        """Names the span that its loss would cut short."""
        self.activity = (kind, round, time.time())

    def setup_limit(self, doing: str) -> Limit:
        seconds = self.assignment.settings.setup_timeout
        return Limit(seconds, "setup_timeout", f"still {doing} after {seconds:g} s (setup-timeout)")

    async def start(self, placer: Placer, *, measures: bool, cursors: dict[int, Cursor]) -> None:
        """Raises Lost. One worker of a run `measures` what find-max-batch and profile ask for."""
        limit = self.setup_limit("building or loading")
        try:
            async with asyncio.timeout(limit.seconds):
                placement = await placer.place(self.rank, lambda text: self._status("BUILDING", text))
        except (NodeError, TimeoutError) as error:
            loss = Lost(
                "unfit" if self.had_status else "unreachable",
                str(error) or f"no machine after {limit.seconds:g} s (setup-timeout)",
            )
            self._lost(loss)
            raise loss from None
        self.record.placed(placement)
        self._open(placement, measures=measures, cursors=self.own(cursors))

        sent = 0
        async with self.link.exchange(limit):
            files = {
                path.name: path for path in (self.assignment.bundle, self.assignment.starting_weights) if path
            }
            while isinstance(reply := await self.link.receive(), messages.Need) and reply.digest in files:
                sent += await self._send_file(files.pop(reply.digest))
            if not isinstance(reply, messages.Ready):
                raise ProtocolError(f"{reply.type} before it was ready")
        self.ready = reply
        self.record.ready(reply.pids, reply.environment)
        self.recorder.event(
            Kind.DEPLOY,
            rank=self.rank,
            duration=time.time() - self.activity[2],
            bytes=sent,
            node=placement.node,
            device=reply.environment.device,
        )
        self.doing(Kind.LOST)

    async def expect(self, kind: type[Expected], ticket: str | None = None) -> Expected:
        """The next reply, after rejecting any update that does not carry `ticket`."""
        for _stray in range(MAX_STRAY_UPDATES):
            reply = await self.link.receive()
            if not isinstance(reply, messages.Update) or not (
                why := stray(reply.ticket, ticket, self.answered)
            ):
                if not isinstance(reply, kind):
                    raise ProtocolError(f"{reply.type} when it was asked for something else")
                return reply
            if reply.size > self.largest_update:
                raise ProtocolError("a stale and misshapen update")
            async for _ in self.link.data(reply.size):
                pass
            error = f"update rejected: {why}"
            self.recorder.event(
                Kind.PULL, round=self.activity[1], rank=self.rank, bytes=reply.size, error=error
            )
        raise ProtocolError("one stale update after another")

    async def close(self) -> None:
        if self.linked:
            await self.link.close()

    def _open(self, placement: Placement, **role: object) -> None:
        job = self.assignment
        self.link = Link(
            placement.stream,
            self.clock,
            link_timeout=job.link_timeout,
            secrets=job.secrets.values(),
            on_aside=self._aside,
            on_loss=self._lost,
        )
        self.linked = True
        self.link.open(
            rank=self.rank,
            processes=len(self.world_ranks),
            **role,
            seat=placement.seat,
            gpus=placement.gpus,
            threads=placement.threads,
            settings=job.settings.model_dump(),
            secrets=job.secrets,
            init=job.starting_weights and job.starting_weights.name,
            job={
                "digest": job.bundle.name,
                "entry": job.entry,
                "cache": job.cache_name,
                "dependencies": job.outline.dependencies,
                "defaults": {each.name: each.default for each in job.outline.parameters if not each.required},
            },
        )

    async def _send_file(self, path: Path) -> int:
        size = path.stat().st_size
        with path.open("rb") as file:
            await self.link.send("file", iter(lambda: file.read(CHUNK), b""), size=size)
        return size

    def _aside(self, message: Aside) -> None:
        match message:
            case messages.Printed():
                self.record.printed(message.text)
            case messages.Sample():
                self.record.sampled(message.usage)
            case messages.Caution():
                self.on_warning(message.text)
            case messages.Status() if self.activity[0] == Kind.DEPLOY and self._statuses < MAX_STATUSES:
                self._statuses += 1
                self._status(message.state, message.text)

    def _status(self, state: str, text: str) -> None:
        self.had_status = True
        self.record.progressed(state, text)
        self.on_status(state, text)

    def _lost(self, loss: Lost) -> None:
        kind, round, began = self.activity
        cut_off = "update cut off: " if kind == Kind.PULL and loss.reason != "protocol" else ""
        self.recorder.event(
            kind,
            round=round,
            rank=self.rank,
            duration=None if kind == Kind.LOST else time.time() - began,
            error=cut_off + loss.headline,
            output=self.link.last_line if self.linked else "",
        )
        self.record.ended("FAILED", loss.reason, str(loss), loss.exit_code)
