"""Why a worker is gone, or the node that merged."""

import re

from scheduler_app.errors import RoundhouseError

LINK_FAILURES = ("disconnected", "silent", "unreachable")  # after which the worker may still be there
LAST_LINES = 5  # of a script's output, which its failure shows
LINES_AFTER_EXCEPTION = 25  # Libraries print hints there. One from further back was survived.
EXCEPTION = re.compile(r"\s*(\[rank\d+\]: )?[\w.]*\w(Error|Exception)(: |$)")
BARE_EXIT = re.compile(
    r"(?:SystemExit:|exited with status) (?P<status>\d+)\.?\nIt last printed:\n(?P<printed>.+)", re.DOTALL
)


def cause_of_exit(message: str) -> str | None:
    """For a script that exited by itself: the exception that it printed, or else its last words."""
    if not (found := BARE_EXIT.search(message)):
        return None
    lines = found["printed"].splitlines()
    cause = next(filter(EXCEPTION.match, reversed(lines)), lines[-1])
    return f"{cause.strip()} (exit status {found['status']})"


class WorkerFailure(RoundhouseError):
    """Why a worker is gone. Faults of the job have a `signature`, which is equal for the same fault."""

    def __init__(self, reason: str, message: str, exit_code: int | None = None, signature: str = "") -> None:
        super().__init__(message)
        self.reason, self.exit_code, self.signature = reason, exit_code, signature

    def add_output(self, printed: str) -> None:
        """Its last lines, and more if the exception came just before them."""
        lines = printed.strip().splitlines()[-LINES_AFTER_EXCEPTION:]
        exceptions = [number for number, line in enumerate(lines) if EXCEPTION.match(line)]
        first = min([max(len(lines) - LAST_LINES, 0), *exceptions[-1:]])
        if lines:
            indented = "\n".join(f"  {line}" for line in lines[first:])
            self.args = (f"{self}\nIt last printed:\n{indented}",)

    @property
    def headline(self) -> str:
        """One line: of a traceback, the exception itself."""
        if cause := cause_of_exit(str(self)):
            return cause[:500]
        latest = str(self).rpartition("\nTraceback (most recent call last):")[2]
        lines = [line for line in latest.splitlines() if line and not line.startswith((" ", "Traceback"))]
        return (lines or [self.reason])[0][:500]


class MergerLost(RoundhouseError):
    """The node that merged cannot be used or replaced, so the run goes on from its checkpoint."""

    def __init__(self, cause: str, *, may_use_node: bool = True) -> None:
        super().__init__(cause)
        self.may_use_node = may_use_node
