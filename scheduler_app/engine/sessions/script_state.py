"""What state.py has more to know of a worker that runs a script. No I/O, clock or tensors."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from scheduler_app.engine.core import events
from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.core.in_step import InStep
from scheduler_app.engine.sessions.outbox import Model, Outbox
from scheduler_app.engine.sessions.state import (
    CountExact,
    Order,
    ReadOwnWeights,
    ReadState,
    Receipt,
    SessionState,
)
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.contract import MAX_SCRIPT_BYTES
from scheduler_app.protocol.frames import Bytes, ProtocolError


class ScriptSessionState(SessionState):
    def __init__(self, rank: int, pacing: InStep, outbox: Outbox, model: Callable[[], Model]) -> None:
        super().__init__(rank, pacing.run, outbox, model)
        self.pacing = pacing
        self.has_final = False
        self._is_past_training = False  # it had its final weights from an earlier coordinator
        self._fetches_weights = False

    @property
    def has_said_ready(self) -> bool:
        return hasattr(self, "ready")

    @property
    def goes_on(self) -> bool:
        """Its script was joined to an earlier coordinator, and has not started again."""
        return self._is_past_training or (self.has_said_ready and self.ready.step is not None)

    def settles_the_start(self, *, is_over: bool) -> bool:
        """Whether worker 0 has shown which checkpoint the run goes on from: the newest if it `goes_on`.

        A script that has raised is tried again first. Loading a restore point drops the later records, and a
        resume with a mistyped argument must not cost those.
        """
        failure = self.run.workers[0].failure
        has_raised = bool(failure and failure.signature)
        return self.has_said_ready or (is_over and not has_raised)

    def note_past_training(self) -> None:
        self._is_past_training = True
        self.has_final = True

    def announce(self) -> list[events.Event]:
        """Raises WorkerFailure for a script that cannot go on from where it is."""
        if self.goes_on and not self._can_be_taken_over():
            raise WorkerFailure("stale", "its script had gone on without the others, and must start again")
        if self._is_past_training:
            return [events.ScriptPastTraining(self.rank)]
        # Nobody passes a script's worker over, so a latecomer enters only once it has the weights.
        self._fetches_weights = bool(self.run.open) and self.model().versions.overlaps
        if self._fetches_weights:
            self.describe_model()
            self.outbox.follow(self.model())
            return []
        return super().announce()

    def follow_new_model(self) -> list[events.Event]:
        """Nobody is training now, so a latecomer holds nobody up."""
        return super().follow_new_model() + self._end_fetching()

    def send_restore(
        self, step: int, name: str, sizes: list[int], state: Iterable[Bytes], *, prefix: str
    ) -> None:
        # A trainer's place in its data is the same on every worker.
        cursor = max(self.run.progress.cursors.values(), default=(0, 0))
        self.outbox.put(m.Restore(step, list(self.run.ledger.behind), cursor, name, sizes, prefix), state)

    def send_final(self, step: int) -> int:
        """Returns the bytes of the weights."""
        data = self.model().exact_bytes()
        size = sum(map(len, data))
        self.describe_model()
        self.outbox.put(m.Final(size, step), data)
        self.has_final = True
        return size

    def take(self, message: m.FromWorker) -> list[events.Event | Order]:
        match message:
            case m.Looking():
                return [events.WorkerLooking(self.rank, message.step)]
            case m.Finishing():
                return [events.WorkerFinishing(self.rank, message.step)]
            case m.WantExact() if self.has_trained:
                data = self.model().exact_bytes()
                size = sum(map(len, data))
                self.outbox.put(m.Exact(size), data)
                return [CountExact(size)]
            case m.Weights() if self.has_final and self.rank == 0:
                return [ReadOwnWeights(message)]
            case m.Kept() if self.has_trained or self.has_final:
                if (
                    not self.pacing.expects_state(self.rank, message.step)
                    or sum(message.sizes) > MAX_SCRIPT_BYTES
                ):
                    raise ProtocolError("a state that it was not asked for")
                return [ReadState(message)]
        return super().take(message)

    def take_receipt(self, receipt: m.Synced) -> Receipt:
        taken = super().take_receipt(receipt)
        if self._fetches_weights and self.outbox.has_delivered_base:
            return replace(taken, events=taken.events + self._end_fetching())
        return taken

    def has_finite_loss(self, update: m.Update) -> bool:
        """A script need not log one."""
        return True

    def lacks_samples(self, update: m.Update) -> bool:
        """A script need not have samples that we can count."""
        return False

    def _end_fetching(self) -> list[events.Event]:
        if not self._fetches_weights:
            return []
        self._fetches_weights = False
        return super().announce()

    def _can_be_taken_over(self) -> bool:
        if self._is_past_training and self.pacing.scripts.has_attached:
            return True
        step = self.ready.step
        if step is None or self.ready.was_outrun:
            return False
        return self.pacing.can_take_over(step) and self.has_built_the_runs_model
