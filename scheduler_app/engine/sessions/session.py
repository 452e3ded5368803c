"""One start of one rank, from finding it a machine until it is lost or the run ends.

This is the asyncio around a SessionState (state.py) and its Deadlines: it reads, writes and keeps the time.
Whatever goes wrong is raised as a WorkerFailure, which ends the session.
"""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, cast

from scheduler_app.engine.attempt import Attempt
from scheduler_app.engine.core.commands import Sendable, StartEvaluation
from scheduler_app.engine.core.events import Event
from scheduler_app.engine.core.failures import LINK_FAILURES, WorkerFailure
from scheduler_app.engine.policy import timeouts_of
from scheduler_app.engine.ports import Detachable, Placement, Stream
from scheduler_app.engine.sessions.data_feed import Feed, RunData
from scheduler_app.engine.sessions.deadlines import Deadlines
from scheduler_app.engine.sessions.link import Link
from scheduler_app.engine.sessions.outbox import Outbox
from scheduler_app.engine.sessions.post import MergingElsewhere, NotToBeHad, Post, Posting
from scheduler_app.engine.sessions.reconnecting import ReconnectingStream
from scheduler_app.engine.sessions.record import SessionRecord
from scheduler_app.engine.sessions.snapshot_feed import Request, SnapshotFeed
from scheduler_app.engine.sessions.state import (
    CountExact,
    NoteChange,
    Order,
    ReadReply,
    ReadUpdate,
    SessionState,
    SkipUpdate,
)
from scheduler_app.engine.sessions.worker_files import WorkerFiles
from scheduler_app.engine.tasks import Tasks, uninterrupted
from scheduler_app.errors import MachineUnfit, NodeError
from scheduler_app.merging.versions import Parcel
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.checksum import CHECKSUM_BYTES
from scheduler_app.protocol.contract import GPU_FAULT
from scheduler_app.protocol.frames import Bytes, ProtocolError

PING_SECONDS = 0.5
WATCH_SECONDS = 0.1
MOST_UNHANDLED = 64  # messages
logger = logging.getLogger(__name__)


class Sessions(dict[int, "WorkerSession"]):
    """Each rank's latest."""

    merging_elsewhere: MergingElsewhere | None = None

    @property
    def live(self) -> list["WorkerSession"]:
        return [session for _, session in sorted(self.items()) if session.is_live]


