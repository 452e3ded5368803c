"""What a merge is told. It needs no torch, so that the coordinator's decisions can name it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from scheduler_app.protocol.messages import Interval

RISING_ROUNDS = 30


@dataclass(frozen=True)
class Method:
    """The settings of these names."""

    compress: str
    strategy: str
    outer_lr: float
    outer_momentum: float
    outer_warmup: int | None
    outer_rise: int
    outer_fall: float

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Method:
        return cls(**{name: settings[name] for name in cls.__dataclass_fields__})

    def outer_step(self, round: int, step: int, share_left: float) -> tuple[float, float] | None:
        """DiLoCo's rate and momentum for a merge at that place in the run, or None for a plain average.

        Outer momentum overshoots while the model is young, so DiLoCo grows out of plain averaging. Youth is a
        matter of steps, or short rounds would end it too soon. The momentum also keeps the weights swinging,
        so it goes back to plain averaging before the end.
        """
        if self.strategy == "average" or round < (self.outer_warmup or 0):
            return None
        strength = min(1, share_left / self.outer_fall) if self.outer_fall else 1
        if self.outer_warmup is None:
            strength *= min(1, (round + 1) / RISING_ROUNDS, step / self.outer_rise if self.outer_rise else 1)
        return (1 + strength * (self.outer_lr - 1), strength * self.outer_momentum) if strength else None


@dataclass(frozen=True)
class Blend:
    """How to merge one fragment."""

    factors: dict[int, float]  # of each update, by rank
    share_of_round: float  # that the merge stands for; the outer momentum moves by as much
    is_plain: bool = False  # without the outer optimizer, as where that has had its say on these steps
    shares: dict[int, float] = field(default_factory=dict)  # of each update in the mean, which add up to 1

    def among(self, names: Mapping[int, int]) -> Blend:
        shares = {names[rank]: share for rank, share in self.shares.items() if rank in names}
        left = sum(shares.values()) if len(shares) < len(self.shares) else 1
        factors = {names[rank]: factor / left for rank, factor in self.factors.items() if rank in names}
        return replace(self, factors=factors, shares={name: share / left for name, share in shares.items()})


@dataclass(frozen=True)
class MergeOrder:
    interval: Interval
    weights: dict[int, int]  # of each update that counts, by rank and in that order
    blends: dict[int, Blend]  # by fragment

    def among(self, names: Mapping[int, int]) -> MergeOrder | None:
        """With only those ranks' updates, under those names. None if steps would be lost."""
        weights = {names[rank]: weight for rank, weight in self.weights.items() if rank in names}
        blends = {fragment: blend.among(names) for fragment, blend in self.blends.items()}
        has_all_steps = all(
            blends[fragment].factors for fragment, blend in self.blends.items() if blend.factors
        )
        return MergeOrder(self.interval, weights, blends) if has_all_steps and any(weights.values()) else None

    def as_plain(self) -> MergeOrder:
        blends = {fragment: replace(blend, is_plain=True) for fragment, blend in self.blends.items()}
        return replace(self, blends=blends)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> MergeOrder:
        def numbered(values: dict[str, Any]) -> dict[int, Any]:
            return {int(key): value for key, value in values.items()}

        blends = {
            fragment: Blend(**blend | {name: numbered(blend[name]) for name in ("factors", "shares")})
            for fragment, blend in numbered(fields["blends"]).items()
        }
        return cls(Interval(**fields["interval"]), numbered(fields["weights"]), blends)
