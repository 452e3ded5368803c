"""The session of a worker that runs a script, which starts before it joins and goes on after it finishes."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from scheduler_app.engine.attempt import Attempt
from scheduler_app.engine.core import events
from scheduler_app.engine.core.commands import Sendable
from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.core.in_step import InStep
from scheduler_app.engine.core.roster import Phase
from scheduler_app.engine.sessions.data_feed import RunData
from scheduler_app.engine.sessions.lending import HandingOver, lend
from scheduler_app.engine.sessions.post import Posting
from scheduler_app.engine.sessions.script_state import ScriptSessionState
from scheduler_app.engine.sessions.script_trial import Trial
from scheduler_app.engine.sessions.session import Sessions, WorkerSession
from scheduler_app.engine.sessions.state import Order, ReadOwnWeights, ReadState
from scheduler_app.engine.storage.restore_points import KeptState
from scheduler_app.errors import RunFailed
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.contract import LARGEST_LENT_MOMENTS, MAX_PROCESSES

FILES_SECONDS = 3.0
EXIT_SECONDS = 10.0  # that a script which has raised gets for its exit handlers
SAME_BATCHES = (
    "Workers train on the same batches, so more of them gain nothing. Add `loader = run.shard(loader)` after "
    "join, or draw batches with a seed that depends on run.rank."
)
OTHER_ORDERS = (
    "The loader gives its rows in another order on each worker, so some would be trained twice and some "
    "never. Its sampler draws from a generator that it makes without a seed, or from one that depends on "
    "the rank. Let it draw from `random`, `torch` or `numpy.random`, or keep its generator in an attribute."
)
RECENT_ORDERS = 16


class ScriptSession(WorkerSession):
    state: ScriptSessionState
    handovers: HandingOver

    def __init__(
        self, rank: int, attempt: Attempt, peers: Sessions, data: RunData, pacing: InStep, state_prefix: str
    ) -> None:
        self.pacing = pacing
        super().__init__(rank, attempt, peers, data)
        self.state_prefix = state_prefix
        self.planned_steps: int | None = None
        self.fingerprints: set[str] = set()
        self.orders: dict[str, str] = {}  # of its latest passes
        self.is_done = False  # its script has ended, and its files are in
        self._has_exited = asyncio.Event()
        self._has_started = False
        self._is_ending = False
        self._lending: set[str] = set()  # tickets
        self.trial = Trial(attempt, self.state) if attempt.assignment.settings.steps else None
        if rank == 0:
            self.files.on_fetched = self._note_files

    def make_state(self) -> ScriptSessionState:
        return ScriptSessionState(self.rank, self.pacing, self.outbox, lambda: self.attempt.model.merger)

    @property
    def settles_the_start(self) -> bool:
        return self.state.settles_the_start(is_over=self.tasks.are_over)

    def send(self, message: Sendable) -> None:
        if isinstance(message, m.Collected):  # it must not wait behind weights
            self.tasks.start(self.handovers.answer(self, message))
        else:
            super().send(message)

    def send_restore(self, step: int) -> None:
        attempt = self.attempt
        kept = None if self.state.goes_on else attempt.model.checkpoints.state
        sizes = self._parts_it_lacks(kept) if kept else []
        attempt.account.carried("first weights", sum(sizes))
        data = kept.read(attempt.assignment.folder, sum(sizes)) if kept and sizes else ()
        self.state.send_restore(step, kept.name if kept else "", sizes, data, prefix=self.state_prefix)

    def _parts_it_lacks(self, kept: KeptState) -> list[int]:
        if kept.name in self.state.ready.kept:
            return []
        all_but_moments, moments = kept.sizes
        is_latecomer = self.rank and any(other.state.has_trained for other in self._others())
        if is_latecomer and moments > LARGEST_LENT_MOMENTS:  # the others would wait too long
            return [all_but_moments]
        return kept.sizes

    def send_final(self, step: int) -> None:
        self.attempt.account.carried("final weights", self.state.send_final(step))
        self.attempt.account.set_cause("evaluate", True)
        self.attempt.account.enter(self.rank, "idle")  # after a save at its last step, a Train is still open

    async def perform(self, order: Order, posting: Posting | None) -> None:
        if isinstance(order, ReadState) and posting:
            await self._take_posted_state(order.message, posting)
        elif isinstance(order, ReadState):
            await self._read_state(order.message)
        elif isinstance(order, ReadOwnWeights):
            await self._read_own_weights(order.message)
        else:
            await super().perform(order, posting)

    async def _read_own_weights(self, reply: m.Weights) -> None:
        from scheduler_app.engine.sessions.weights import receive_first_weights  # it needs torch

        attempt, layout = self.attempt, self.attempt.model.merger.layout
        snapshot, _ = await receive_first_weights(self.link, reply, layout, attempt.assignment.settings)
        attempt.account.carried("final weights", reply.size)
        await attempt.model.checkpoints.save()  # the last merge and its state, for an extension
        await attempt.model.reshape(layout, replace(snapshot, progress=attempt.run.progress), attempt.run)
        await attempt.model.checkpoints.save()

    async def _read_state(self, message: m.Kept) -> None:
        attempt, checkpoints = self.attempt, self.attempt.model.checkpoints
        began = time.monotonic()
        size = sum(message.sizes)
        path = checkpoints.new_name("state", "bin")
        name = f"{self.state_prefix}-{message.step}"
        kept = await KeptState.receive(checkpoints.folder, path, name, message, self.link.data(size))
        kept = replace(kept, only_extends=self._is_past_its_own_end)
        attempt.account.carried("state", size)
        checkpoints.offer_state(kept, attempt.run.progress, awaits_files=self.rank == 0)
        self.tell(events.StateKept(message.step, message.seconds + time.monotonic() - began))
        attempt.replied.set()

    @property
    def _is_past_its_own_end(self) -> bool:
        """A trainer that started from its state now would train on, although it may have stopped early."""
        return self.state.has_final and self.state.ready.restarts != "in place"

    async def _take_posted_state(self, message: m.Kept, posting: Posting) -> None:
        """It comes home in the background, unless a latecomer waits for it."""
        elsewhere, began = self.peers.merging_elsewhere, time.monotonic()
        assert elsewhere
        name = f"{self.state_prefix}-{message.step}"
        at_once = bool(self.attempt.run.workers_in(Phase.IDLE))
        is_at_hand = await elsewhere.take_state(
            posting, message, name, at_once=at_once, only_extends=self._is_past_its_own_end
        )
        seconds = message.seconds + time.monotonic() - began
        self.tell(events.StateKept(message.step, seconds, is_at_hand, elsewhere.seconds_between_checkpoints))
        self.attempt.replied.set()

    def take_notice(self, notice: m.Notice) -> None:
        match notice:
            case m.Started() if not self._has_started:
                self._take_start(notice)
            case m.PastTraining() if self.attempt.assignment.attempt > 1 or self.takes_over:
                self.state.note_past_training()
            case m.Collective():
                self.note_progress()
                self.tell(events.CollectiveArrived(self.rank, notice))
            case m.WantFile():
                self._lend(notice)
            case m.Planned():
                self._take_plan(notice.steps)
                if self.trial:
                    self.trial.note_plan(notice)
            case m.LoneSteps() if self.trial:
                self.trial.end_with(notice)
            case m.FirstStep():
                self.fingerprints = set(notice.fingerprints)
                if any(self.fingerprints & other.fingerprints for other in self._others()):
                    self.attempt.timeline.warn(SAME_BATCHES)
            case m.CannotGoOn():
                advice = self.record.masked(notice.advice)
                self.attempt.timeline.warn(advice)
                self.tell(events.LoopCannotGoOn(advice))
            case m.Printed() if self._has_started:
                self.note_progress()
                super().take_notice(notice)
            case m.Order():
                self._take_order(notice)
            case m.Result() if self in self.peers.live[:1]:
                self.tell(events.ResultLogged(self.rank, self.record.masked_names(notice.metrics)))
            case m.Error() if self._has_started and notice.signature:
                failure = WorkerFailure("job_error", self.record.masked(notice.text), 1, notice.signature)
                self._end_after(failure, shows_output=notice.signature.startswith("SystemExit"))
            case m.Exited() if self._has_started and notice.code >= 0:
                self._has_exited.set()
                text = f"The script exited with status {notice.code}."
                exit_failure = WorkerFailure("job_error", text, notice.code, text) if notice.code else None
                self._end_after(exit_failure, shows_output=True)
            case _:
                super().take_notice(notice)

    def is_timed(self) -> bool:
        return not self._is_ending

    def long_work(self) -> str | None:
        """A script that has started reports whenever it does not stand still."""
        if self.state.has_final:
            return "standing still after its training"
        return None if self._has_started and not self.awaits_reply else super().long_work()

    def _others(self) -> list["ScriptSession"]:
        return [peer for peer in self.peers.live if peer is not self and isinstance(peer, ScriptSession)]

    def _take_start(self, started: m.Started) -> None:
        assert self.placement
        self._has_started = True
        self.files.may_have_some = True
        self.note_start(self.placement, started.pids, started.environment)
        self.tell(events.ScriptStarted(self.rank))
        if self.rank == 0:
            self.tasks.start(self._keep_collecting())
        if self.trial:
            self.tasks.start(self.trial.end_if_it_takes_no_steps())

    def _take_order(self, order: m.Order) -> None:
        self.orders = dict([*self.orders.items(), (order.name, order.digest)][-RECENT_ORDERS:])
        if any(other.orders.get(order.name, order.digest) != order.digest for other in self._others()):
            raise RunFailed("job_error", OTHER_ORDERS)

    def _take_plan(self, steps: int) -> None:
        self.planned_steps = steps
        self.attempt.recorder.planned(steps)
        unequal = [other for other in self._others() if other.planned_steps not in (None, steps)]
        for other in unequal[:1]:
            self.attempt.timeline.warn(
                f"Worker {self.rank} plans {steps:,} steps and worker {other.rank} {other.planned_steps:,}, "
                "so one will train on alone. Split the data with `loader = run.shard(loader)`."
            )

    # Files, and the script's end.

    def _lend(self, request: m.WantFile) -> None:
        """It asks again and again until the file is there."""

        async def lend_once() -> None:
            await lend(self, request, self.handovers)
            self._lending.remove(request.ticket)

        self.note_progress()
        if request.ticket not in self._lending and len(self._lending) < MAX_PROCESSES:
            self._lending.add(request.ticket)
            self.tasks.start(lend_once())

    async def _keep_collecting(self) -> None:
        took = 0.0
        while not self._is_ending:
            await asyncio.sleep(max(FILES_SECONDS, took))  # files get half of the link at most
            began = time.monotonic()
            await self.files.fetch("finished")
            took = time.monotonic() - began

    async def _note_files(self, until: float) -> None:
        if self.attempt.has_model:
            await self.attempt.model.checkpoints.note_files(until)

    def _end_after(self, failure: WorkerFailure | None, *, shows_output: bool) -> None:
        if not self._is_ending:
            self._is_ending = True
            self.tasks.start(self._fail_with(failure, shows_output) if failure else self._end_well())

    async def _end_well(self) -> None:
        def is_its_turn() -> bool:
            return all(other.is_done for other in self._others() if other.rank == 0)

        # The first worker's files go first, which spares the others sending the same ones. But their machines
        # must not bill through a long ending of that one.
        with suppress(TimeoutError):
            await asyncio.wait_for(self.attempt.until(is_its_turn), EXIT_SECONDS)
        await self.files.fetch("all")
        await self.post.await_deposits()
        if self.tasks.are_over:  # it was lost first
            return
        self.attempt.files.ended_ranks.add(self.rank)
        self.is_done = True
        self.attempt.replied.set()
        self.tell(events.ScriptEnded(self.rank))

    async def _fail_with(self, failure: WorkerFailure, shows_output: bool) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_exited.wait(), EXIT_SECONDS)
        if shows_output:
            failure.add_output(self.record.tail)
        raise failure
