"""What people get to see of one session: its events, its share of the account, and what it printed."""

import logging
import re
import time
from dataclasses import dataclass
from typing import Any

from scheduler_app.engine.attempt import Attempt
from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.events import Kind
from scheduler_app.engine.files.masking import Masker
from scheduler_app.engine.machines import Environment, Usage
from scheduler_app.engine.ports import Placement
from scheduler_app.engine.records.account import Activity
from scheduler_app.engine.sessions.link import validated
from scheduler_app.engine.sessions.state import ReadUpdate, Receipt, SessionState, SkipUpdate
from scheduler_app.protocol import messages as m

MAX_STATUSES = 10  # from a node; each becomes an event
TAIL_CHARACTERS = 2000
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Doing:
    """What a loss would cut short."""

    kind: Kind
    round: int | None
    since: float


class SessionRecord:
    environment: Environment

    def __init__(self, attempt: Attempt, state: SessionState) -> None:
        self.attempt = attempt
        self.state = state
        self.rank = state.rank
        self.name = f"{attempt.assignment.folder.name}.{state.rank}"
        self.recorder, self.timeline, self.account = attempt.recorder, attempt.timeline, attempt.account
        self.worker = attempt.recorder.worker(state.rank)
        self.tail = ""  # the end of what it printed
        self.code_bytes = 0
        self._masker = Masker(attempt.assignment.secrets.values())
        self._doing = Doing(Kind.DEPLOY, None, time.time())
        self._statuses = 0
        self._is_busy = False
        self._explained_at = time.monotonic()  # its busy time since then is not accounted for yet

    # What it says.

    def masked(self, text: str) -> str:
        return self._masker.whole(text)

    def masked_names(self, values: dict[str, Any]) -> dict[str, Any]:
        return {self.masked(name): value for name, value in values.items()}

    def take(self, notice: m.Notice) -> None:
        match notice:
            case m.Printed():
                self._print(self._masker.next_chunk(notice.text.encode()))
            case m.Log():
                logger.debug("%s says: %r", self.name, self.masked(notice.text))
            case m.Sample():
                self.worker.sampled(validated(Usage, notice.usage))
            case m.Warn():
                self.timeline.warn(self.masked(notice.text))
            case m.Note():
                self.timeline.warn(self.masked(notice.text), warning=False)
            case m.Status() if self._doing.kind == Kind.DEPLOY and self._statuses < MAX_STATUSES:
                self._statuses += 1
                self.status(notice.state, self.masked(notice.text))

    def _print(self, masked: bytes) -> None:
        if text := masked.decode(errors="replace"):
            self.tail = (self.tail + text[-TAIL_CHARACTERS:])[-TAIL_CHARACTERS:]
            self.worker.printed(text)

    @property
    def _last_line(self) -> str:
        return re.split(r"[\r\n]", self.tail.rstrip())[-1][-200:]

    # Starting.

    def status(self, state: str, text: str) -> None:
        self.worker.progressed(state, text)
        self.attempt.show_start(self.rank, state, text)

    def started(self, placement: Placement, pids: list[int], environment: dict[str, Any]) -> None:
        self.environment = validated(Environment, environment)
        self.worker.ready(pids, self.environment)
        if self._doing.kind != Kind.DEPLOY:  # a script says more of itself when it joins
            return
        self.recorder.event(
            Kind.DEPLOY,
            rank=self.rank,
            duration=time.time() - self._doing.since,
            bytes=self.code_bytes,
            node=placement.node,
            device=self.environment.device,
        )
        self._do(Kind.LOST)
        self.account.carried("code", self.code_bytes)

    # Training.

    def first_train_sent(self, train: m.Train) -> None:
        """It had none to answer."""
        self._do(Kind.TRAIN if self._overlaps else Kind.PUSH, train.round)

    def base_confirmed(self, receipt: Receipt, notice: m.Synced) -> None:
        base, size = receipt.sent.message, receipt.sent.size
        train = self.state.oldest_train
        round = train.round if train else self.attempt.run.progress.rounds
        self.timeline.add(Kind.PUSH, self.rank, round, receipt.sent.at, size)
        self.account.carried("first weights" if receipt.is_of_first_weights else "merges", size)
        self.account_for_trains()
        if not notice.matches:
            if base.form == "step" and not notice.was_lost:
                self.timeline.warn(
                    f"Worker {self.rank} held other weights than the rest, and got them whole."
                )
            return
        if base.fragment + 1 == self.state.model().versions.fragments:
            self.timeline.flush(Kind.PUSH, self.rank)
        if not self._overlaps:
            self._go_on_training()

    def update_began(self, read: ReadUpdate) -> None:
        update, train = read.update, read.train
        began = time.time() - update.seconds if self._overlaps else self._doing.since
        self.timeline.add(Kind.TRAIN, self.rank, train.round, began, update=update)
        if train.ends_round:
            self.timeline.flush(Kind.TRAIN, self.rank, output=self._last_line)
        self._explain(update.seconds, "train")
        self.worker.peaked(update.peak_memory)
        self._do(Kind.PULL, train.round)

    def update_arrived(self, read: ReadUpdate, began: float, rejection: str) -> None:
        error = f"update rejected: {rejection}" if rejection else ""
        if error:  # the fragments before it did not fail
            self.timeline.flush(Kind.PULL, self.rank)
        self.timeline.add(Kind.PULL, self.rank, read.train.round, began, read.update.size)
        if read.train.ends_round or error:
            self.timeline.flush(Kind.PULL, self.rank, error=error)
        self.account.carried("updates", read.update.size)
        self.account_for_trains()
        self._go_on_training()

    def update_skipped(self, skip: SkipUpdate) -> None:
        error = f"update rejected: {'duplicate' if skip.is_duplicate else 'stale'}"
        self.recorder.event(
            Kind.PULL, round=self._doing.round, rank=self.rank, bytes=skip.update.size, error=error
        )

    def evaluation_began(self, round: int) -> None:
        self._do(Kind.EVALUATE, round)

    def evaluated(self, round: int, evaluation: m.Evaluation, *, duration: float, size: int) -> None:
        self.recorder.event(
            Kind.EVALUATE,
            round=round,
            rank=self.rank,
            duration=duration,
            bytes=size,
            metrics=evaluation.metrics,
            seconds=evaluation.seconds,
        )
        self.account.carried("evaluation", size)
        if self._is_busy:
            self._explain(evaluation.seconds, "evaluate")
        self._go_on_training()

    def account_for_trains(self) -> None:
        """It is busy while it has any to answer, once it has its first weights."""
        is_busy = bool(self.state.trains)
        if self.state.outbox.has_delivered_base and is_busy != self._is_busy:
            self._is_busy = is_busy
            self._explained_at = time.monotonic()
            self.account.enter(self.rank, "busy" if is_busy else "idle")

    # Ending.

    def retired(self) -> None:
        self.account.leave(self.rank)
        self.worker.ended("FINISHED", exit_code=0)

    def lost(self, failure: WorkerFailure) -> None:
        logger.info("%s: lost, %s: %r", self.name, failure.reason, failure.headline)
        if self._is_busy:  # what it had trained since its last update is lost with it
            self._explain(time.monotonic() - self._explained_at, "recover")
        self.account.enter(self.rank, "recover")
        self._print(self._masker.flush())
        self.timeline.flush_worker(self.rank)
        doing = self._doing
        cut_off = "update cut off: " if doing.kind == Kind.PULL and failure.reason != "protocol" else ""
        self.recorder.event(
            doing.kind,
            round=doing.round,
            rank=self.rank,
            duration=None if doing.kind == Kind.LOST else time.time() - doing.since,
            error=cut_off + failure.headline,
            output=self._last_line,
        )
        self.worker.ended("FAILED", failure.reason, str(failure), failure.exit_code)

    @property
    def _overlaps(self) -> bool:
        return self.state.model().versions.overlaps

    def _explain(self, seconds: float, activity: Activity) -> None:
        self.account.move(seconds, activity)
        self._explained_at = time.monotonic()

    def _do(self, kind: Kind, round: int | None = None) -> None:
        self._doing = Doing(kind, round, time.time())

    def _go_on_training(self) -> None:
        if train := self.state.oldest_train:
            self._do(Kind.TRAIN, train.round)
        else:
            self._do(Kind.LOST)
