"""What sets a job's run apart from a script's: who is waited for, and what a loss means.

RunState calls these, in about the order in which they stand. hurrying.py has a job's, and in_step.py a
script's.
"""

from abc import ABC, abstractmethod

from scheduler_app.engine.core.commands import DropWorker
from scheduler_app.engine.core.data_plans import DataPlan
from scheduler_app.engine.core.events import Event
from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.core.roster import OpenInterval, Work, Worker
from scheduler_app.engine.core.situation import Situation
from scheduler_app.merging.orders import Blend
from scheduler_app.protocol.messages import Train, Update


class Pacing(ABC):
    def __init__(self, run: Situation, data: DataPlan) -> None:
        self.run = run
        self.data = data

    @abstractmethod
    def take(self, event: Event) -> None:
        """Sees every event, after the state has."""

    @abstractmethod
    def may_start(self) -> bool:
        """Whether those workers are there that the run cannot begin without, beyond its quorum."""

    @abstractmethod
    def needs_quorum(self) -> bool:
        """Whether fewer than `min_nodes` workers are a shortage now."""

    @abstractmethod
    def prepare(self) -> bool:
        """Does what is due between two merges. False while training has to wait for that."""

    @abstractmethod
    def may_deal(self) -> bool:
        """Whether there are enough workers to ask for intervals."""

    @abstractmethod
    def plan(self) -> None:
        """Opens as many intervals as may be open."""

    @abstractmethod
    def admit(self, *, all_start_afresh: bool) -> None:
        """Lets idle workers train, if they can come in now."""

    @abstractmethod
    def note_update(self, worker: Worker, train: Train, update: Update) -> None:
        """Its data has begun to arrive."""

    @abstractmethod
    def take_update(self, worker: Worker, train: Train, update: Update, *, finite: bool) -> None: ...

    @abstractmethod
    def hurry(self) -> None:
        """Tells workers that the others wait for them."""

    @abstractmethod
    def reset_the_empty(self, head: OpenInterval) -> bool:
        """True if it has made workers idle, which must be dealt to anew."""

    @abstractmethod
    def may_merge(self, head: OpenInterval) -> bool: ...

    @abstractmethod
    def count_steps(self, head: OpenInterval) -> dict[int, Blend]:
        """The interval is being merged. Moves the ledger on, and returns each fragment's blend."""

    @abstractmethod
    def after_merge(self, head: OpenInterval) -> None:
        """The merge has been commanded."""

    @abstractmethod
    def start_from_new_model(self, worker: Worker) -> None:
        """The model has been described anew, and every Train is void."""

    @abstractmethod
    def lose(self, worker: Worker, failure: WorkerFailure, *, after_sleep: bool = False) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """Every interval has been merged. It is called after each event, until it commands Finish."""

    def drop(self, worker: Worker, failure: WorkerFailure) -> None:
        self.run.command(DropWorker(worker.rank, failure))
        self.lose(worker, failure)

    def take_back(self, worker: Worker) -> None:
        """Makes void all of the worker's that has not been merged."""
        self.data.take_back(worker)
        worker.work = Work()
        for opened in self.run.open:
            opened.forget(worker.rank)
