"""One worker's part in one round: push, train, pull, and the checks on what comes back."""

import math
import time
from typing import Any

from scheduler_app.engine import messages
from scheduler_app.engine.broadcast import Broadcast
from scheduler_app.engine.events import Kind
from scheduler_app.engine.link import Limit
from scheduler_app.engine.member import Member
from scheduler_app.engine.merge import norm_of
from scheduler_app.engine.model import Snapshot, compute
from scheduler_app.engine.roster import Lost
from scheduler_app.engine.rounds import Round, Work, length
from scheduler_app.engine.spool import Spool
from scheduler_app.wire.frames import ProtocolError


class Turn:
    update: messages.Update

    def __init__(self, member: Member, round: Round, spool: Spool) -> None:
        self.member, self.round, self.spool = member, round, spool
        self.link, self.rank, self.settings = member.link, member.rank, member.assignment.settings
        self.pushed = self.pulled = 0
        self.train_seconds = self.transfer_seconds = self.norm = 0.0

    async def take(self, broadcast: Broadcast, before: Snapshot, *, evaluation_follows: bool) -> None:
        """Leaves the worker's answer, or its loss, with the round."""
        try:
            async with self.link.exchange(*self._limits()):
                await self._push(broadcast, evaluation_follows)
                await self._train(broadcast.digest)
                await self._pull()
        except Lost:
            self.round.lose(self.rank)
            return
        pulling_since = self.member.activity[2]
        self.member.doing(Kind.LOST)  # its update counts even if it dies now
        self.norm = await compute(self.spool.layout, norm_of, self.spool, before)
        self._judge(pulling_since)

    def _limits(self) -> list[Limit]:
        stall, late = self.settings.stall_timeout, self.settings.round_timeout
        limits = [Limit(stall, "stalled", f"no progress for {stall:g} s (stall-timeout)")]
        if late:
            message = f"not done after {late:g} s (round-timeout)"
            limits.append(Limit(late, "late", message, since=self.member.clock.now()))
        return limits

    async def _push(self, broadcast: Broadcast, evaluation_follows: bool) -> None:
        member, round = self.member, self.round
        member.doing(Kind.PUSH, round.number)
        for version in (member.version, None):  # one whose base turns out to differ gets it whole
            push = broadcast.push_for(version)
            await self.link.send(
                "train",
                push.data,
                size=push.size,
                sync=push.sync,
                digest=broadcast.digest,
                round=round.number,
                ticket=round.ticket,
                lease={"ranges": round.leases[self.rank], "cursors": member.own(round.progress.cursors)},
                verdict=member.verdict,
                evaluation_follows=evaluation_follows,
            )
            self.pushed += push.size
            member.verdict = "none"
            if (await member.expect(messages.Synced)).digest == broadcast.digest:
                member.version = broadcast.version
                self.transfer_seconds += self._record(Kind.PUSH, bytes=self.pushed)
                return
            member.on_warning(f"Worker {self.rank} held other weights than the rest, and got them whole.")
        raise ProtocolError("the wrong hash for weights that it was given whole")

    async def _train(self, digest: str) -> None:
        self.member.doing(Kind.TRAIN, self.round.number)
        self.update = update = await self.member.expect(messages.Update, ticket=self.round.ticket)
        self.train_seconds = self._record(
            Kind.TRAIN,
            steps=update.steps,
            seconds=update.seconds,  # by the worker's clock, so without the link's delays
            samples=update.samples,
            loss=update.metrics.get("loss"),
            output=self.link.last_line,
        )
        self.member.doing(Kind.PULL, self.round.number)
        if update.digest != digest:
            raise ProtocolError("a stale update, trained from other weights")
        layout = self.spool.layout
        if update.buffers != sorted(set(update.buffers) & set(range(len(layout.buffers)))):
            raise ProtocolError("a misshapen update, with buffers that the model lacks")
        if update.size != (size := self.spool.weights_size + layout.buffer_bytes(update.buffers)):
            raise ProtocolError(f"a misshapen update of {update.size} bytes instead of {size}")
        if len(update.cursors) != len(self.member.world_ranks):
            raise ProtocolError("an update from the wrong number of processes")
        lease = self.round.leases[self.rank]
        if lease and update.batches * self.settings.batch_size > length(lease):
            raise ProtocolError("an update for more data than it was dealt")

    async def _pull(self) -> None:
        await self.spool.fill(self.link.data(self.update.size), self.update.buffers)
        self.pulled = self.update.size
        self.member.answered = self.update.ticket

    def _judge(self, pulling_since: float) -> None:
        update, error = self.update, ""
        if update.samples and not math.isfinite(self.norm + update.metrics.get("loss", math.nan)):
            self.round.reject_not_finite(self.rank)
            self.member.verdict, error = "not finite", "update rejected: not finite"
        else:
            cursors = dict(zip(self.member.world_ranks, update.cursors, strict=True))
            positions = update.batches * self.settings.batch_size
            self.round.accept(self.rank, Work(update.samples, positions, cursors))
            error = "" if update.samples else "update rejected: no samples"
        self.member.record.peaked(update.peak_memory)
        if update.steps and update.seconds > 1e-6:
            self.member.steps_per_second = min(update.steps / update.seconds, 1e6)
        self.transfer_seconds += self._record(Kind.PULL, pulling_since, bytes=self.pulled, error=error)

    def _record(self, kind: Kind, since: float | None = None, **fields: Any) -> float:
        duration = max(0.0, time.time() - (since or self.member.activity[2]))
        self.member.recorder.event(kind, round=self.round.number, rank=self.rank, duration=duration, **fields)
        return duration
