"""Why a worker is gone, or the node that merged."""

from scheduler_app.errors import RoundhouseError

LINK_FAILURES = ("disconnected", "silent", "unreachable")  # after which the worker may still be there


class WorkerFailure(RoundhouseError):
    """Why a worker is gone. Faults of the job have a `signature`, which is equal for the same fault."""

    def __init__(self, reason: str, message: str, exit_code: int | None = None, signature: str = "") -> None:
        super().__init__(message)
        self.reason, self.exit_code, self.signature = reason, exit_code, signature

    @property
    def headline(self) -> str:
        """One line: of a traceback, the exception itself."""
        latest = str(self).rpartition("\nTraceback (most recent call last):")[2]
        lines = [line for line in latest.splitlines() if line and not line.startswith((" ", "Traceback"))]
        return (lines or [self.reason])[0][:500]


class MergerLost(RoundhouseError):
    """The node that merged cannot be used or replaced, so the run goes on from its checkpoint."""

    def __init__(self, cause: str, *, may_use_node: bool = True) -> None:
        super().__init__(cause)
        self.may_use_node = may_use_node
