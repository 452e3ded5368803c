"""The session of a worker that runs a script, which starts before it joins and goes on after it finishes."""

import asyncio
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from scheduler_app.engine.core import vocabulary as v
from scheduler_app.engine.core.vocabulary import WorkerFailure
from scheduler_app.engine.ports import Placement
from scheduler_app.engine.sessions.session import WorkerSession
from scheduler_app.engine.storage.restore_points import KeptState
from scheduler_app.errors import RunFailed
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.contract import LARGEST_LENT_MOMENTS, MAX_SCRIPT_BYTES
from scheduler_app.protocol.frames import ProtocolError

if TYPE_CHECKING:
    from scheduler_app.engine.script_driver import ScriptDriver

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
    driver: "ScriptDriver"

    def __init__(self, rank: int, driver: "ScriptDriver") -> None:
        super().__init__(rank, driver)
        self.planned_steps: int | None = None
        self.fingerprints: set[str] = set()
        self.orders: dict[str, str] = {}  # of its latest passes
        self.is_done = False  # its script has ended, and its files are in
        self.has_exited = asyncio.Event()
        self._placement: Placement | None = None
        self._has_started = self._fetches_weights = self._has_final = self._is_ending = False
        self._ready_at: int | None = None  # the step, if it was training under an earlier coordinator
        self._has_said_ready = False
        self._is_past_training = False  # it had its final weights from an earlier coordinator

    @property
    def is_known(self) -> bool:
        """Whether `goes_on` can be told yet."""
        return self._has_said_ready or self._tasks.are_over

    @property
    def goes_on(self) -> bool:
        """Its script was joined to an earlier coordinator, and has not started again."""
        return self._is_past_training or self._ready_at is not None

    async def note_files(self, *, until: float) -> None:
        if self.rank == 0 and self.driver.has_aggregator.is_set() and self.driver.aggregator.has_model:
            await self.driver.aggregator.checkpoints.note_files(until)

    def send_restore(self, step: int) -> None:
        driver, kept = self.driver, self.driver.aggregator.checkpoints.state
        cursor = driver.state.cursor
        kept = None if self.goes_on else kept
        sizes = [] if kept is None or kept.name in self.ready.kept else kept.sizes
        is_latecomer = self.rank and any(other.has_trained for other in self._others())
        if sizes and is_latecomer and sizes[1] > LARGEST_LENT_MOMENTS:
            sizes = sizes[:1]
        self.account.carried("first weights", sum(sizes))
        data = kept.read(self.assignment.folder, sum(sizes)) if kept and sizes else ()
        self.outbox.put(m.Restore(step, cursor, kept.name if kept else "", sizes, driver.state_prefix), data)

    def send_final(self, step: int) -> None:
        data = self.driver.aggregator.model.exact_bytes()
        self.account.carried("final weights", size := sum(map(len, data)))
        self.account.set_cause("evaluate", True)
        self.describe_model()
        self.outbox.put(m.Final(size, step), data)
        self._has_final = True

    async def _get_ready(self, placement: Placement) -> None:
        self._placement = placement
        await super()._get_ready(placement)

    def _note_ready(self, ready: m.Ready) -> None:
        self._has_said_ready, self._ready_at = True, ready.step
        self.driver.replied.set()

    def _announce(self) -> None:
        """Nobody passes a script's worker over, so a latecomer enters only once it has the weights."""
        state, aggregator = self.driver.state, self.driver.aggregator
        if self.goes_on and not (
            (self.driver.has_attached and self._is_past_training) or self._fits_the_run()
        ):
            raise WorkerFailure("stale", "its script had gone on without the others, and must start again")
        self._fetches_weights = bool(state.open) and aggregator.model.overlaps
        if self._is_past_training:
            self._tell(v.ScriptPastTraining(self.rank))
        elif self._fetches_weights:
            self.describe_model()
            self.outbox.follow(aggregator.model)
        else:
            super()._announce()

    def _fits_the_run(self) -> bool:
        """Whether a script that is still training can be taken over."""
        driver, step = self.driver, self._ready_at
        specs = list(map(vars, driver.aggregator.model.layout.specs))
        is_in_time = driver.has_attached and driver.state.can_take_over
        return (
            is_in_time
            and step is not None
            and step >= driver.state.ledger.step
            and specs == list(map(vars, self.ready.tensors))
        )

    def describe_model(self, *, anew: bool = False) -> None:
        super().describe_model(anew=anew)
        if anew and self._fetches_weights:  # nobody is training now
            self._fetches_weights = False
            super()._announce()

    def _take_receipt(self, receipt: m.Synced) -> None:
        super()._take_receipt(receipt)
        if self._fetches_weights and self.outbox.has_delivered_base:
            self._fetches_weights = False
            super()._announce()

    async def _take_message(self, message: m.FromWorker) -> None:
        match message:
            case m.Looking():
                self._tell(v.WorkerLooking(self.rank, message.step))
            case m.WantExact() if self.has_trained:
                data = self.driver.aggregator.model.exact_bytes()
                self.account.carried("evaluation", size := sum(map(len, data)))
                self.outbox.put(m.Exact(size), data)
            case m.Kept() if self.has_trained or self._has_final:
                await self._take_state(message)
            case m.Finishing():
                self._tell(v.WorkerFinishing(self.rank, message.step))
            case _:
                await super()._take_message(message)

    async def _take_state(self, message: m.Kept) -> None:
        driver, size, began = self.driver, sum(message.sizes), time.monotonic()
        checkpoints, state = driver.aggregator.checkpoints, driver.state
        is_at_its_merge = state.is_at_whole_merge and state.ledger.step == message.step and not state.merging
        if not (is_at_its_merge and self.rank == state.keeper and size <= MAX_SCRIPT_BYTES):
            raise ProtocolError("a state that it was not asked for")
        path, name = checkpoints.new_name("state", "bin"), f"{driver.state_prefix}-{message.step}"
        kept = await KeptState.receive(checkpoints.folder, path, name, [*message.sizes], self.link.data(size))
        self.account.carried("state", size)
        checkpoints.offer_state(kept, state.progress, awaits_files=self.rank == 0)
        self._tell(v.StateKept(message.step, message.seconds + time.monotonic() - began))
        driver.replied.set()

    def _take_notice(self, notice: m.Notice) -> None:
        match notice:
            case m.Started() if self._placement and not self._has_started:
                self._has_started = self.files.may_have_some = True
                self._record_start(self._placement, notice.pids, notice.environment)
                self._tell(v.ScriptStarted(self.rank))
                if self.rank == 0:
                    self._tasks.start(self._keep_collecting())
            case m.PastTraining() if self.assignment.attempt > 1 or self.takes_over:
                self._is_past_training = self._has_final = True
            case m.Planned():
                self._take_plan(notice.steps)
            case m.FirstStep():
                self.fingerprints = set(notice.fingerprints)
                if any(self.fingerprints & other.fingerprints for other in self._others()):
                    self.timeline.warn(SAME_BATCHES)
            case m.CannotGoOn():
                self.timeline.warn(advice := self._masker.whole(notice.advice))
                self._tell(v.LoopCannotGoOn(advice))
            case m.Printed() if self._has_started:
                self._progress_at = self.clock.now()
                super()._take_notice(notice)
            case m.Order():
                self._take_order(notice)
            case m.Result() if self in self.driver.live_sessions[:1]:
                self._tell(v.ResultLogged(self.rank, self._masked(notice.metrics)))
            case m.Error() if self._has_started and notice.signature:
                self._end_after(
                    WorkerFailure("job_error", self._masker.whole(notice.text), 1, notice.signature)
                )
            case m.Exited() if self._has_started and notice.code >= 0:
                self.has_exited.set()
                text = f"The script exited with status {notice.code}."
                self._end_after(WorkerFailure("job_error", text, notice.code, text) if notice.code else None)
            case _:
                super()._take_notice(notice)

    def _others(self) -> list["ScriptSession"]:
        return [
            session
            for session in self.driver.live_sessions
            if session is not self and isinstance(session, ScriptSession)
        ]

    def _take_order(self, order: m.Order) -> None:
        self.orders = dict([*self.orders.items(), (order.name, order.digest)][-RECENT_ORDERS:])
        if any(other.orders.get(order.name, order.digest) != order.digest for other in self._others()):
            raise RunFailed("job_error", OTHER_ORDERS)

    def _take_plan(self, steps: int) -> None:
        self.planned_steps = steps
        self.driver.recorder.planned(steps)
        if other := next(
            (other for other in self._others() if other.planned_steps not in (None, steps)), None
        ):
            self.timeline.warn(
                f"Worker {self.rank} plans {steps:,} steps and worker {other.rank} {other.planned_steps:,}, "
                "so one will train on alone. Split the data with `loader = run.shard(loader)`."
            )

    def _is_timed(self) -> bool:
        return not self._is_ending

    def _long_work(self) -> str | None:
        """A script that has started reports whenever it does not stand still."""
        if self._has_final:
            return "standing still after its training"
        return None if self._has_started and not self._replies else super()._long_work()

    async def _keep_collecting(self) -> None:
        took = 0.0
        while not self._is_ending:
            await asyncio.sleep(max(FILES_SECONDS, took))  # files get half of the link at most
            began = time.monotonic()
            await self.files.fetch("finished")
            took = time.monotonic() - began

    def _end_after(self, failure: WorkerFailure | None) -> None:
        async def end() -> None:
            if not failure:
                # The first worker's files go first, which spares the others sending the same ones.
                with suppress(
                    TimeoutError
                ):  # but its machine must not bill through a long ending of that one
                    async with asyncio.timeout(EXIT_SECONDS):
                        await self.driver.until(
                            lambda: not any(other.rank == 0 and not other.is_done for other in self._others())
                        )
                await self.files.fetch("all")
                if self._tasks.are_over:  # it was lost first
                    return None
                self.driver.files.ended_ranks.add(self.rank)
                self.is_done = True
                self.driver.replied.set()
                return self._tell(v.ScriptEnded(self.rank))
            with suppress(TimeoutError):
                await asyncio.wait_for(self.has_exited.wait(), EXIT_SECONDS)
            if failure.signature.startswith(("SystemExit", "The script exited")) and self._tail.strip():
                last = "\n".join(f"  {line}" for line in self._tail.strip().splitlines()[-5:])
                failure.args = (f"{failure}\nIt last printed:\n{last}",)
            raise failure

        if not self._is_ending:
            self._is_ending = True
            self._tasks.start(end())
