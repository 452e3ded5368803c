from collections import Counter

from scheduler_app.engine.machines import Facts
from scheduler_app.reports.formats import UNKNOWN, gib, one_line


def describe(facts: Facts | None, python_setting: str = "--python") -> str:
    """What a check found, in one line. `python_setting` is where its reader names a node's Python."""
    if facts is None:
        return UNKNOWN
    gpus = Counter(
        f"{gpu.name} ({gib(gpu.memory_total)} GiB)" if gpu.memory_total else gpu.name for gpu in facts.gpus
    )
    no_torch = f"no torch (the first run installs it, unless {python_setting} names a Python that has it)"
    parts = [
        f"Python {facts.python} ({facts.python_path})",
        f"torch {facts.torch}" if facts.torch else no_torch,
        f"{facts.cpus:g} CPU{'' if facts.cpus == 1 else 's'}",
        f"{gib(facts.memory)} GiB",
        *([f"{count} × {model}" for model, count in gpus.items()] or ["no NVIDIA GPU"]),
    ]
    return one_line(", ".join(parts))
