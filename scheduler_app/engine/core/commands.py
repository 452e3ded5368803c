"""What RunState has the driver do."""

from dataclasses import dataclass

from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.core.progress import Progress
from scheduler_app.merging.orders import MergeOrder
from scheduler_app.protocol.messages import Collected, Hurry, Keep, Reset, Train, Update

Sendable = Train | Hurry | Reset | Keep | Collected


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
class PlaceMerger:
    """Chooses where to merge. Answered by MergerPlaced."""


@dataclass(frozen=True)
class FetchModel:
    """Answered by ModelLoaded, or by the worker's loss."""

    rank: int


@dataclass(frozen=True)
class Send:
    rank: int
    message: Sendable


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
    | PlaceMerger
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
