"""The messages between the coordinator and a depot. engine/depots/__init__.py has the theory.

    OpenDepot                 ->                instead of Setup
                              <-  Answer        with Opened
    Load, Take, Merge, Capture ->               each has an id
                              <-  Answer        with that id, and the class that the order names
    Pack, Offer, Forget       ->

Ping and Alive are its heartbeats, and its stream outlives a cut as a worker's does.

The last few are for a worker's supervisor, and send it to a depot for what would cross the home line again:

    DataElsewhere             ->                in place of the File that answers NeedData
                              <-  DataLeft      after each piece, and if it gives up
    an Errand                 ->                at any time
                              <-  ErrandDone
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from scheduler_app.protocol.messages import (
    VERSION,
    Checked,
    Count,
    Door,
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
    python: str  # one that has torch, or "" if it will not merge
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
class Offer(ToWorker):
    """Makes each piece of that data a chunk of the parcel, as soon as the node has it."""

    parcel: str
    digest: str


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


# For a worker's supervisor.


class Location(TypedDict):
    """Of a parcel."""

    door: Door
    parcel: str
    patience: float  # seconds that a chunk may take


class Deposited(TypedDict):
    location: Location
    size: int
    digest: str  # of the coordinator's own copy, since a depot is not believed


@dataclass(frozen=True)
class DataElsewhere(ToWorker):
    location: Location


@dataclass(frozen=True)
class Errand(ToWorker):
    ticket: int


@dataclass(frozen=True)
class PutPart(Errand):
    """What the worker has given to that collective."""

    location: Location
    world: int
    number: int


@dataclass(frozen=True)
class GetParts(Errand):
    """Stands for a Collected."""

    world: int
    number: int
    parts: list[Deposited | str | None]


@dataclass(frozen=True)
class PutFile(Errand):
    location: Location
    name: str


@dataclass(frozen=True)
class GetFile(Errand):
    """Stands for the SharedParts that answer a WantFile."""

    content: Deposited
    name: str
    receipt: str  # the ticket of that WantFile
    modified: int
