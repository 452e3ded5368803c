"""The messages between the coordinator and a depot. engine/depots/__init__.py has the theory.

    OpenDepot                 ->                instead of Setup
                              <-  Answer        with Opened
    Load, Take, Merge, Capture ->               each has an id
                              <-  Answer        with that id, and the class that the order names
    Pack, Forget              ->

Ping and Alive are its heartbeats, and its stream outlives a cut as a worker's does.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

from scheduler_app.protocol.messages import (
    VERSION,
    Checked,
    Count,
    FromWorker,
    Name,
    Paragraph,
    Size,
    ToWorker,
)

OPENING = 0  # the id of OpenDepot


@dataclass(frozen=True)
class OpenDepot(ToWorker):
    run: str
    attempt: int
    seat: str
    python: str  # one that has torch
    lasts: float  # seconds that it outlives its link
    is_likely: bool  # to be chosen, so it loads torch at once
    version: int = VERSION


@dataclass(frozen=True)
class EnterDepot(ToWorker):
    """Instead of Setup: the stream leads to the door of the depot on that seat (worker/depot/door.py)."""

    seat: str


@dataclass(frozen=True)
class Request(ToWorker):
    """As it is, it only asks for a sign of life."""

    id: int


@dataclass(frozen=True)
class Load(Request):
    """Starts a Merger. Answered by an Outcome."""

    sender: int  # of the parcel
    tensors: list[dict[str, Any]]  # TensorInfo
    most_fragments: int
    method: dict[str, Any]
    parcel: str  # the weights in fp32, the buffers, and then the momentum if it has that
    has_momentum: bool


@dataclass(frozen=True)
class Take(Request):
    """Answered by Taken, once the update has arrived."""

    sender: int
    parcel: str
    size: int
    fragments: list[int]
    buffers: list[int]


@dataclass(frozen=True)
class Merge(Request):
    """Answered by an Outcome."""

    order: dict[str, Any]  # a MergeOrder, with senders in place of ranks


@dataclass(frozen=True)
class Capture(Request):
    """Makes a parcel of what a checkpoint holds. Answered by Captured."""

    parcel: str
    of_base: bool  # and without momentum


@dataclass(frozen=True)
class Pack(ToWorker):
    parcel: str
    base: dict[str, Any] | None  # the Base whose data it is. None asks for the exact weights


@dataclass(frozen=True)
class Forget(ToWorker):
    parcels: list[str]
    senders: list[int]


@dataclass(frozen=True)
class Answer(FromWorker):
    id: Count
    fields: dict[str, Any]


@dataclass(frozen=True)
class Opened:
    memory: Size
    key: Paragraph  # the private one that opens its door, or "" if it has no door
    problem: Paragraph  # why not


@dataclass(frozen=True)
class Taken:
    norm: float | None  # None if it does not match its checksum


@dataclass(frozen=True)
class Captured:
    has_momentum: bool
    seconds: Annotated[float, Checked(ge=0, le=3600)]


@dataclass
class Outcome:
    """What is known of the weights after a merge, beside themselves."""

    digests: list[Name]  # of each fragment's base, where a copy could differ
    weight_squares: list[float]  # the squared norm of each fragment
    delta_squares: list[float]  # and of its last change
    changed_buffers: list[Count]
    disputed_buffers: list[Count]
