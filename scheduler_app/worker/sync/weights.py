"""What the worker's protocol needs of a model. replica.py does it with tensors, and has the arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from scheduler_app.protocol.frames import Bytes
from scheduler_app.protocol.messages import Base, TensorInfo, Train

Values = Any  # all the weights and buffers, in a form that only the Weights know


class Source(Protocol):
    def receive_into(self, target: memoryview) -> None:
        """Fills `target` with the next bytes of the data that follows a message."""


@dataclass(frozen=True)
class Encoded:
    """An update's data."""

    buffers: list[int]  # that have changed
    size: int
    parts: Iterable[Bytes]  # and a checksum after them


class Weights(Protocol):
    fragments: int
    is_lossy: bool

    @property
    def tensors(self) -> Sequence[TensorInfo]:
        """The model, as the run knows it."""

    # For the thread that receives.

    def receive_base(self, source: Source, message: Base) -> bool:
        """False if the result does not have the digest. The model itself is not touched."""

    def receive_exact(self, source: Source) -> Values: ...

    def base_values(self) -> Values: ...

    # For the thread that trains.

    def load_base(self) -> None:
        """Makes the model the base, plus what its last update held back."""

    def apply_merges(self) -> None:
        """Adds to the model what the bases since the last call have changed."""

    def awaits_merge(self, train: Train) -> bool:
        """Whether an earlier update of that Train's fragments is still unanswered."""

    def take_update(self, train: Train, shares: Mapping[int, float]) -> Callable[[], Encoded]:
        """Takes each fragment's share of the change, and returns what encodes that in the background."""

    def changed_tensors(self, *, thoroughly: bool) -> Sequence[TensorInfo] | None:
        """The model's description, if training has changed that."""

    def forget_update(self, fragment: int) -> None:
        """No merge will come for it."""

    def forget_merges(self) -> None:
        """Another coordinator counts its intervals from 0, and sends the whole base."""

    def ignore_merges(self) -> None:
        """The model stays as it is, so the next update holds all that sets it apart from the new base."""

    def forget_residuals(self) -> None: ...

    def load(self, values: Values) -> None: ...

    def load_exact(self, values: Values) -> None:
        """In place of the base, which the model holds. What sets them apart must not pass for training."""
