"""`run.shard`: one process's share of each pass over a script's loader.

All processes draw the same order for a pass, from the run's seed and the pass's number, and take its batches
in turn. The last turn is filled up from the first, so that all take as many steps. A DataLoader over a
Dataset loads only its own share. Any other iterable is read whole by each process.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, cycle, islice
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from scheduler_app.protocol.messages import Cursor
from scheduler_app.worker.data import size_in
from scheduler_app.worker.job import derive_seed, seeded

if TYPE_CHECKING:
    from scheduler_app.worker.script import Script


class Place:
    """Where the script is in its data. It outlives a Shard, which a script may make anew for each epoch."""

    def __init__(self) -> None:
        self.passes = 0  # begun by this process
        self.cursor: Cursor = (0, 0)
        self.resume_at: Cursor = (0, 0)


class Shard:
    def __init__(self, loader: Any, place: Place, script: Script, count: Callable[[int], None]) -> None:
        self._loader, self._place, self._count = loader, place, count
        self._rank, self._size, self._seed = script.rank, script.world_size, script.setup.training["seed"]
        self._samplers = list(_samplers(loader))
        for sampler in self._samplers:
            if isinstance(sampler, DistributedSampler):  # it has done part of the splitting, or all
                self._size = max(1, self._size // sampler.num_replicas)
                self._rank = self._rank // sampler.num_replicas % self._size
        self._own_loader = None
        self._start: Cursor = (0, 0)
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            self._own_loader = copy.copy(loader)
            indices = Again(lambda: self._share(getattr(loader, name), *self._start))
            vars(self._own_loader).update({name: indices, "_iterator": None})  # a DataLoader refuses setattr

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":  # a copy or a pickle is being built
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return math.ceil(len(self._loader) / self._size)

    def __iter__(self) -> Iterator[Any]:
        place = self._place
        number, place.passes = place.passes, place.passes + 1
        if number < place.resume_at[0]:
            return
        self._start = number, skipped = (number, place.resume_at[1] if number == place.resume_at[0] else 0)
        batches = self._share(self._loader, number, skipped) if self._own_loader is None else self._own_loader
        for taken, batch in enumerate(batches, skipped + 1):
            place.cursor = (number, taken)
            self._count(size_in(self._loader, (taken - 1) * self._size + self._rank, batch) or 0)
            yield batch

    def _share(self, items: Iterable[Any], number: int, skipped: int) -> Iterator[Any]:
        seed = derive_seed(self._seed, "pass", number)
        for sampler in self._samplers:
            if generator := getattr(sampler, "generator", None):
                generator.manual_seed(seed)
        with seeded(seed):  # an order is drawn with its first item
            iterator = iter(items)
            first = list(islice(iterator, self._size))
        turns = chain([first] if first else [], iter(lambda: list(islice(iterator, self._size)), []))
        for turn in islice(turns, skipped, None):
            yield next(islice(chain(turn, cycle(first)), self._rank, None))


class Again:
    """An iterable that is made anew for each pass."""

    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        self.make = make

    def __iter__(self) -> Iterator[Any]:
        return self.make()


def _samplers(owner: Any) -> Iterator[Any]:
    if (sampler := getattr(owner, "batch_sampler", None)) is None:
        sampler = getattr(owner, "sampler", None)
    if sampler is not None:
        yield sampler
        yield from _samplers(sampler)
