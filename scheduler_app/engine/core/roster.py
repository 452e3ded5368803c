"""What the state knows of each worker, and of each interval that is open."""

import math
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from scheduler_app.engine.core.ledger import Effort
from scheduler_app.engine.core.vocabulary import WorkerFailure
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
    effort: Effort = field(default_factory=Effort)  # of all its updates
    step: int | None = None  # of a script's loop, at its last update
    merged: dict[int, Effort] = field(default_factory=dict)  # how much of that each fragment has
    missed: set[int] = field(default_factory=set)  # fragments whose last merge passed it over

    @property
    def untrained(self) -> list[Range]:
        return [*self.lease, *(ranges for arrival in self.unsettled for ranges in arrival.ranges)]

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
    last_began_at: float | None = None
    quorum_began_at: float | None = None
    hurry_at: float | None = None
    pass_over_at: float | None = None
