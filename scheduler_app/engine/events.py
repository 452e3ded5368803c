"""What the engine reports. Importing this does not import torch."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class Kind(StrEnum):
    """An event's `time` is when it ended, so a span began at `time - duration`.

    Beside each kind: the keys of its `data`. Any event with an `error` is a failure.
    """

    STATE = "state"  # state, reason, message
    NOTE = "note"  # text, warning
    DEPLOY = "deploy"  # node, device; bytes are the job code sent
    ROUND_START = "round_start"  # workers
    PUSH = "push"
    TRAIN = "train"  # steps, seconds, samples, loss, output (its last line); an error is the worker's loss
    PULL = "pull"  # an error is why the update was rejected
    AGGREGATE = "aggregate"  # workers, weight_norm, delta_norm
    ROUND_END = "round_end"  # workers, survivors, loss; with an error nothing was merged
    EVALUATE = "evaluate"  # metrics
    LOST = "lost"  # output; a worker lost outside training
    REWIND = "rewind"  # this round and later ones are superseded


@dataclass(frozen=True)
class RoundRecord:
    number: int
    workers: int
    survivors: int
    samples: int
    steps: int
    started_at: float
    seconds: float
    pushed_bytes: int
    pulled_bytes: int
    weight_norm: float
    delta_norm: float
    loss: float | None  # a script may log none
    train_seconds: float
    transfer_seconds: float
    merge_seconds: float
    recover_seconds: float
    slowest_rank: int


def strict_json(value: Any) -> Any:
    """`value` with each number that is not finite as "NaN", "Infinity" or "-Infinity"."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return value
