"""Waiting for rounds, and the times that follow from them."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

PATIENCE = 600.0
Found = TypeVar("Found")


class Broken(Exception):
    """The benchmark did not measure what it set out to."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Broken(problem)


class Running(Protocol):
    def check_alive(self) -> None:
        """Raises Broken if it has ended."""


class Timed(Running, Protocol):
    def ends(self) -> list[float]:
        """When each round so far ended."""


def wait_for(source: Running, find: Callable[[], Found | None], what: str, pause: float = 0.1) -> Found:
    deadline = time.monotonic() + PATIENCE
    while not (found := find()):
        source.check_alive()
        require(time.monotonic() < deadline, f"Waited {PATIENCE:g} s for {what}.")
        time.sleep(pause)
    return found


def run_for(source: Timed, seconds: float) -> None:
    """Returns once the rounds after the first span `seconds`. It sleeps meanwhile, to disturb nothing."""
    first = wait_for(source, source.ends, "the first round")[0]
    time.sleep(max(0.0, first + seconds - time.time()))
    wait_for(source, lambda: source.ends()[-1] >= first + seconds, "the last round", pause=0.25)


def mean_round(ends: Sequence[float]) -> float:
    """From end to end, so that whatever happens between rounds counts."""
    return (ends[-1] - ends[0]) / (len(ends) - 1)
