"""What is shown of a failure between machines."""


def for_viewers(problem: str) -> str:
    """Every user can read a run's records, and ssh names the account and the address before its cause."""
    last_line = problem.strip().rpartition("\n")[2]
    return last_line.rpartition(": ")[2].rstrip(".")[:200]
