"""The events that RunState takes, and the commands that it gives."""

from dataclasses import dataclass

from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.core.schedule import Length
from scheduler_app.errors import RoundhouseError
from scheduler_app.merging.terms import MergeOrder
from scheduler_app.protocol.messages import Hurry, Keep, Reset, Train, Update

LINK_FAILURES = ("disconnected", "silent", "unreachable")  # after which the worker may still be there


class WorkerFailure(RoundhouseError):
    """Why a worker is gone. Faults of the job have a `signature`, which is equal for the same fault."""

    def __init__(self, reason: str, message: str, exit_code: int | None = None, signature: str = "") -> None:
        super().__init__(message)
        self.reason, self.exit_code, self.signature = reason, exit_code, signature

    @property
    def headline(self) -> str:
        """One line: of a traceback, the exception itself."""
        latest = str(self).rpartition("\nTraceback (most recent call last):")[2]
        lines = [line for line in latest.splitlines() if line and not line.startswith((" ", "Traceback"))]
        return (lines or [self.reason])[0][:500]


@dataclass(frozen=True)
class TimePassed:
    """The first event, and the one that is due at `RunState.wake_at`."""


@dataclass(frozen=True)
class WorkerReady:
    rank: int
    dataset_size: int | None
    waits_for_all: bool = False  # its script could take in no latecomer
    step: int | None = None  # of a script that an earlier coordinator has left in its training


@dataclass(frozen=True)
class WorkerLost:
    rank: int
    failure: WorkerFailure
    after_sleep: bool = False  # the coordinator has just woken up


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
class StateKept:
    """A script's state at this step is here."""

    step: int
    seconds: float  # that it cost


@dataclass(frozen=True)
class NoCheckpoint:
    """The run has none that its script can start from."""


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
    | StateKept
    | StateWanted
    | NoCheckpoint
    | LoopCannotGoOn
    | WorkerFinishing
    | ScriptEnded
)
Event = (
    ScriptEvent
    | TimePassed
    | WorkerReady
    | WorkerLost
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


@dataclass(frozen=True)
class StartWorker:
    """Answered by WorkerReady or WorkerLost."""

    rank: int


@dataclass(frozen=True)
class RetireWorkers:
    """The run has fewer now."""

    ranks: set[int]


@dataclass(frozen=True)
class DropWorker:
    rank: int
    failure: WorkerFailure


@dataclass(frozen=True)
class FetchModel:
    """Answered by ModelLoaded, or by the worker's loss."""

    rank: int


@dataclass(frozen=True)
class Send:
    rank: int
    message: Train | Hurry | Reset | Keep


@dataclass(frozen=True)
class OpenRound:
    number: int
    workers: int


@dataclass(frozen=True)
class Merge(MergeOrder):
    """Answered by Merged."""

    updates: dict[int, list[Update]]  # if it ends a round: all those of that round
    workers: int  # that took part in the round


@dataclass(frozen=True)
class Reshape:
    """Answered by Reshaped, after which every worker starts afresh from the new base."""

    ranks: list[int]  # that have trained the tensors which the coordinator lacks


@dataclass(frozen=True)
class StartEvaluation:
    """Answered by Evaluated, or by the worker's loss."""

    rank: int
    progress: Progress
    exact: bool  # otherwise of the base that the worker holds, while the others train on


@dataclass(frozen=True)
class KeepEvaluation:
    of: Progress
    result: dict[str, float]
    is_best: bool


@dataclass(frozen=True)
class KeepResult:
    rank: int
    result: dict[str, float]


@dataclass(frozen=True)
class SendRestore:
    """Has a script go on from the restore point, which is at the merged step."""

    rank: int
    step: int


@dataclass(frozen=True)
class ReleaseWorker:
    """The run needs neither it nor its machine any more."""

    rank: int


@dataclass(frozen=True)
class StartOver:
    """Ends every worker. A new state then goes on from the last restore point."""

    lender: int | None  # the rank whose machine worker 0 gets


@dataclass(frozen=True)
class SendFinal:
    """Answered by ScriptEnded, or by the worker's loss."""

    rank: int
    step: int


@dataclass(frozen=True)
class ShowRunning:
    shortage: str = ""


@dataclass(frozen=True)
class Note:
    text: str
    warning: bool = True


@dataclass(frozen=True)
class Finish:
    message: str


Command = (
    StartWorker
    | RetireWorkers
    | DropWorker
    | FetchModel
    | Send
    | OpenRound
    | Merge
    | Reshape
    | StartEvaluation
    | KeepEvaluation
    | KeepResult
    | SendRestore
    | ReleaseWorker
    | StartOver
    | SendFinal
    | ShowRunning
    | Note
    | Finish
)
