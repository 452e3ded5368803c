"""What engine/sessions/session.py does around a session's real state, link and deadlines."""

import types

from scheduler_app.engine.core import events
from scheduler_app.engine.core.failures import LINK_FAILURES, WorkerFailure
from scheduler_app.engine.core.situation import Timeouts
from scheduler_app.engine.sessions import state as orders
from scheduler_app.engine.sessions.deadlines import Deadlines
from scheduler_app.engine.sessions.link import Link
from scheduler_app.engine.sessions.outbox import Outbox
from scheduler_app.engine.sessions.script_state import ScriptSessionState
from scheduler_app.engine.sessions.state import SessionState
from scheduler_app.protocol import frames
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.checksum import CHECKSUM_BYTES
from tests.simulation.depot import chunks
from tests.simulation.wire import Wire

TIMEOUTS = Timeouts(link=20, setup=600, stall=30, round=None, orphan=600)
WATCH_SECONDS = 0.5
LINKS = ((0.005,), (0.005, 0.005, 0.05), (0.005, 0.05, 0.3))  # the seconds that a write may take on each
STARVED = object()


@types.coroutine
def starve():
    yield STARVED


class Session:
    def __init__(self, coordinator, rank):
        self.coordinator = coordinator
        self.world = coordinator.world
        self.rank = rank
        self.node = None
        self.is_over = False
        self.is_ready = False
        self.may_be_left = False
        self.replies = {}
        self.outbox = Outbox(lambda: coordinator.with_mail.setdefault(self))
        if self.world.plan.is_script:
            self.state = ScriptSessionState(rank, coordinator.pacing, self.outbox, lambda: coordinator.merger)
        else:
            self.state = SessionState(rank, coordinator.run, self.outbox, lambda: coordinator.merger)
        self.deadlines = Deadlines(TIMEOUTS, self.world.agenda.now)
        self.link = Link(self, self.take_notice)
        self.rows_by_interval = {}  # of its finite updates
        self._unread = b""
        self._is_sending = False
        self._has_exited = False
        self._listener = None

    @property
    def is_live(self):
        return self.is_ready and not self.is_over

    def connect(self, node):
        delays = self.world.pick(LINKS)
        self.node = node
        self._listener = self._listen()
        self._listener.send(None)
        self.down = Wire(self.world, delays, node.take_bytes)
        self.up = Wire(self.world, delays, self.take_bytes)

    def end(self, *, leaves_node=False):
        self.is_over = True
        self.may_be_left = leaves_node
        if not self.node:
            return
        if leaves_node:
            self.up.cut()
            self.down.cut()
        else:
            self.node.is_over = self.up.connection.is_over = self.down.connection.is_over = True

    def lose(self, failure):
        if not self.is_over:
            self.world.referee.note_loss(self, failure)
            self.end(leaves_node=failure.reason in LINK_FAILURES)
            self.coordinator.tell(events.WorkerLost(self.rank, failure))

    def tell(self, *told):
        for event in told:
            if not self.is_over:
                self.coordinator.tell(event)

    # The link.

    @property
    def is_attached(self):
        return self.node is not None and not self.up.connection.is_over

    def cut(self):
        if self.is_attached:
            self.down.cut()
            self.up.cut()
            self.world.agenda.after(WATCH_SECONDS, self, self._watch)

    def _watch(self):
        world = self.world
        if world.agenda.now >= world.link_back_at[self.rank]:
            world.seen.add("reattached")
            self.deadlines.note_attached()
            self.up.mend()
            self.down.mend()
            self.send_mail()
            return
        live = [session.deadlines for session in self.coordinator.live]
        try:
            self.deadlines.check_detached(world.agenda.now, WATCH_SECONDS, self.coordinator.run, live)
        except WorkerFailure as failure:
            self.lose(failure)
        world.agenda.after(WATCH_SECONDS, self, self._watch)

    def send_mail(self):
        """Like a real link, it takes no more while data is on its way."""
        while not (self.is_over or self._is_sending) and self.is_attached:
            outgoing = self.outbox.next(self.world.agenda.now)
            if not outgoing:
                return
            data = [part for frame in frames.data_frames(outgoing.data) for part in frame]
            if outgoing.push:
                self.node.packings.append((self.coordinator.depots.place, sum(map(len, outgoing.data))))
            self.down.write(b"".join([outgoing.message.frame(), *data]))
            if data and len(self.down.delays) > 1:
                self._is_sending = True
                self.world.agenda.at(self.down.free_at, self, self._end_sending)

    def _end_sending(self):
        self._is_sending = False
        self.send_mail()

    # Listening. The link's coroutines are stepped by hand.

    def take_bytes(self, data):
        self._unread += data
        try:
            while not self.is_over and self._listener.send(None) is not STARVED:
                pass
        except WorkerFailure as failure:
            self.lose(failure)

    async def read(self, limit):
        while not self._unread:
            await starve()
        data, self._unread = self._unread[:limit], self._unread[limit:]
        return data

    async def _read_all(self, size):
        return b"".join([chunk async for chunk in self.link.data(size)])

    async def _listen(self):
        self.state.ready = await self.link.receive()
        while not self.coordinator.has_engine:
            await starve()
        self.is_ready = True
        self.tell(*self.state.announce())
        if self._has_exited:
            self.take_notice(m.Exited(0))
        while True:
            message = await self.link.receive()
            if isinstance(message, m.Weights) and message.is_start:
                self.coordinator.depots.take_over(self, await self._read_all(message.size))
                continue
            for outcome in self.state.take(message):
                if isinstance(outcome, orders.Order):
                    await self._perform(outcome)
                else:
                    self.tell(outcome)

    async def _perform(self, order):
        coordinator = self.coordinator
        match order:
            case orders.ReadUpdate(update, train):
                data = await self._read_all(update.size + CHECKSUM_BYTES)
                parts = train.fragments, update.buffers
                norm = await coordinator.merger.take_update(self.rank, chunks(data), *parts)
                coordinator.depots.note_update(self, data, *parts)
                verdict = self.state.judge(order, norm)
                self.world.referee.note_update(self, train, verdict.event.finite)
                self.tell(verdict.event)
            case orders.SkipUpdate(update):
                self.world.seen.add("stale update")
                await self._read_all(update.size + CHECKSUM_BYTES)
            case orders.ReadReply(message):
                self.replies.pop(type(message))(message, await self._read_all(getattr(message, "size", 0)))
            case orders.NoteChange(tensors):
                coordinator.changed_tensors = tensors
            case orders.ReadState(message):
                coordinator.keep_state(message.step, await self._read_all(sum(message.sizes)))
                self.tell(events.StateKept(message.step, message.seconds))

    def take_notice(self, notice):
        if isinstance(notice, m.Synced):
            if notice.was_lost:
                self.world.seen.add("base lost")
            elif not notice.matches:
                self.world.seen.add("base sent again")
            self.tell(*self.state.take_receipt(notice).events)
        elif isinstance(notice, m.Collective):
            self.tell(events.CollectiveArrived(self.rank, notice))
        elif isinstance(notice, m.PastTraining):
            self.state.note_past_training()
        elif self.is_ready:  # it has exited, and its files take a moment
            self.world.agenda.after(0.1, self, self.tell, events.ScriptEnded(self.rank))
        else:
            self._has_exited = True
