"""What the state knows of each worker, and of each interval that is open."""

import math
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.core.ledger import NO_EFFORT, Effort
from scheduler_app.protocol.messages import Interval, Range, Train, Update


class Phase(Enum):
    WAITING = auto()  # for its next start
    STARTING = auto()
    IDLE = auto()  # ready, with nothing to train on yet
    JOINING = auto()  # fetching the weights while the others train
    TRAINING = auto()
    LAGGING = auto()  # passed over or evaluating, and not heard from since
    GIVEN_UP = auto()
    # The rest are a script's.
    FINISHING = auto()  # its loop is over, and it waits for the final weights
    ENDING = auto()  # it has them, and runs the rest of its script
    ENDED = auto()


ABSENT = (Phase.WAITING, Phase.STARTING, Phase.GIVEN_UP)
UNTRAINED = (Phase.IDLE, Phase.JOINING)
AT_WORK = (Phase.TRAINING, Phase.FINISHING)  # a script's worker that merges wait for


@dataclass(frozen=True)
class Arrival:
    """An update, with the data that it used."""

    interval: int
    update: Update
    effort: Effort  # of the worker's updates up to this one
    ranges: list[Range]


@dataclass
class Work:
    """What a worker has been given and has done. It all goes back if the worker is lost or reset."""

    asked: dict[int, Train] = field(default_factory=dict)  # and not answered, by id
    dealt_through: int = -1  # an interval's number
    lease: list[Range] = field(default_factory=list)  # that no update has used yet
    unreported: list[Arrival] = field(default_factory=list)  # in a round's record
    unsettled: list[Arrival] = field(default_factory=list)  # some fragment still lacks their training
    effort: Effort = NO_EFFORT  # of all its updates
    merged: dict[int, Effort] = field(default_factory=dict)  # how much of that each fragment has
    missed: set[int] = field(default_factory=set)  # fragments whose last merge passed it over
    # The rest is a script's.
    step: int | None = None  # of its loop, at its last update
    hurried_through: int = -1  # an interval's number, once that loop is over
    tallied: Effort = NO_EFFORT  # by the figures of all its updates
    rows_counted: int = 0  # as trained

    @property
    def untrained(self) -> list[Range]:
        return [*self.lease, *(ranges for arrival in self.unsettled for ranges in arrival.ranges)]

    def report(self, *, through: int) -> list[Update]:
        """Its updates up to that interval that no round's record has yet."""
        updates = [arrival.update for arrival in self.unreported if arrival.interval <= through]
        del self.unreported[: len(updates)]
        return updates

    def go_back(self, steps: int) -> None:
        """For a script, whose steps count as its samples."""
        self.effort -= Effort(steps, steps)
        self.unsettled = [
            arrival if arrival.effort.steps <= self.effort.steps else replace(arrival, effort=self.effort)
            for arrival in self.unsettled
        ]


@dataclass
class Worker:
    rank: int
    phase: Phase = Phase.WAITING
    start_at: float = -math.inf
    work: Work = field(default_factory=Work)
    dataset_size: int | None = None
    steps_per_second: float | None = None
    # The rest is since its last merged update.
    failure: WorkerFailure | None = None
    failures: int = 0
    repeats: int = 0  # of the same fault
    absences: int = 0
    diverged: bool = False

    def owes(self, interval: Interval) -> bool:
        return any(train.number == interval.number for train in self.work.asked.values())

    def book(self, train: Train, update: Update, effort: Effort, used: list[Range]) -> None:
        """An update answers its Train, and all earlier ones."""
        work = self.work
        work.asked = {id: later for id, later in work.asked.items() if id > train.id}
        work.effort += effort
        if effort.samples:
            arrival = Arrival(train.number, update, work.effort, used)
            work.unreported.append(arrival)
            work.unsettled.append(arrival)

    def note_presence(self, train: Train, update: Update) -> None:
        """It has taken part in the round, although with no steps."""
        self.work.unreported.append(Arrival(train.number, update, self.work.effort, []))

    def note_speed(self, update: Update) -> None:
        if update.steps and update.seconds > 1e-6:
            self.steps_per_second = min(update.steps / update.seconds, 1e6)

    def forgive(self) -> None:
        self.failure = None
        self.failures = self.repeats = self.absences = 0
        self.diverged = False


@dataclass
class OpenInterval:
    interval: Interval
    is_replay: bool = False
    began: set[int] = field(default_factory=set)  # ranks whose update is on its way, or here
    weights: dict[int, int] = field(default_factory=dict)  # of the updates that are here; 0 for an empty one
    efforts: dict[int, Effort] = field(default_factory=dict)  # of each worker's updates, up to that one
    steps: int = 0  # the most that a worker took in it
    reached: int = 0  # the furthest step of a script's worker in it
    seconds: float | None = None  # that it took the first worker to train through it
    last_began_at: float = 0.0
    last_arrived_at: float = 0.0
    quorum_began_at: float | None = None
    hurry_at: float | None = None
    pass_over_at: float | None = None

    @property
    def contributions(self) -> dict[int, int]:
        """The weights of the updates that count, in the order of their ranks."""
        return {rank: weight for rank, weight in sorted(self.weights.items()) if weight}

    def note_sender(self, rank: int, now: float) -> None:
        self.began.add(rank)
        self.last_began_at = now

    def take(self, worker: Worker, update: Update, now: float, *, counts: bool) -> None:
        """An update that has been booked. It weighs as much as the samples that a fragment still lacks."""
        work = worker.work
        merged = min(work.merged.get(fragment, NO_EFFORT).samples for fragment in self.interval.fragments)
        self.efforts[worker.rank] = work.effort
        self.weights[worker.rank] = work.effort.samples - merged if counts else 0
        self.steps = max(self.steps, update.steps)
        self.last_arrived_at = now

    def forget(self, rank: int) -> None:
        self.began.discard(rank)
        self.weights.pop(rank, None)
        self.efforts.pop(rank, None)

    def claim_efforts(self, fragment: int, workers: dict[int, Worker]) -> dict[int, Effort]:
        """The training that each update brings to the fragment, which counts as merged from now on."""
        efforts = {}
        for rank in self.contributions:
            merged = workers[rank].work.merged
            efforts[rank] = self.efforts[rank] - merged.get(fragment, NO_EFFORT)
            merged[fragment] = self.efforts[rank]
        return efforts
