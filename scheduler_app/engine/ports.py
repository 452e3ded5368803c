"""What the engine needs from the world around it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from scheduler_app.engine.events import Kind, RoundRecord
from scheduler_app.engine.machines import Environment, Usage
from scheduler_app.protocol.messages import Address
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.settings import Settings


@dataclass(frozen=True)
class DataSource:
    """One entry of the setting `data`, or the starting weights, which travel in the same way."""

    name: str
    digest: str
    size: int
    path: Path  # on this machine


@dataclass(frozen=True)
class Assignment:
    """One attempt at one run, as the engine needs to know it."""

    settings: Settings
    attempt: int
    folder: Path
    checkpoints: list[dict[str, Any]]
    bundle: Path  # named by its hash
    entry: str
    outline: Outline
    cache_name: str  # jobs with the same one share a cache_dir
    data: list[DataSource]
    data_store: Path  # which has their manifests
    secrets: dict[str, str] = field(repr=False)
    link_timeout: float
    node_wait: float
    goes_on: Callable[[], bool]  # if it is cancelled: whether another attempt will want its workers
    account: dict[str, Any]  # of the earlier attempts
    has_failed_on_nodes: bool = False  # merging has, so the coordinator does it
    starting_weights: DataSource | None = None

    @property
    def sources(self) -> list[DataSource]:
        return [*self.data, self.starting_weights] if self.starting_weights else self.data


class Stream(Protocol):
    """The standard input and output of one process on a node."""

    async def read(self, limit: int) -> bytes:
        """Up to `limit` bytes, as soon as there are any. Empty once the process or its link is gone."""

    async def write(self, data: bytes | memoryview) -> None:
        """Waits while the other side is behind. Raises OSError once it is gone."""

    async def close(self) -> str:
        """Closes the process's input, which ends it. Never raises, and waits a few seconds at most.

        Returns what is known of how it ended by itself (exit status, the end of its standard error,
        a dropped connection), or "".
        """


class Detachable(Stream, Protocol):
    """A stream whose process may outlive it."""

    @property
    def was_cut(self) -> bool:
        """Whether it ended with its link, and not with its process."""

    def cut(self) -> None:
        """Drops the link, and says nothing to the process."""


@dataclass(frozen=True)
class Placement:
    """A worker program that has started and waits for its first frame."""

    stream: Stream
    node: str
    seat: str  # a newer worker given the same seat on a machine ends the older one
    gpus: list[str]  # UUIDs
    threads: int | None  # for each process; None takes every core
    # Starts the program there again. With it, `stream` is Detachable and the worker outlives its link.
    connect: Callable[[], Awaitable[Any]] | None = None
    find_address: Callable[[], Awaitable[Address]] | None = None  # at which other nodes may reach it by SSH


class Placer(Protocol):
    async def place(self, rank: int, status: Callable[[str], None]) -> Placement:
        """Starts the worker program for `rank`, again after each loss. `status` says what takes the time.

        Raises NodeError for a machine that may come back, which a run that has trained waits for. Raises
        MachineUnfit where trying costs money or cannot help, which uses up a restart, and RunFailed to end
        the run.
        """

    async def resize(self, nodes: int) -> None:
        """Called before ranks are added, and after ranks that were removed have ended."""

    async def release(self, rank: int) -> None:
        """Its worker has ended and is not needed any more, so its seat is freed.

        A rented machine is given up once no rank is left on it. A later `place` finds the rank room anew.
        """

    async def trade(self, rank: int, other: int) -> None:
        """Swaps the seats of two ranks that have no live worker. `rank` is the one that must not wait."""


class WorkerRecord(Protocol):
    """The record of one start of one rank."""

    def placed(self, placement: Placement) -> None: ...
    def progressed(self, state: str, message: str = "") -> None: ...
    def ready(self, pids: list[int], environment: Environment) -> None: ...
    def peaked(self, memory: int) -> None: ...
    def printed(self, text: str) -> None: ...
    def sampled(self, usage: Usage) -> None: ...
    def ended(
        self, state: str, reason: str = "", message: str = "", exit_code: int | None = None
    ) -> None: ...


class Recorder(Protocol):
    """Calls return at once, and are stored in their order."""

    stop_requested: asyncio.Event

    async def next_settings(self) -> Settings:
        """Waits until the user has changed them."""

    def state(self, state: str, message: str = "") -> None: ...
    def worker(self, rank: int) -> WorkerRecord: ...
    def round(self, record: RoundRecord) -> None: ...
    def metrics(self, round: int, samples: int, values: dict[str, float]) -> None: ...
    def curves(self, rank: int, points: dict[str, list[tuple[int, float]]]) -> None: ...
    def result(self, values: dict[str, float]) -> None: ...
    def account(self, totals: dict[str, Any], steps: int) -> None: ...
    def planned(self, steps: int) -> None: ...
    def sending(self, figures: dict[str, Any]) -> None: ...
    def rewind(self, rounds: int, evaluated: int, steps: int) -> None:
        """Keeps so many rounds and steps, and the evaluations of the first `evaluated` rounds."""

    def event(
        self,
        kind: Kind,
        *,
        time: float | None = None,
        round: int | None = None,
        rank: int | None = None,
        duration: float | None = None,
        bytes: int | None = None,
        error: str = "",
        **data: Any,
    ) -> None: ...

    async def commit_checkpoints(self, pointers: list[dict[str, Any]]) -> None:
        """Stores everything so far and then the pointers, or raises if the run has another owner."""