class WorkerSession:
    link: Link

    def __init__(self, rank: int, attempt: Attempt, peers: Sessions, data: RunData) -> None:
        self.rank = rank
        self.attempt = attempt
        self.peers = peers
        self.clock = attempt.clock
        self._has_mail = asyncio.Event()
        self.outbox = Outbox(self._has_mail.set)
        self.state = self.make_state()
        self.record = SessionRecord(attempt, self.state)
        self.deadlines = Deadlines(timeouts_of(attempt.assignment), self.clock.now())
        self.files = WorkerFiles(rank, attempt, self.outbox, self.deadlines)
        self.tasks = Tasks[None]()
        self.post = Post(rank, self.outbox, lambda message: self.tasks.start(self._send_again(message)))
        self.placement: Placement | None = None
        self.has_ended = asyncio.Event()
        self.takes_over = False  # a worker that a lost link may have left on its node
        self.may_be_left = False  # the same, of this one
        self._feed = Feed(rank, data)
        self._stream: ReconnectingStream | None = None
        self._unhandled: asyncio.Queue[tuple[m.FromWorker, Posting | None]] = asyncio.Queue()
        self._is_linked = False
        self._is_ready = False
        self._was_dropped = False
        self._bytes_counted = 0
        self._replies: dict[type, Callable[[Any], Awaitable[None]]] = {}  # what reads each awaited reply

    def make_state(self) -> SessionState:
        return SessionState(self.rank, self.attempt.run, self.outbox, lambda: self.attempt.model.merger)

    @property
    def is_live(self) -> bool:
        return self._is_ready and not self.tasks.are_over

    async def run(self, setup_for: Callable[[Placement], m.Setup]) -> None:
        try:
            self.tasks.start(
                self._begin(setup_for)
            )  # As a task, the wait for a machine ends if it is retired.
            await self.tasks.decided()
        except WorkerFailure as failure:
            self.may_be_left = failure.reason in LINK_FAILURES and (self._is_linked or self.takes_over)
            self.record.lost(failure)
            self.attempt.replied.set()
            if not self._was_dropped:
                self.attempt.report_loss(self.rank, failure)
        finally:
            try:
                await uninterrupted(self._end())
            finally:
                self.has_ended.set()

    # For the driver.

    def send(self, message: Sendable) -> None:
        self.state.send(message)
        if not isinstance(message, m.Train):
            return
        if len(self.state.trains) == 1:
            self.record.first_train_sent(message)
        if message.is_last or not self.state.model().versions.overlaps:
            self.deadlines.expect_round(self.clock.now())
        self.record.account_for_trains()

    def expect(self, reply: type[m.FromWorker], read: Callable[[Any], Awaitable[None]]) -> None:
        """Has `read` take such a message and its data.

        Meanwhile the worker has setup-timeout, not stall-timeout.
        """
        self._replies[reply] = read

    def evaluate(self, command: StartEvaluation, on_result: Callable[[dict[str, float]], None]) -> None:
        round, began = command.progress.rounds - 1, time.time()
        size = self.state.evaluate(exact=command.exact)

        async def read(reply: m.Evaluation) -> None:
            reply = replace(reply, metrics=self.record.masked_names(reply.metrics))
            waited = time.time() - began
            duration = waited if command.exact else min(reply.seconds, waited)
            self.record.evaluated(round, reply, duration=duration, size=size)
            on_result(reply.metrics)

        self.record.evaluation_began(round)
        self.expect(m.Evaluation, read)

    def follow_new_model(self) -> None:
        self.state.trains.clear()
        self.record.account_for_trains()
        self.tell(*self.state.follow_new_model())

    def count_bytes(self) -> None:
        total = self.link.bytes_read + self.link.bytes_written if self._is_linked else 0
        total += self.post.bytes_carried
        self.attempt.account.carried("messages", total - self._bytes_counted)
        self._bytes_counted = total

    def retire(self) -> None:
        self._was_dropped = True
        self.record.retired()
        self.tasks.finish(None)
        self.attempt.replied.set()

    def drop(self, failure: WorkerFailure) -> None:
        self._was_dropped = True
        self.tasks.fail(failure)

    # Starting.

    async def _begin(self, setup_for: Callable[[Placement], m.Setup]) -> None:
        placement = self.placement = await self._place()
        self.post.node = placement.node
        setup = setup_for(placement)
        if placement.connect:
            first = cast(Detachable, placement.stream)
            self._stream = ReconnectingStream(first, placement.connect, setup, self._note_return)
        self.link = Link(self._stream or placement.stream, self.take_notice)
        self._is_linked = True
        self.outbox.put(setup)
        self.files.use(self.link, placement.node)
        for work in (
            self._listen(placement),
            self._keep_handling(),
            self._keep_sending(),
            self.post.keep_sending(self.link),
            self._feed.keep_reading(),
            self._feed.keep_sending(self.link),
            self.files.serve_its_start(),
            self._ping(),
            self._watch(),
        ):
            self.tasks.start(work)

    async def _place(self) -> Placement:
        seconds = self.deadlines.timeouts.setup
        try:
            async with asyncio.timeout(seconds):
                placement = await self.attempt.placer.place(
                    self.rank, partial(self.record.status, "BUILDING")
                )
        except (NodeError, TimeoutError) as error:
            reason = "unfit" if isinstance(error, MachineUnfit) else "unreachable"
            raise WorkerFailure(
                reason, str(error) or f"no machine after {seconds:g} s (setup-timeout)"
            ) from None
        logger.debug("%s: started on %s", self.record.name, placement.node)
        self.record.worker.placed(placement)
        self.note_progress()
        return placement

    async def _get_ready(self, placement: Placement) -> None:
        ready = await self._send_what_it_needs()
        self.note_start(placement, ready.pids, ready.environment)
        self.attempt.account.enter(self.rank, "join")
        self.state.ready = ready
        self.attempt.replied.set()
        await self.attempt.has_engine.wait()
        self.attempt.model.check(self.rank, ready.tensors)
        self._is_ready = True
        self.note_progress()
        self.files.note_ready(writes_files=ready.writes_files)
        if elsewhere := self.peers.merging_elsewhere:
            elsewhere.route(self.post)
        self.tell(*self.state.announce())

    async def _send_what_it_needs(self) -> m.Ready:
        snapshot = SnapshotFeed(self.attempt.assignment)
        while True:
            reply = await self.link.receive()
            if isinstance(reply, m.Ready):
                return reply
            if not isinstance(reply, Request):
                raise ProtocolError(f"{type(reply).__name__} before it was ready")
            async for answer in snapshot.answers(reply):
                await self.link.send(m.File(len(answer)), [answer])
                self.record.code_bytes += len(answer)
                self.note_progress()

    def note_start(self, placement: Placement, pids: list[int], environment: dict[str, Any]) -> None:
        self.record.code_bytes += self.files.bytes_put_back
        self.record.started(placement, pids, environment)

    # Sending and listening.

    async def _keep_sending(self) -> NoReturn:
        while True:
            if outgoing := self.outbox.next(time.time()):
                match outgoing.data:
                    case [Parcel() as parcel]:
                        await self.link.send(self.post.fetch_for(outgoing.message, parcel))
                    case data:
                        await self.link.send(outgoing.message, cast(Iterable[Bytes], data))
            else:
                self._has_mail.clear()
                await self._has_mail.wait()

    async def _send_again(self, message: m.ToWorker) -> None:
        assert self.peers.merging_elsewhere
        self.outbox.put(message, await self.peers.merging_elsewhere.exact_bytes_again())

    async def _listen(self, placement: Placement) -> None:
        try:
            await self._get_ready(placement)
            while True:
                message = await self.link.receive()
                self.note_progress()
                if self.tasks.are_over:  # only its last files are still wanted
                    await self.link.discard()
                if isinstance(message, m.Update):
                    message = replace(message, metrics=self.record.masked_names(message.metrics))
                if self.post.is_routed:
                    await self._handle_later(message)
                else:
                    await self._handle(message, None)
        except ProtocolError as error:
            raise WorkerFailure("protocol", f"sent {error}") from None
        except EOFError:
            ending = self.record.masked(m.storable(await self.link.stream.close()))
            raise WorkerFailure("disconnected", ending or "its process or its connection ended") from None
        finally:
            self.files.give_up()

    async def _handle_later(self, message: m.FromWorker) -> None:
        """While the depot waits for an update, the link must still be read: the worker may be in trouble."""
        posting = await self.post.receive(message, self.link)
        if posting and isinstance(message, m.Weights):  # the updates before it may be waiting for it
            self.post.take_start(posting)
            return
        if self._unhandled.qsize() > MOST_UNHANDLED:
            raise ProtocolError("far more than it was asked for")
        self._unhandled.put_nowait((message, posting))
        if isinstance(message, m.Weights):  # its data follows here
            await self._unhandled.join()

    async def _keep_handling(self) -> None:
        try:
            while True:
                await self._handle(*await self._unhandled.get())
                self._unhandled.task_done()
        except ProtocolError as error:
            raise WorkerFailure("protocol", f"sent {error}") from None
        except (EOFError, NotToBeHad):
            raise WorkerFailure("disconnected", "its data did not come") from None

    async def _handle(self, message: m.FromWorker, posting: Posting | None) -> None:
        for outcome in self.state.take(message):
            if isinstance(outcome, Order):
                await self.perform(outcome, posting)
            else:
                self.tell(outcome)

    async def perform(self, order: Order, posting: Posting | None) -> None:
        """`posting` stands for the data of the order's message, if that went to a depot."""
        match order:
            case ReadUpdate():
                await self._read_update(order, posting)
            case SkipUpdate():
                async for _ in self.link.data(0 if posting else order.update.size + CHECKSUM_BYTES):
                    pass
                self.record.update_skipped(order)
            case ReadReply():
                await self._read_reply(order.message)
            case NoteChange():
                self.attempt.model.note_change(order.tensors)
            case CountExact():
                self.attempt.account.carried("evaluation", order.size)

    async def _read_update(self, read: ReadUpdate, posting: Posting | None) -> None:
        update, train, model = read.update, read.train, self.attempt.model
        self.record.update_began(read)
        began = time.time()
        if posting and (elsewhere := self.peers.merging_elsewhere):
            norm = await elsewhere.take_update(posting, train.fragments, update.buffers)
        else:
            data = self.link.data(update.size + CHECKSUM_BYTES)
            norm = await model.merger_at_home.take_update(self.rank, data, train.fragments, update.buffers)
        verdict = self.state.judge(read, norm)
        self.record.update_arrived(read, began, verdict.rejection)
        self.note_progress()
        if not self.state.trains:
            self.deadlines.note_round_done()
        if train.ends_round and update.complete:
            model.changes_per_step[self.rank] = norm / max(1, update.steps)
        self.tell(verdict.event)

    async def _read_reply(self, message: m.FromWorker) -> None:
        read = self._replies.get(type(message))
        if not read:
            raise ProtocolError(f"{type(message).__name__} when it was asked for something else")
        await read(message)
        del self._replies[type(message)]
        self.attempt.replied.set()

    def take_notice(self, notice: m.Notice) -> None:
        match notice:
            case m.Alive() if self._stream:
                self._stream.backlog.confirm(notice.received)
            case m.Progressing():
                self.note_progress()
            case m.Synced():
                receipt = self.state.take_receipt(notice)
                self.record.base_confirmed(receipt, notice)
                self.tell(*receipt.events)
            case m.Curves() if self._is_ready:
                self.attempt.recorder.curves(self.rank, self.record.masked_names(notice.points))
            case m.NeedData() | m.DataLeft() if not self._is_ready:
                self.note_progress()
                self._feed.take(notice)
            case m.FilesSent() | m.FilesLeft() | m.NeedFiles():
                self.files.take(notice)
            case m.Fetched() | m.Deposited() | m.Discarded() | m.TriedDoor() | m.Echoed() | m.ErrandDone():
                self.post.take_notice(notice)
            case m.CutOff():
                self.post.take_notice(notice)
                if elsewhere := self.peers.merging_elsewhere:
                    elsewhere.note_cut_off(self.rank, notice)
            # These do not raise, since the listener must go on for the worker's last files.
            case m.Error() if notice.signature == GPU_FAULT:
                self.tasks.fail(WorkerFailure(GPU_FAULT, self.record.masked(notice.text), 1))
            case m.Error():
                reason = "job_error" if notice.signature else "setup_failed"
                self.tasks.fail(WorkerFailure(reason, self.record.masked(notice.text), 1, notice.signature))
            case m.Exited():
                self.tasks.fail(WorkerFailure("died", _cause_of_death(notice.code), notice.code))
            case _:
                self.record.take(notice)

    def tell(self, *events: Event) -> None:
        for event in events:
            if not self.tasks.are_over:  # a dropped session runs on until its tasks are cancelled
                self.attempt.tell(event)

    # Watching.

    def note_progress(self) -> None:
        self.deadlines.progress_at = self.clock.now()

    async def _ping(self) -> NoReturn:
        while True:
            await asyncio.sleep(PING_SECONDS)
            await self.link.send(m.Ping(self.link.bytes_read))

    async def _watch(self) -> NoReturn:
        link, deadlines = self.link, self.deadlines
        deadlines.heard_at = self.clock.now()
        while True:
            bytes_before, data_before = link.bytes_read, link.data_read
            await asyncio.sleep(WATCH_SECONDS)
            now = self.clock.now()
            if link.bytes_read > bytes_before or not link.is_listening:
                deadlines.heard_at = now
            # Its own word of progress waits behind its data.
            is_held_up = not link.is_listening or not self._unhandled.empty()
            if link.data_read > data_before or is_held_up or not self.is_timed():
                deadlines.progress_at = now
            if self._stream:
                self._watch_link(self._stream, now)
            deadlines.check(now, self.long_work())

    def _watch_link(self, stream: ReconnectingStream, now: float) -> None:
        if not stream.is_attached:
            live = [session.deadlines for session in self.peers.live]
            self.deadlines.check_detached(now, WATCH_SECONDS, self.attempt.run, live)
            return
        self.deadlines.note_attached()
        if self.deadlines.seems_dead(now):
            stream.cut()

    def _note_return(self) -> None:
        self.attempt.timeline.note(f"The link to worker {self.rank} was cut, and is back.", warning=False)

    def is_timed(self) -> bool:
        return True

    def long_work(self) -> str | None:
        """What it is doing, if that gets setup-timeout and not stall-timeout."""
        if m.Evaluation in self._replies:
            return "evaluating"
        return "building or loading" if self.awaits_reply or not self._is_ready else None

    @property
    def awaits_reply(self) -> bool:
        return bool(self._replies)

    # Ending.

    async def _end(self) -> None:
        self.post.end()
        if not (self.tasks.were_cancelled or self.may_be_left):
            await self.files.fetch_last()
        self.files.give_up()
        await self.tasks.end_all()
        self.attempt.timeline.flush_worker(self.rank)
        self.count_bytes()
        if self.placement:
            await self._let_go(self._stream or self.placement.stream)

    async def _let_go(self, stream: Stream) -> None:
        if self._stream:
            is_interrupted = self.attempt.tasks.were_cancelled
            is_wanted = self.attempt.is_handing_over or (is_interrupted and self.attempt.assignment.goes_on())
            if self.may_be_left or is_wanted:
                self._stream.cut()
            elif is_interrupted and self._is_ready:
                await self._stream.dismiss()
        await stream.close()


def _cause_of_death(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hints: dict[int, str] = {
        signal.SIGKILL: " (often for lack of memory)",
        signal.SIGSEGV: " (a segmentation fault)",
    }
    return f"killed by signal {-code}{hints.get(-code, '')}"
