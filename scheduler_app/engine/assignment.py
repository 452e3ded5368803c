from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scheduler_app.spec.outline import Outline
from scheduler_app.spec.settings import Settings


@dataclass(frozen=True)
class Assignment:
    """One attempt at one run, as the engine needs to know it."""

    settings: Settings
    attempt: int
    folder: Path
    checkpoints: list[dict[str, Any]]
    bundle: Path  # like `starting_weights`, named by its hash
    entry: str
    outline: Outline
    cache_name: str  # jobs with the same one share a cache_dir
    starting_weights: Path | None
    secrets: dict[str, str] = field(repr=False)
    link_timeout: float
    node_wait: float
