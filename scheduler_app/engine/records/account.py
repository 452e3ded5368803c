"""Where every second of every worker went, from its first step to the run's end, and every byte.

Each rank is in one state at a time, and the time between two changes goes to that state. A worker with
something to train on is "busy". It reports how long it really trained or evaluated, by its own clock, and
what that leaves of its busy time it spent waiting for weights to travel. A worker that is idle waits for
whatever the coordinator is waiting for.
"""

import time
from collections import Counter, defaultdict
from typing import Any, Literal

Activity = Literal["train", "evaluate", "transfer", "wait", "merge", "join", "recover"]
Payload = Literal[
    "updates",
    "merges",
    "first weights",
    "final weights",
    "evaluation",
    "state",
    "checkpoints",
    "code",
    "data",
    "data between nodes",
    "files",
    "messages",
]
State = Literal["busy", "idle", "join", "recover"]


class Account:
    def __init__(self, earlier: dict[str, Any]) -> None:
        """`earlier` is the `totals` of the attempts before."""
        self._seconds: dict[str, float] = defaultdict(float, earlier.get("seconds", {}))
        self._bytes: dict[str, int] = Counter(earlier.get("bytes", {}))
        self._states: dict[int, State] = {}
        self._counts: Counter[State] = Counter()
        self._causes: list[Activity] = []
        self._since = time.monotonic()

    def enter(self, rank: int, state: State) -> None:
        """Until the first worker trains, the run is still starting and nothing counts."""
        joins_a_training = state == "join" and bool(self._states)
        if not (state == "busy" or rank in self._states or joins_a_training):
            return
        self._settle()
        if rank in self._states:
            self._counts[self._states[rank]] -= 1
        self._states[rank] = state
        self._counts[state] += 1

    def leave(self, rank: int) -> None:
        self._settle()
        if rank in self._states:
            self._counts[self._states.pop(rank)] -= 1

    def stop_clock(self) -> None:
        """The run is over, but its last checkpoint and files may still be on their way."""
        for rank in list(self._states):
            self.leave(rank)

    def set_cause(self, cause: Literal["merge", "evaluate", "recover"], applies: bool) -> None:
        """What idle workers wait for, if not for the slowest."""
        self._settle()
        self._causes = [other for other in self._causes if other != cause]
        if applies:
            self._causes.append(cause)

    def move(self, seconds: float, to: Activity) -> None:
        """Takes busy time that a worker has explained."""
        self._seconds["transfer"] -= seconds
        self._seconds[to] += seconds

    def carried(self, payload: Payload, size: int) -> None:
        """All bytes are first counted as messages, and data is taken out of those."""
        self._bytes[payload] += size
        if payload != "messages":
            self._bytes["messages"] -= size

    def totals(self) -> dict[str, Any]:
        self._settle()
        return {
            "seconds": {name: max(0.0, seconds) for name, seconds in self._seconds.items()},
            "bytes": {name: max(0, size) for name, size in self._bytes.items()},
        }

    def _settle(self) -> None:
        now = time.monotonic()
        elapsed = now - self._since
        self._since = now
        cause = self._causes[-1] if self._causes else "wait"
        activities: dict[State, Activity] = {"idle": cause, "busy": "transfer"}
        for state, count in self._counts.items():
            self._seconds[activities.get(state, state)] += count * elapsed
