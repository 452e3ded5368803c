"""What the driver, the aggregator and the sessions of one attempt share."""

import asyncio
import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from scheduler_app.engine.clock import AwakeClock
from scheduler_app.engine.core.commands import Command
from scheduler_app.engine.core.events import Event, TimePassed, WorkerLost
from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.core.state import RunState
from scheduler_app.engine.files.job_files import RunFiles
from scheduler_app.engine.ports import Assignment, Placer, Recorder
from scheduler_app.engine.records.account import Account
from scheduler_app.engine.records.timeline import Timeline
from scheduler_app.engine.tasks import Tasks

if TYPE_CHECKING:  # it needs torch, which loads while the workers start
    from scheduler_app.engine.shared_model import SharedModel

logger = logging.getLogger(__name__)


class Attempt:
    model: "SharedModel"  # once `has_engine` is set

    def __init__(
        self,
        assignment: Assignment,
        placer: Placer,
        recorder: Recorder,
        state: RunState,
        perform: Callable[[Command], None],
    ) -> None:
        self.assignment = assignment
        self.placer = placer
        self.recorder = recorder
        self.run = state.run
        self.clock = AwakeClock()
        self.timeline = Timeline(recorder)
        self.account = Account(assignment.account)
        self.files = RunFiles(assignment, self.timeline)
        self.tasks = Tasks[str]()
        self.has_engine = asyncio.Event()  # torch is loaded, and the checkpoint too if there is one
        self.replied = asyncio.Event()  # a worker has answered a request, or has been lost
        self.is_handing_over = False  # its workers, to the next driver of this attempt
        self._state = state
        self._perform = perform
        self._timer: asyncio.TimerHandle | None = None
        self._building: dict[int, str] = {}  # what each of those ranks is doing

    @property
    def has_model(self) -> bool:
        return self.has_engine.is_set() and self.model.is_loaded

    def tell(self, event: Event) -> None:
        """Gives the state an event, and has its commands performed."""
        if self.tasks.are_over:
            return
        name, now = self.assignment.folder.name, self.clock.now()
        try:
            logger.debug("%s: %.400s", name, event)
            for command in self._state.handle(event, now):
                logger.debug("%s: -> %.400s", name, command)
                self._perform(command)
        except Exception as error:  # it ends the run, not the session that brought the event
            self.tasks.fail(error)
        if self._timer:
            self._timer.cancel()
        if self.run.wake_at < math.inf:
            self._timer = asyncio.get_running_loop().call_later(
                self.run.wake_at - now, self.tell, TimePassed()
            )

    def report_loss(self, rank: int, failure: WorkerFailure) -> None:
        woke_at = self.clock.woke_at
        after_sleep = woke_at is not None and self.clock.now() - woke_at < self.assignment.link_timeout
        self.tell(WorkerLost(rank, failure, after_sleep))

    async def until(self, condition: Callable[[], bool]) -> None:
        """For a condition that only a worker's reply or loss can bring about."""
        while not condition():
            self.replied.clear()
            await self.replied.wait()

    def show_start(self, rank: int, state: str, text: str) -> None:
        if state == "BUILDING":
            self._building[rank] = text
        else:
            self.forget_start(rank)
        if self.run.has_started:
            return
        if self._building:
            self.recorder.state("BUILDING", self._building[min(self._building)])
        else:
            self.recorder.state("STARTING", "")

    def forget_start(self, rank: int) -> None:
        self._building.pop(rank, None)
