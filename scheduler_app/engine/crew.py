"""Keeps a worker alive for every rank, and tells the round loop who is ready."""

import asyncio
from contextlib import suppress

from scheduler_app.engine.assignment import Assignment
from scheduler_app.engine.clock import AwakeClock
from scheduler_app.engine.events import Kind
from scheduler_app.engine.member import Member
from scheduler_app.engine.ports import Placer, Recorder
from scheduler_app.engine.roster import Lost, Roster
from scheduler_app.engine.rounds import Cursor

MAX_WARNINGS = 100


class Crew:
    def __init__(self, assignment: Assignment, placer: Placer, recorder: Recorder, clock: AwakeClock) -> None:
        self.assignment, self.placer, self.recorder, self.clock = assignment, placer, recorder, clock
        self.settings = settings = assignment.settings
        self.roster = Roster(settings.nodes, min_nodes=settings.min_nodes, max_restarts=settings.max_restarts)
        self.cursors: dict[int, Cursor] = {}  # where each world rank's next process takes its iterable up
        self._all: dict[int, Member] = {}  # each rank's latest
        self._members: dict[int, Member] = {}  # those that have been ready
        self._starting: set[int] = set()
        self._building: dict[int, str] = {}
        self._changed = asyncio.Event()
        self._started = False
        self._warned: set[str] = set()

    @property
    def ready(self) -> list[Member]:
        return [member for _, member in sorted(self._members.items()) if member.alive]

    async def keep(self, rank: int) -> None:
        """Starts the rank again and again. Raises RunFailed when the run cannot go on."""
        while True:
            loss = await self._serve(rank)
            delay = self.roster.lost(rank, loss, excused=self._is_excused(loss), urgent=self._is_short())
            self._changed.set()
            if verdict := self.roster.verdict():
                raise verdict
            if delay is None:
                failures = self.roster.failures[rank]
                self.warn(f"Worker {rank} is given up after {failures} failures in a row (max-restarts).")
            await asyncio.gather(self._all[rank].close(), asyncio.sleep(delay or 0))
            if delay is None:
                return

    async def dismiss_all(self, state: str) -> None:
        members = list(self._all.values())
        for member in members:
            member.record.ended(state, exit_code=0 if state == "FINISHED" else None)
        await asyncio.gather(*(member.close() for member in members))

    async def assemble(self) -> list[Member]:
        """The first workers: all that do not fail, or those ready `node_wait` after there were enough."""
        await self.at_least(self.settings.min_nodes)
        deadline = self.clock.now() + self.assignment.node_wait

        def stragglers() -> set[int]:
            return set(range(self.settings.nodes)) - self._members.keys() - self.roster.losses.keys()

        while stragglers() and self.clock.now() < deadline:
            await self._change()
        for rank in sorted(stragglers()):
            self.warn(
                f"Worker {rank} is not ready after {self.assignment.node_wait:g} s more. It may join later."
            )
        self._started = True
        self.recorder.state("RUNNING")
        return await self.at_least(self.settings.min_nodes)

    async def at_least(self, count: int) -> list[Member]:
        """Waits for that many workers, until `node_wait` after the last one was being set up."""
        if len(self.ready) >= count:
            return self.ready
        wait = self.assignment.node_wait
        deadline = self.clock.now() + wait
        if self._started:
            self.recorder.state(
                "RUNNING", f"Waiting up to {wait:g} s for workers: {len(self.ready)} of {count}."
            )
        while len(self.ready) < count and self.clock.now() < deadline:
            if self._starting:
                deadline = self.clock.now() + wait
            await self._change()
        if len(self.ready) < count:
            raise self.roster.too_few(f"Workers after waiting {wait:g} s: {len(self.ready)}")
        if self._started:
            self.recorder.state("RUNNING")
        return self.ready

    def warn(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(text)
            self.recorder.event(Kind.NOTE, text=text, warning=True)

    async def _serve(self, rank: int) -> Lost:
        is_first = rank == 0 and rank not in self._all and not self.assignment.checkpoints
        member = self._all[rank] = Member(
            rank,
            self.assignment,
            self.recorder,
            self.clock,
            on_status=lambda state, text: self._show_status(rank, state, text),
            on_warning=self.warn,
        )
        # One that could not be reached last time is only being tried, and does not prolong a wait.
        if rank not in self.roster.losses or self.roster.losses[rank].reason != "unreachable":
            self._starting.add(rank)
        try:
            await member.start(self.placer, measures=is_first, cursors=self.cursors)
        except Lost as loss:
            return loss
        finally:
            self._starting.discard(rank)
            self._building.pop(rank, None)
        self._members[rank] = member
        self._changed.set()
        await member.link.gone.wait()
        assert member.link.loss
        return member.link.loss

    def _is_excused(self, loss: Lost) -> bool:
        """Restarts are not used up by our own sleep, nor on a node that is away and may come back."""
        now, woke_at = self.clock.now(), self.clock.woke_at
        if woke_at is not None and now - woke_at < self.assignment.link_timeout:
            return loss.reason in ("disconnected", "silent", "unreachable")
        return loss.reason == "unreachable" and (self._started or bool(self.assignment.checkpoints))

    def _is_short(self) -> bool:
        return len(self.ready) < self.settings.min_nodes

    def _show_status(self, rank: int, state: str, text: str) -> None:
        self._starting.add(rank)
        if state == "BUILDING":
            self._building[rank] = text
        else:
            self._building.pop(rank, None)
        if self._started:
            return
        if self._building:
            self.recorder.state("BUILDING", self._building[min(self._building)])
        else:
            self.recorder.state("STARTING")

    async def _change(self) -> None:
        self._changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(0.25):
                await self._changed.wait()
