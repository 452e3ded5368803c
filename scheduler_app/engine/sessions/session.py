"""One start of one rank, from finding it a machine until it is lost or the run ends.

A session carries messages between a worker and the driver, checks all that the worker says, and watches its
deadlines. It decides nothing else. Whatever goes wrong is raised as a WorkerFailure, which ends the session.
"""

import asyncio
import logging
import math
import re
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

from scheduler_app.engine.core import vocabulary as v
from scheduler_app.engine.core.vocabulary import WorkerFailure
from scheduler_app.engine.events import Kind
from scheduler_app.engine.files.job_files import WorkerFiles
from scheduler_app.engine.files.masking import Masker
from scheduler_app.engine.machines import Environment, Usage
from scheduler_app.engine.ports import Detachable, Placement, Stream
from scheduler_app.engine.records.account import Activity
from scheduler_app.engine.sessions.data_feed import Feed
from scheduler_app.engine.sessions.lasting import LastingStream
from scheduler_app.engine.sessions.link import Link, validated
from scheduler_app.engine.sessions.outbox import Outbox
from scheduler_app.engine.tasks import Tasks, uninterrupted
from scheduler_app.errors import MachineUnfit, NodeError
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.checksum import CHECKSUM_BYTES
from scheduler_app.protocol.contract import GPU_FAULT
from scheduler_app.protocol.frames import CHUNK, ProtocolError

if TYPE_CHECKING:
    from scheduler_app.engine.driver import Driver

PING_SECONDS = 0.5
WATCH_SECONDS = 0.1
DETACHED_SHARE = 0.25  # of the link's timeout, for which a cut worker's place in its stream is kept
HOLD_UP_SECONDS = 2.0  # the same, where others wait for it
MAX_STRAY_UPDATES = 4
MAX_STATUSES = 10  # from a node; each becomes an event
logger = logging.getLogger(__name__)


