"""A way to a depot that gives up soon, for bytes that the coordinator can send too."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import TypeVar

from scheduler_app.protocol.messages import Door
from scheduler_app.worker.depot.lanes import LANES, Closed, Lane, Lanes

AHEAD = 2 * LANES  # chunks
REFUSAL_SECONDS = 3.0  # of failures, which allows for a busy sshd
Result = TypeVar("Result")


class Failed(Exception):
    pass


class Visit:
    """`put` and `get` raise Failed. They hold only a few chunks in memory."""

    def __init__(self, door: Door, patience: float, home: Path, scratch: Path) -> None:
        """`patience` is the seconds that a chunk may take."""
        self.door = door
        self._patience = patience
        self._lanes = Lanes(door, home, scratch, _give_up_soon)
        self._threads = futures.ThreadPoolExecutor(LANES)

    def put(self, parcel: str, chunks: Iterable[bytes]) -> None:
        puts = (partial(Lane.put, name=f"{parcel}.{index}", data=data) for index, data in enumerate(chunks))
        for _ in self._carry(puts):
            pass

    def get(self, chunks: Iterable[tuple[str, int]]) -> Iterator[bytes]:
        """Takes the name and size of each."""
        return self._carry(partial(Lane.get, name=name, size=size) for name, size in chunks)

    def close(self) -> None:
        self._lanes.close()

    def _carry(self, works: Iterable[Callable[[Lane], Result]]) -> Iterator[Result]:
        under_way: deque[futures.Future[Result]] = deque()
        try:
            for work in works:
                under_way.append(self._threads.submit(self._lanes.carry, work))
                if len(under_way) == AHEAD:
                    yield under_way.popleft().result(self._patience)
            while under_way:
                yield under_way.popleft().result(self._patience)
        except futures.TimeoutError:
            raise Failed(f"nothing came for {self._patience:g} s") from None
        except Closed:
            raise Failed("the connection was closed") from None


def _give_up_soon(problem: str, seconds: float) -> None:
    if seconds > REFUSAL_SECONDS:
        raise Failed(problem or "no answer")
