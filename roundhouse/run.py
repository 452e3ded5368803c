"""A script's handle on its run. This one is for a script that runs alone, and a worker's extends it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch

Loader = TypeVar("Loader")


class Run:
    rank = 0  # of this process, among all those of all workers
    world_size = 1

    def __init__(self, device: torch.device, output_dir: Path, cache_dir: Path) -> None:
        self.device, self.output_dir, self.cache_dir = device, output_dir, cache_dir
        self._step = 0

    @property
    def step(self) -> int:
        """How many optimizer steps this worker has behind it, those before a restart included."""
        return self._step

    def shard(self, loader: Loader) -> Loader:
        """This worker's share of each epoch. After a restart it goes on where it was."""
        return loader

    def epochs(self, *bounds: int) -> Iterable[int]:
        """Like `range`. After a restart it begins at the epoch that is under way, and its end is `finish`."""
        return range(*bounds)

    def keep(self, **things: Any) -> None:
        """Has these restored in place after a restart: anything with `state_dict`, or a dict."""

    def log(self, *, eval: bool = False, **values: Any) -> None:
        """Takes numbers, tensors, text and images. With `eval`, the numbers are the run's result."""

    def finish(self) -> None:
        """Merges what is left, and returns once the model holds the final weights."""

    def _count_step(self, *_: object) -> None:
        self._step += 1


def alone(things: tuple[Any, ...], named: dict[str, Any], steps: int | None) -> Run:
    import torch

    given = [*things, *named.values()]
    optimizers = [optimizer for optimizer in given if isinstance(optimizer, torch.optim.Optimizer)]
    devices = (
        weight.device for one in optimizers for group in one.param_groups for weight in group["params"]
    )
    run = Run(next(devices, torch.device("cpu")), Path.cwd(), Path.home() / ".cache" / "roundhouse")
    for optimizer in optimizers[-1:]:  # so that a loop may go by run.step
        optimizer.register_step_post_hook(run._count_step)
    return run
