"""What RunState is told."""

from dataclasses import dataclass

from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.core.schedule import Length
from scheduler_app.protocol.messages import Collective, Restarts, Update


@dataclass(frozen=True)
class TimePassed:
    """The first event, and the one that is due at `Situation.wake_at`."""


@dataclass(frozen=True)
class WorkerReady:
    rank: int
    dataset_size: int | None
    waits_for_all: bool = False  # its script could take in no latecomer
    step: int | None = None  # of a script that an earlier coordinator has left in its training
    restarts: Restarts = "in place"
    brings_weights: bool = False


@dataclass(frozen=True)
class WorkerLost:
    rank: int
    failure: WorkerFailure
    after_sleep: bool = False  # the coordinator has just woken up


@dataclass(frozen=True)
class MergerPlaced:
    pass


@dataclass(frozen=True)
class ModelLoaded:
    progress: Progress
    fragments: int


@dataclass(frozen=True)
class UpdateBegan:
    rank: int
    update: Update


@dataclass(frozen=True)
class UpdateArrived:
    rank: int
    update: Update
    finite: bool


@dataclass(frozen=True)
class Merged:
    pass


@dataclass(frozen=True)
class MergeDelivered:
    rank: int
    interval: int


@dataclass(frozen=True)
class Steered:
    length: Length
    nodes: int
    lr: float


@dataclass(frozen=True)
class ModelChanged:
    """A worker's tensors have changed role or shape."""


@dataclass(frozen=True)
class Reshaped:
    fragments: int


@dataclass(frozen=True)
class Evaluated:
    rank: int
    result: dict[str, float]


@dataclass(frozen=True)
class ScriptStarted:
    rank: int


@dataclass(frozen=True)
class ResultLogged:
    rank: int
    result: dict[str, float]


@dataclass(frozen=True)
class WorkerLooking:
    """It wants to see a merge at this step."""

    rank: int
    step: int


@dataclass(frozen=True)
class CollectiveArrived:
    rank: int
    collective: Collective


@dataclass(frozen=True)
class StateKept:
    """A script's state at this step has been taken."""

    step: int
    seconds: float  # that it cost
    is_at_hand: bool = True  # or else it is still on its way home, and no latecomer can start from it
    least_gap: float = 0.0  # seconds, before which another could not come home


@dataclass(frozen=True)
class NoCheckpoint:
    """The run has none that its script can start from."""


@dataclass(frozen=True)
class ScriptAttached:
    """Worker 0's script is still there, as an earlier coordinator left it."""


@dataclass(frozen=True)
class StateWanted:
    """The run is about to be stopped."""


@dataclass(frozen=True)
class LoopCannotGoOn:
    advice: str


@dataclass(frozen=True)
class WorkerFinishing:
    rank: int
    step: int


@dataclass(frozen=True)
class ScriptEnded:
    """With status 0, and its files are in."""

    rank: int


@dataclass(frozen=True)
class ScriptPastTraining:
    """Instead of WorkerReady: it has the final weights already, and the checkpoint is of those."""

    rank: int


ScriptEvent = (
    ScriptStarted
    | ScriptPastTraining
    | ResultLogged
    | WorkerLooking
    | CollectiveArrived
    | StateKept
    | StateWanted
    | NoCheckpoint
    | ScriptAttached
    | LoopCannotGoOn
    | WorkerFinishing
    | ScriptEnded
)
Event = (
    ScriptEvent
    | TimePassed
    | WorkerReady
    | WorkerLost
    | MergerPlaced
    | ModelLoaded
    | UpdateBegan
    | UpdateArrived
    | Merged
    | MergeDelivered
    | Steered
    | ModelChanged
    | Reshaped
    | Evaluated
)