class WorkerSession:
    link: Link
    environment: Environment
    _setup: m.Setup
    ready: m.Ready

    def __init__(self, rank: int, driver: "Driver") -> None:
        self.rank, self.driver = rank, driver
        self.assignment, self.settings = driver.assignment, driver.assignment.settings
        self.clock, self.timeline, self.account = driver.clock, driver.timeline, driver.account
        self.name = f"{self.assignment.folder.name}.{rank}"
        self.record = driver.recorder.worker(rank)
        self.outbox, self._feed = Outbox(), Feed(rank, driver.data)
        self._is_linked = self._is_ready = self._is_busy = self._was_dropped = self._is_described = False
        self.takes_over = self.may_be_left = False  # a worker that a lost link has left on its node
        self._lasting: LastingStream | None = None
        self._detached_for = self._missed_for = (
            0.0  # the second counts only while the run could do without it
        )
        self.has_ended = asyncio.Event()
        self._tasks = Tasks[None]()
        self._masker = Masker(self.assignment.secrets.values())
        self._tail = ""  # the end of what it printed
        self._statuses = self._strays = self._bytes_counted = self._code_bytes = 0
        self.files = WorkerFiles(self, driver.files)
        self._explained_at = time.monotonic()  # its busy time since then is not accounted for yet
        self._trains: dict[int, m.Train] = {}  # sent and not answered, by id
        self._answered = -1
        self._replies: dict[type, Callable[[Any], Awaitable[None]]] = {}  # what reads each awaited reply
        self._activity: tuple[Kind, int | None, float] = (
            Kind.DEPLOY,
            None,
            time.time(),
        )  # what a loss cuts short
        self._progress_at, self._late_at = self.clock.now(), math.inf

    @property
    def is_live(self) -> bool:
        return self._is_ready and not self._tasks.are_over

    @property
    def has_trained(self) -> bool:
        return self._answered >= 0

    async def run(self, setup: Callable[[Placement], m.Setup]) -> None:
        placement = None

        async def begin() -> None:
            nonlocal placement
            placement = await self._place()
            self._setup, stream = setup(placement), placement.stream
            if placement.connect:
                stream = self._lasting = LastingStream(
                    cast(Detachable, stream), placement.connect, self._setup, self._note_return
                )
            self.link, self._is_linked = Link(stream, self._take_notice), True
            self.outbox.put(self._setup)
            self.files.node = placement.node
            for work in (
                self._listen(placement),
                self.outbox.keep_sending(self.link),
                self._feed.keep_reading(),
                self._feed.keep_sending(self.link),
                self.files.serve_its_start(),
                self._ping(),
                self._watch(),
            ):
                self._tasks.start(work)

        try:
            self._tasks.start(begin())  # As a task, the wait for a machine ends if the rank is retired.
            await self._tasks.decided()
        except WorkerFailure as failure:
            self.may_be_left = failure.reason in v.LINK_FAILURES and (self._is_linked or self.takes_over)
            self._record_failure(failure)
            self.driver.replied.set()
            if not self._was_dropped:
                self.driver.report_loss(self.rank, failure)
        finally:
            try:
                await uninterrupted(self._end(placement))
            finally:
                self.has_ended.set()

    async def _end(self, placement: Placement | None) -> None:
        if not (self._tasks.were_cancelled or self.may_be_left):
            await self.files.fetch_last()
        self.files.give_up()
        await self._tasks.end_all()
        self.timeline.flush_worker(self.rank)
        self.count_bytes()
        if placement:
            await self._let_go(self._lasting or placement.stream)

    async def _let_go(self, stream: Stream) -> None:
        if self._lasting:
            is_interrupted = self.driver.tasks.were_cancelled
            if self.may_be_left or (is_interrupted and self.assignment.goes_on()):
                self._lasting.cut()
            elif is_interrupted and self._is_ready:
                await self._lasting.dismiss()
        await stream.close()

    def _note_return(self) -> None:
        self.timeline.note(f"The link to worker {self.rank} was cut, and is back.", warning=False)

    def retire(self) -> None:
        self._was_dropped = True
        self.account.leave(self.rank)
        self.record.ended("FINISHED", exit_code=0)
        self._tasks.finish(None)
        self.driver.replied.set()

    def drop(self, failure: WorkerFailure) -> None:
        self._was_dropped = True
        self._tasks.fail(failure)

    def send(self, message: m.Train | m.Hurry | m.Reset | m.Keep) -> None:
        if not isinstance(message, m.Train):
            return self.outbox.put(message)
        model = self.driver.aggregator.model
        self.describe_model()
        if not self._trains:
            self._doing(Kind.TRAIN if model.overlaps else Kind.PUSH, message.round)
        if self.settings.round_timeout and (message.is_last or not model.overlaps):
            self._late_at = self.clock.now() + self.settings.round_timeout
        self._trains[message.id] = message
        self._account_for_state()
        return self.outbox.put_after_base(message, model)

    def describe_model(self, *, anew: bool = False) -> None:
        """Tells the worker of the run's tensors, if they are not as it last knew them."""
        if self._is_described and not anew:
            return
        tensors = [vars(spec) for spec in self.driver.aggregator.model.layout.specs]
        if anew or tensors != list(map(vars, self.ready.tensors)):
            self._trains.clear()
            self._account_for_state()
            self.outbox.start_over(m.Describe(tensors))
        self._is_described = True

    def count_bytes(self) -> None:
        total = self.link.bytes_read + self.link.bytes_written if self._is_linked else 0
        self.account.carried("messages", total - self._bytes_counted)
        self._bytes_counted = total

    def expect(self, reply: type[m.FromWorker], read: Callable[[Any], Awaitable[None]]) -> None:
        """Has `read` take such a message and its data.

        Meanwhile the worker has setup-timeout, not stall-timeout.
        """
        self._replies[reply] = read

    async def note_files(self, *, until: float) -> None:
        """All that it had written by then has come back."""

    def note_progress(self) -> None:
        if not self._is_ready:  # later, files that keep coming would hide a stall
            self._progress_at = self.clock.now()

    def evaluate(self, command: v.StartEvaluation, on_result: Callable[[dict[str, float]], None]) -> None:
        self.describe_model()
        number, began = command.progress.rounds - 1, time.time()
        data = self.driver.aggregator.model.exact_bytes() if command.exact else []
        size = sum(map(len, data))

        async def read(reply: m.Evaluation) -> None:
            metrics = self._masked(reply.metrics)
            duration = time.time() - began if command.exact else min(reply.seconds, time.time() - began)
            self.driver.recorder.event(
                Kind.EVALUATE,
                round=number,
                rank=self.rank,
                duration=duration,
                bytes=size,
                metrics=metrics,
                seconds=reply.seconds,
            )
            self.account.carried("evaluation", size)
            if self._is_busy:
                self._explain(reply.seconds, "evaluate")
            self._resume_activity()
            on_result(metrics)

        self._doing(Kind.EVALUATE, number)
        self.expect(m.Evaluation, read)
        if command.exact:
            self.outbox.put(m.Evaluate(size), data)
        else:
            self.outbox.put_on_this_base(m.Evaluate(0))

    # Starting.

    async def _place(self) -> Placement:
        seconds = self.settings.setup_timeout
        try:
            async with asyncio.timeout(seconds):
                placement = await self.driver.placer.place(
                    self.rank, lambda text: self._status("BUILDING", text)
                )
        except (NodeError, TimeoutError) as error:
            reason = "unfit" if isinstance(error, MachineUnfit) else "unreachable"
            raise WorkerFailure(
                reason, str(error) or f"no machine after {seconds:g} s (setup-timeout)"
            ) from None
        logger.debug("%s: started on %s", self.name, placement.node)
        self.record.placed(placement)
        self._progress_at = self.clock.now()
        return placement

    async def _get_ready(self, placement: Placement) -> None:
        files = {
            path.name: path for path in (self.assignment.bundle, self.assignment.starting_weights) if path
        }
        while isinstance(reply := await self.link.receive(), m.Need) and reply.digest in files:
            path = files.pop(reply.digest)
            self._code_bytes += (size := path.stat().st_size)
            self.outbox.put(m.File(size), self.contents(path))
        if not isinstance(reply, m.Ready):
            raise ProtocolError(f"{type(reply).__name__} before it was ready")
        self._record_start(placement, reply.pids, reply.environment)
        self.account.enter(self.rank, "join")
        self._note_ready(reply)
        await self.driver.has_aggregator.wait()
        self.driver.aggregator.check_model(self.rank, reply.tensors)
        self.ready, self._is_ready, self._progress_at = reply, True, self.clock.now()
        self.files.may_have_some = reply.writes_files
        self._announce()

    def _note_ready(self, ready: m.Ready) -> None:
        """Before the model is loaded."""

    def _announce(self) -> None:
        ready = self.ready
        self._tell(v.WorkerReady(self.rank, ready.dataset_size, ready.waits_for_all, ready.step))

    def _record_start(self, placement: Placement, pids: list[int], environment: dict[str, Any]) -> None:
        self.environment = validated(Environment, environment)
        self.record.ready(pids, self.environment)
        if self._activity[0] == Kind.DEPLOY:  # a script says more of itself when it joins
            self._code_bytes += self.files.bytes_put_back
            where: dict[str, Any] = {"node": placement.node, "device": self.environment.device}
            seconds = time.time() - self._activity[2]
            self.driver.recorder.event(
                Kind.DEPLOY, rank=self.rank, duration=seconds, bytes=self._code_bytes, **where
            )
            self._doing(Kind.LOST)
            self.account.carried("code", self._code_bytes)

    def contents(self, path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            while chunk := file.read(CHUNK):
                self._progress_at = self.clock.now()
                yield chunk

    def _status(self, state: str, text: str) -> None:
        self.record.progressed(state, text)
        self.driver.show_start(self.rank, state, text)

    # Listening.

    async def _listen(self, placement: Placement) -> None:
        try:
            await self._get_ready(placement)
            while True:
                message = await self.link.receive()
                self._progress_at = self.clock.now()
                if self._tasks.are_over:  # only its last files are still wanted
                    await self.link.discard()
                await self._take_message(message)
        except ProtocolError as error:
            raise WorkerFailure("protocol", f"sent {error}") from None
        except EOFError:
            ending = self._masker.whole(m.storable(await self.link.stream.close()))
            raise WorkerFailure("disconnected", ending or "its process or its connection ended") from None
        finally:
            self.files.give_up()

    async def _take_message(self, message: m.FromWorker) -> None:
        if isinstance(message, m.Update):
            await self._take_update(message)
        elif isinstance(message, m.Changed) and self._trains:
            self.driver.aggregator.note_change(message.tensors)
            self._tell(v.ModelChanged())
        elif isinstance(message, m.Changed):  # it crossed a Describe
            pass
        elif read := self._replies.get(type(message)):
            await read(message)
            del self._replies[type(message)]
            self.driver.replied.set()
        else:
            raise ProtocolError(f"{type(message).__name__} when it was asked for something else")

    async def _take_update(self, update: m.Update) -> None:
        if not self._trains and self._answered < 0:
            raise ProtocolError("an update before it was asked for one")
        model, spool = self.driver.aggregator.model, self.driver.aggregator.spool_of(self.rank)
        if not (train := self._trains.get(update.train_id)):
            return await self._discard(update, spool.size_of([0, len(model.versions) - 1], []))
        buffer_indices = range(len(model.buffers) if len(model.versions) - 1 in train.fragments else 0)
        if update.buffers != sorted(set(update.buffers).intersection(buffer_indices)):
            raise ProtocolError("a misshapen update, with buffers that the model lacks")
        if update.size != (size := spool.size_of(train.fragments, update.buffers)):
            raise ProtocolError(f"a misshapen update of {update.size} bytes instead of {size}")
        if len(update.cursors) != self.settings.processes:
            raise ProtocolError("an update from the wrong number of processes")

        update = replace(update, metrics=self._masked(update.metrics))
        began = time.time() - update.seconds if model.overlaps else self._activity[2]
        self.timeline.add(Kind.TRAIN, self.rank, train.round, began, update=update)
        if train.ends_round:
            self.timeline.flush(Kind.TRAIN, self.rank, output=self._last_line)
        self._explain(update.seconds, "train")
        self.record.peaked(update.peak_memory)
        self._tell(v.UpdateBegan(self.rank, update))

        began = self._doing(Kind.PULL, train.round)
        await spool.fill(self.link.data(size + CHECKSUM_BYTES), train.fragments, update.buffers)
        norm = await model.norm_of(spool, train.fragments)
        # A script need not log a loss, nor have samples that we can count.
        is_empty = not (update.samples or self.settings.is_script)
        loss = 0 if self.settings.is_script else update.metrics.get("loss", 0 if is_empty else math.nan)
        finite = math.isfinite(norm + loss)
        error = "" if finite else "update rejected: not finite"
        # With overlap, one that is far behind spends its lease before it has caught up. That is no fault.
        if is_empty and not (model.overlaps and self.ready.dataset_size):
            error = "update rejected: no samples"
        if error:  # the fragments before it did not fail
            self.timeline.flush(Kind.PULL, self.rank)
        self.timeline.add(Kind.PULL, self.rank, train.round, began, size)
        if train.ends_round or error:
            self.timeline.flush(Kind.PULL, self.rank, error=error)

        self._trains = {id: later for id, later in self._trains.items() if id > train.id}
        self._answered, self._strays, self._progress_at = train.id, 0, self.clock.now()
        self.account.carried("updates", size)
        self._account_for_state()
        self._late_at = self._late_at if self._trains else math.inf
        self._resume_activity()
        if train.ends_round and update.complete:
            self.driver.aggregator.changes_per_step[self.rank] = norm / max(1, update.steps)
        return self._tell(v.UpdateArrived(self.rank, update, finite))

    async def _discard(self, update: m.Update, weights_size: int) -> None:
        layout, self._strays = self.driver.aggregator.model.layout, self._strays + 1
        if update.size > weights_size + layout.buffer_bytes(range(len(layout.buffers))):
            raise ProtocolError("a stale and misshapen update")
        if self._strays > MAX_STRAY_UPDATES:
            raise ProtocolError("one stale update after another")
        async for _ in self.link.data(update.size + CHECKSUM_BYTES):
            pass
        error = f"update rejected: {'duplicate' if update.train_id == self._answered else 'stale'}"
        self.driver.recorder.event(
            Kind.PULL, round=self._activity[1], rank=self.rank, bytes=update.size, error=error
        )

    def _take_notice(self, notice: m.Notice) -> None:
        match notice:
            case m.Alive() if self._lasting:
                self._lasting.confirm(notice.received)
            case m.Progressing():
                self._progress_at = self.clock.now()
            case m.Synced():
                self._take_receipt(notice)
            case m.Printed():
                self._print(self._masker.next_chunk(notice.text.encode()))
            case m.Log():
                logger.debug("%s says: %r", self.name, self._masker.whole(notice.text))
            case m.Sample():
                self.record.sampled(validated(Usage, notice.usage))
            case m.Curves() if self._is_ready:
                points = {self._masker.whole(name): curve for name, curve in notice.points.items()}
                self.driver.recorder.curves(self.rank, points)
            case m.Warn():
                self.timeline.warn(self._masker.whole(notice.text))
            case m.Note():
                self.timeline.warn(self._masker.whole(notice.text), warning=False)
            case m.Status() if self._activity[0] == Kind.DEPLOY and self._statuses < MAX_STATUSES:
                self._statuses += 1
                self._status(notice.state, self._masker.whole(notice.text))
            case m.NeedData() if not self._is_ready:
                self._progress_at = self.clock.now()
                self._feed.take(notice)
            case m.FilesSent() | m.FilesLeft() | m.NeedFiles():
                self.files.take(notice)
            # These do not raise, since the listener must go on for the worker's last files.
            case m.Error() if notice.signature == GPU_FAULT:
                self._tasks.fail(WorkerFailure(GPU_FAULT, self._masker.whole(notice.text), 1))
            case m.Error():
                reason = "job_error" if notice.signature else "setup_failed"
                self._tasks.fail(WorkerFailure(reason, self._masker.whole(notice.text), 1, notice.signature))
            case m.Exited():
                self._tasks.fail(WorkerFailure("died", _cause_of_death(notice.code), notice.code))

    def _take_receipt(self, receipt: m.Synced) -> None:
        is_joining = not self.outbox.has_delivered_base
        sent, model = self.outbox.confirm(receipt), self.driver.aggregator.model
        base, is_last_fragment = sent.message, receipt.fragment + 1 == len(model.versions)
        round = next((train.round for train in self._trains.values()), self.driver.state.progress.rounds)
        self.timeline.add(Kind.PUSH, self.rank, round, sent.at, sent.size)
        self.account.carried("first weights" if is_joining else "merges", sent.size)
        self._account_for_state()
        if not receipt.matches:
            if base.form == "step":
                self.timeline.warn(
                    f"Worker {self.rank} held other weights than the rest, and got them whole."
                )
            return
        if is_last_fragment:
            self.timeline.flush(Kind.PUSH, self.rank)
        if not model.overlaps:
            self._resume_activity()
        elif base.merged_yours:
            self._tell(v.MergeDelivered(self.rank, base.interval))

    def _print(self, masked: bytes) -> None:
        if text := masked.decode(errors="replace"):
            self._tail = (self._tail + text[-2000:])[-2000:]
            self.record.printed(text)

    def _masked(self, metrics: dict[str, float]) -> dict[str, float]:
        return {self._masker.whole(name): value for name, value in metrics.items()}

    def _tell(self, event: v.Event) -> None:
        if not self._tasks.are_over:  # a dropped session runs on until its tasks are cancelled
            self.driver.handle(event)

    # Watching.

    async def _ping(self) -> NoReturn:
        while True:
            await asyncio.sleep(PING_SECONDS)
            await self.link.send(m.Ping(self.link.bytes_read))

    async def _watch(self) -> NoReturn:
        link, link_timeout, heard_at = self.link, self.assignment.link_timeout, self.clock.now()
        while True:
            bytes_read, data_read = link.bytes_read, link.data_read
            await asyncio.sleep(WATCH_SECONDS)
            now = self.clock.now()
            if link.bytes_read > bytes_read or not link.is_listening or self._detached_for:
                heard_at = now
            if link.data_read > data_read or not link.is_listening:  # its own word waits behind its data
                self._progress_at = now
            if self._lasting:
                self._watch_link(self._lasting, now - heard_at)
            if now - heard_at > link_timeout:
                raise WorkerFailure("silent", f"not a byte from it for {link_timeout:g} s")
            if now > self._late_at:
                raise WorkerFailure(
                    "late", f"not done after {self.settings.round_timeout:g} s (round-timeout)"
                )
            if now > self.files.due_at:
                raise WorkerFailure("setup_timeout", "its files did not come (setup-timeout)")
            if not self._is_timed():
                self._progress_at = now
            elif doing := self._long_work():
                if now - self._progress_at > (seconds := self.settings.setup_timeout):
                    raise WorkerFailure("setup_timeout", f"still {doing} after {seconds:g} s (setup-timeout)")
            elif now - self._progress_at > (seconds := self.settings.stall_timeout):
                raise WorkerFailure("stalled", f"no progress for {seconds:g} s (stall-timeout)")

    def _watch_link(self, stream: LastingStream, silence: float) -> None:
        """A worker that is given up here is not lost: its next session takes it over, with its optimizer."""
        patience = self.assignment.link_timeout * DETACHED_SHARE
        if stream.is_attached:
            self._detached_for = self._missed_for = 0.0
            if silence > patience:  # a dead connection may say nothing for minutes
                stream.cut()
            return
        self._progress_at, self._detached_for = self.clock.now(), self._detached_for + WATCH_SECONDS
        others = [session for session in self.driver.live_sessions if not session._detached_for]
        can_be_passed_over = self.driver.state.schedule and self.driver.state.schedule.fragments > 1
        # After an outage on our side, the first link to be back must not end the wait for the others.
        self._missed_for = self._missed_for + WATCH_SECONDS if len(others) >= self.settings.min_nodes else 0.0
        if self.settings.is_script:  # it would have to start again
            is_given_up = self._missed_for > patience or self._detached_for > self.settings.orphan_timeout
        else:
            holds_up = self._missed_for > HOLD_UP_SECONDS and not can_be_passed_over
            is_given_up = holds_up or self._detached_for > patience
        if is_given_up:
            raise WorkerFailure("disconnected", "its connection was cut, and could not be made again")

    def _is_timed(self) -> bool:
        return True

    def _long_work(self) -> str | None:
        """What it is doing, if that gets setup-timeout and not stall-timeout."""
        if m.Evaluation in self._replies:
            return "evaluating"
        return "building or loading" if self._replies or not self._is_ready else None

    # Recording.

    def _account_for_state(self) -> None:
        is_busy = bool(self._trains)
        if self.outbox.has_delivered_base and is_busy != self._is_busy:
            self._is_busy, self._explained_at = is_busy, time.monotonic()
            self.account.enter(self.rank, "busy" if is_busy else "idle")

    def _explain(self, seconds: float, activity: Activity) -> None:
        self.account.move(seconds, activity)
        self._explained_at = time.monotonic()

    def _doing(self, kind: Kind, round: int | None = None) -> float:
        self._activity = (kind, round, now := time.time())
        return now

    def _resume_activity(self) -> None:
        train = next(iter(self._trains.values()), None)
        self._doing(Kind.TRAIN if train else Kind.LOST, train.round if train else None)

    @property
    def _last_line(self) -> str:
        return re.split(r"[\r\n]", self._tail.rstrip())[-1][-200:]

    def _record_failure(self, failure: WorkerFailure) -> None:
        logger.info("%s: lost, %s: %r", self.name, failure.reason, failure.headline)
        if self._is_busy:  # what it had trained since its last update is lost with it
            self._explain(time.monotonic() - self._explained_at, "recover")
        self.account.enter(self.rank, "recover")
        self._print(self._masker.flush())
        self.timeline.flush_worker(self.rank)
        kind, round, began = self._activity
        cut_off = "update cut off: " if kind == Kind.PULL and failure.reason != "protocol" else ""
        self.driver.recorder.event(
            kind,
            round=round,
            rank=self.rank,
            duration=None if kind == Kind.LOST else time.time() - began,
            error=cut_off + failure.headline,
            output=self._last_line,
        )
        self.record.ended("FAILED", failure.reason, str(failure), failure.exit_code)


def _cause_of_death(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hints: dict[int, str] = {
        signal.SIGKILL: " (often for lack of memory)",
        signal.SIGSEGV: " (a segmentation fault)",
    }
    return f"killed by signal {-code}{hints.get(-code, '')}"
