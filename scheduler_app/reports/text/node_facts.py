from collections import Counter

from scheduler_app.engine.machines import Facts
from scheduler_app.reports.formats import UNKNOWN, gib, one_line

NO_TORCH = "no torch (the first run installs it, unless --python names a Python that has it)"


def describe(facts: Facts | None) -> str:
    """What a check found, in one line."""
    if facts is None:
        return UNKNOWN
    gpus = Counter(
        f"{gpu.name} ({gib(gpu.memory_total)} GiB)" if gpu.memory_total else gpu.name for gpu in facts.gpus
    )
    parts = [
        f"Python {facts.python} ({facts.python_path})",
        f"torch {facts.torch}" if facts.torch else NO_TORCH,
        f"{facts.cpus:g} CPU{'' if facts.cpus == 1 else 's'}",
        f"{gib(facts.memory)} GiB",
        *([f"{count} × {model}" for model, count in gpus.items()] or ["no NVIDIA GPU"]),
    ]
    return one_line(", ".join(parts))
