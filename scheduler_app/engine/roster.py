"""Decides, without I/O, whether and when a lost rank is started again."""

from scheduler_app.errors import RunFailed

LONGEST_BACK_OFF = 30.0
RETRY_SECONDS, LONGEST_RETRY = 2.0, 300.0  # for a loss that is excused
DIVERGED = (
    "Training diverged: no update was finite. The last good model is kept. Try a lower lr, and check the "
    "data for NaN: a rejected update's samples are dealt again."
)


class Lost(Exception):
    """Why a worker is gone. Exceptions in job code have a `signature`, equal for the same fault."""

    def __init__(self, reason: str, message: str, exit_code: int | None = None, signature: str = "") -> None:
        super().__init__(message)
        self.reason, self.exit_code, self.signature = reason, exit_code, signature

    @property
    def headline(self) -> str:
        """One line: of a traceback, the exception itself."""
        latest = str(self).rpartition("\nTraceback (most recent call last):")[2]
        lines = [line for line in latest.splitlines() if line and not line.startswith((" ", "Traceback"))]
        return (lines or [self.reason])[0][:500]


class Roster:
    def __init__(self, ranks: int, *, min_nodes: int, max_restarts: int) -> None:
        self.min_nodes, self.max_restarts = min_nodes, max_restarts
        self.failures = dict.fromkeys(range(ranks), 0)  # in a row
        self.absences = dict.fromkeys(range(ranks), 0)  # excused ones, in a row
        self.losses: dict[int, Lost] = {}  # each rank's latest, until it has an update merged again
        self.given_up: set[int] = set()

    def merged(self, rank: int) -> None:
        self.failures[rank] = self.absences[rank] = 0
        self.losses.pop(rank, None)

    def spoiled(self, rank: int) -> bool:
        """Counts an update that was not finite. True if the worker should be dropped for it."""
        self.failures[rank] += 1
        return self.failures[rank] > self.max_restarts

    def lost(self, rank: int, loss: Lost, *, excused: bool = False, urgent: bool = False) -> float | None:
        """Seconds until the rank starts again, or None if it never will."""
        self.losses[rank] = loss
        if excused:
            self.absences[rank] += 1
            return (
                RETRY_SECONDS if urgent else min(RETRY_SECONDS ** min(self.absences[rank], 9), LONGEST_RETRY)
            )
        self.failures[rank] += loss.reason != "not_finite"  # `spoiled` has counted that
        if self.failures[rank] > self.max_restarts:
            self.given_up.add(rank)
            return None
        return min(0.5 * 4 ** min(self.failures[rank] - 1, 3), LONGEST_BACK_OFF)

    def verdict(self) -> RunFailed | None:
        """Why the run cannot go on, if so."""
        remaining = self.failures.keys() - self.given_up
        signatures = {self.losses[rank].signature if rank in self.losses else "" for rank in remaining}
        if len(signatures) == 1 and "" not in signatures:
            return RunFailed("job_error", str(self.losses[min(remaining)]))
        if len(remaining) >= self.min_nodes:
            return None
        losses = [self.losses[rank] for rank in sorted(self.given_up)]
        if all(loss.signature for loss in losses):
            return RunFailed("job_error", str(losses[0]))
        if all(loss.reason == "not_finite" for loss in losses):
            return RunFailed("diverged", DIVERGED)
        return self.too_few(f"Workers with restarts left: {len(remaining)}")

    def too_few(self, situation: str) -> RunFailed:
        causes = "".join(
            f"\n  worker {rank}: {loss.headline}" for rank, loss in sorted(self.losses.items())[:8]
        )
        advice = "Mend the cause, then resume the run."
        return RunFailed("nodes_lost", f"{situation}, below min-nodes ({self.min_nodes}). {advice}{causes}")
