"""What a merge is told. It needs no torch, so that the coordinator's decisions can name it."""

from dataclasses import dataclass

from scheduler_app.protocol.messages import Interval


@dataclass(frozen=True)
class Method:
    """The settings of these names."""

    compress: str
    strategy: str
    outer_lr: float
    outer_momentum: float
    outer_warmup: int | None


@dataclass(frozen=True)
class Blend:
    """How to merge one fragment."""

    factors: dict[int, float]  # of each update, by rank
    share_of_round: float  # that the merge stands for; the outer momentum moves by as much
    is_plain: bool = False  # the outer optimizer has had its say on these steps already


@dataclass(frozen=True)
class MergeOrder:
    interval: Interval
    weights: dict[int, int]  # of each update that counts, by rank and in that order
    blends: dict[int, Blend]  # by fragment
