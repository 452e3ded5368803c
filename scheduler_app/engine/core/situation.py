"""The facts of a run that its decisions go by. The state, its pacing and its data plan share one."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

from scheduler_app.engine.core.commands import Command, StartEvaluation
from scheduler_app.engine.core.ledger import Ledger
from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.core.roster import ABSENT, OpenInterval, Phase, Worker
from scheduler_app.engine.core.schedule import Length, Schedule
from scheduler_app.protocol.messages import Cursor


@dataclass(frozen=True)
class Policy:
    """The settings that the decisions depend on."""

    length: Length
    nodes: int
    min_nodes: int
    max_restarts: int
    node_wait: float
    lr: float = 0.0
    processes: int = 1
    batch_size: int = 1
    accumulate: int = 1
    best: str | None = None
    patience: int | None = None
    resumes: bool = False
    keep_every: int | None = None
    may_merge_on_node: bool = False


@dataclass(frozen=True)
class Timeouts:
    """In seconds."""

    link: float
    setup: float
    stall: float
    round: float | None
    orphan: float


class Situation:
    schedule: Schedule  # once it has a model

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.workers = {rank: Worker(rank) for rank in range(policy.nodes)}
        self.progress = Progress()
        self.ledger = Ledger(0, 1)
        self.open: deque[OpenInterval] = deque()
        self.has_started = False
        self.has_model = False
        self.needs_weights = False  # a worker's, in place of the checkpoint's
        self.is_merging = False
        self.is_round_open = False
        self.is_starting_over = False  # another Situation will follow, so nothing more is decided in this one
        self.model_source: int | None = None  # the rank that was asked for the first weights
        self.evaluation: StartEvaluation | None = None  # that is under way
        self.furthest_step = 0  # that was merged, also before a script started over
        self.careful_until = (
            0.0  # the round before which workers check each step for values that are not finite
        )

        # The rest is of the event that is being handled.
        self.now = 0.0
        self.commands: list[Command] = []
        self.wake_at = math.inf

    def command(self, command: Command) -> None:
        self.commands.append(command)

    def is_time(self, deadline: float | None) -> bool:
        """If not, asks to be woken then."""
        if deadline is None:
            return False
        if self.now < deadline:
            self.wake_at = min(self.wake_at, deadline)
        return self.now >= deadline

    def change_progress(self, **changes: Any) -> None:
        self.progress = self.progress.model_copy(update=changes)

    @property
    def live(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.phase not in ABSENT]

    @property
    def remaining(self) -> list[Worker]:
        """Those that are here, or will be started again."""
        return [worker for worker in self.workers.values() if worker.phase is not Phase.GIVEN_UP]

    def workers_in(self, *phases: Phase) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.phase in phases]

    @property
    def is_all_planned(self) -> bool:
        """No interval will follow those that are open."""
        return self.has_model and self.schedule.is_over

    @property
    def may_save(self) -> bool:
        """During a merge the progress is ahead of the weights. The round's end then saves it."""
        return not self.is_merging

    def open_interval(self, number: int) -> OpenInterval | None:
        """None once it has been merged, or made void."""
        for opened in self.open:
            if opened.interval.number == number:
                return opened
        return None

    def cursors_of(self, rank: int) -> list[Cursor]:
        first = rank * self.policy.processes
        processes = range(first, first + self.policy.processes)
        return [self.progress.cursors.get(process, (0, 0)) for process in processes]
