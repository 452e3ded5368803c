"""`run.shard`: one process's share of each pass over a script's loader.

All processes draw the same order for a pass, from the run's seed and the pass's number, and take its batches
in turn. The last turn is filled up from the first, so that all take as many steps. Who goes first moves on
with each pass, so that the rows of a worker that is gone for good are another's in the next. A plain
DataLoader over a Dataset loads only its own share. Any other iterable is read whole by each process.
"""

from __future__ import annotations

import copy
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, cycle, islice
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Protocol

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from scheduler_app.protocol.messages import Cursor, Order
from scheduler_app.worker.jobs.data import size_in
from scheduler_app.worker.jobs.job import derive_seed
from scheduler_app.worker.scripts.generators import LentGenerators, reseed
from scheduler_app.worker.scripts.script_process import ScriptProcess

TURNS_AT_ONCE = 256  # of a sampler's indices, since lending the generators takes far longer than drawing one


class Guide(Protocol):
    """Knows where a shard is."""

    salt: int

    @property
    def passed(self) -> int:
        """Batches of the whole pass that are done, beyond its turns."""

    def begin(self) -> Cursor:
        """The number of the pass, and how many of its batches are done."""

    def take(self, samples: int) -> None:
        """A batch is about to be handed out."""

    def end(self, *, is_spent: bool) -> None: ...


class Measure(NamedTuple):
    stretch: float  # the whole loader's batches for each of the share's
    length: int | None  # of the share, if it has one


class Shard:
    def __init__(self, loader: Any, guide: Guide, script: ScriptProcess) -> None:
        self._loader = loader
        self._guide = guide
        self._script = script
        # This process's rank, and the number of ranks, among those that the loader gives the same batches.
        self._rank = script.rank
        self._size = script.world_size
        self._samplers = list(_samplers(loader))
        for sampler in (*self._samplers, getattr(loader, "dataset", None), loader):
            parts = _parts_made_by(sampler)
            self._size = max(1, self._size // parts)
            self._rank = self._rank // parts % self._size
        self.told_length = 0  # once the script has asked for it
        self._pass_number = 0
        self._batches_done = 0  # when the pass began, which is more than none only after a restart
        self._own_loader = _with_indices(loader, self._share_of_indices)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":  # a copy or a pickle is being built
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        self.told_length = self._length()
        return self.told_length

    def _length(self) -> int:
        return math.ceil(len(self._loader) / self._size)

    @property
    def is_split_by_us(self) -> bool:
        """Or else a sampler has done some of that."""
        return self._size == self._script.world_size

    def measure(self) -> Measure:
        try:
            length = self._length()
            stretch = len(self._loader) / length if length else 1.0
        except TypeError:
            return Measure(float(self._size), None)
        return Measure(stretch, length)

    def __iter__(self) -> Iterator[Any]:
        number, skipped = self._guide.begin()
        self._pass_number = number
        self._batches_done = skipped
        position = self._position_in(number)
        is_spent = False
        if self._own_loader is None:
            order = self._order(self._loader, number, self._size)
            batches = self._share(order, position, skipped)
        else:
            if "iteration" in vars(self._own_loader):  # Accelerate's seeds its sampler by that
                self._own_loader.iteration = number
            batches = iter(self._own_loader)
        try:
            for turn, batch in enumerate(batches, skipped):
                index_in_pass = self._guide.passed + turn * self._size + position
                self._guide.take(size_in(self._loader, index_in_pass, batch) or 0)
                yield batch
            is_spent = True
        finally:
            self._guide.end(is_spent=is_spent)

    def _position_in(self, pass_number: int) -> int:
        """Which batch of each turn is this process's."""
        return (self._rank + pass_number) % self._size

    def _share_of_indices(self, sampler: Iterable[Any]) -> Iterator[Any]:
        number = self._pass_number
        skipped = self._batches_done
        self._wind(sampler, number)
        order = self._order(sampler, number, self._size * TURNS_AT_ONCE)
        first = list(islice(order, self._size * TURNS_AT_ONCE))
        if self.is_split_by_us and self._size > 1:  # the coordinator checks that all drew the same order
            digest = hashlib.sha256(repr(first).encode()).hexdigest()
            self._script.channel.send(Order(f"{self._guide.salt} {number}", digest))
        yield from self._share(chain(first, order), self._position_in(number), skipped)

    def _wind(self, sampler: Any, number: int) -> None:
        """A sampler of the script's own may shuffle in place, or count its epochs. So after a restart it
        draws the orders of the earlier passes first.
        """
        is_own = any(
            not type(part).__module__.startswith(("torch.", "accelerate.")) for part in self._samplers
        )
        if is_own and hasattr(sampler, "__len__") and self._guide.salt not in self._script.wound:
            for earlier in range(number):
                for _ in islice(self._order(sampler, earlier, TURNS_AT_ONCE), len(sampler) + 1):
                    pass
        self._script.wound.add(self._guide.salt)

    def _order(self, items: Iterable[Any], number: int, at_once: int) -> Iterator[Any]:
        """A shuffle may be drawn at any item, so all are taken under the pass's own generators."""
        salt = [self._guide.salt] if self._guide.salt else []
        seed = derive_seed(self._script.setup.training["seed"], "pass", number, *salt)
        for owner in (self._loader, *self._samplers):
            reseed(owner, seed)
        for sampler in self._samplers:
            if isinstance(sampler, DistributedSampler) and sampler.num_replicas == self._script.world_size:
                sampler.rank = (self._script.rank + number) % sampler.num_replicas
        generators = LentGenerators(seed)
        with generators:
            iterator = iter(items)
        while True:
            with generators:
                some = list(islice(iterator, at_once))
            if not some:
                return
            yield from some

    def _share(self, order: Iterator[Any], position: int, skipped: int) -> Iterator[Any]:
        order = islice(order, self._guide.passed, None)

        def next_turn() -> list[Any]:
            return list(islice(order, self._size))

        first = next_turn()
        turns = chain([first] if first else [], iter(next_turn, []))
        for turn in islice(turns, skipped, None):
            filled_up = chain(turn, cycle(first))
            yield next(islice(filled_up, position, None))


def _parts_made_by(sampler: Any) -> int:
    """A sampler, or a part of Accelerate's, may have done some of the splitting, or all."""
    if isinstance(sampler, DistributedSampler):
        return sampler.num_replicas
    if not type(sampler).__module__.startswith("accelerate."):
        return 1
    is_dispatcher = type(sampler).__name__ == "DataLoaderDispatcher"  # rank 0 reads the batches of all
    return getattr(sampler.state if is_dispatcher else sampler, "num_processes", 1)


def repeat_instead_of_cycling(modules: Iterable[ModuleType]) -> None:
    """`itertools.cycle` repeats what its first pass gave, which after a restart is only that pass's rest."""
    stand_in = SimpleNamespace(**vars(itertools) | {"cycle": _repeated})
    for variables in map(vars, modules):
        variables.update({name: _repeated for name, value in variables.items() if value is cycle})
        variables.update({name: stand_in for name, value in variables.items() if value is itertools})


def _repeated(items: Iterable[Any]) -> Iterator[Any]:
    is_a_share = isinstance(items, Shard) and items.measure().length != 0
    return _pass_after_pass(items) if is_a_share else cycle(items)


def _pass_after_pass(shard: Iterable[Any]) -> Iterator[Any]:
    yield from shard  # may be empty, if it is the rest of a pass
    while True:
        batches = iter(shard)
        first = list(islice(batches, 1))
        if not first:
            return
        yield from chain(first, batches)


class Again:
    """An iterable that is made anew for each pass."""

    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        self.make = make

    def __iter__(self) -> Iterator[Any]:
        return self.make()


def _with_indices(loader: Any, share: Callable[[Iterable[Any]], Iterator[Any]]) -> Any:
    """A copy of the loader that loads only a share of its indices. None unless it is sure to go by them."""
    if type(loader).__name__ == "DataLoaderShard":  # Accelerate's hands its work to the one that it holds
        inner = _with_indices(loader.base_dataloader, share)
        if inner is None:
            return None
        wrapper = object.__new__(type(loader))
        vars(wrapper).update(vars(loader), base_dataloader=inner)
        return wrapper
    methods = ("__iter__", "_get_iterator")
    is_plain = all(getattr(type(loader), name, None) is getattr(DataLoader, name) for name in methods)
    if not is_plain or isinstance(loader.dataset, IterableDataset):
        return None
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    own = copy.copy(loader)
    indices = Again(lambda: share(getattr(loader, name)))
    vars(own).update({name: indices, "_iterator": None})  # a DataLoader refuses setattr
    return own


def _samplers(owner: Any) -> Iterator[Any]:
    sampler = getattr(owner, "batch_sampler", None)
    if sampler is None:
        sampler = getattr(owner, "sampler", None)
    if sampler is not None:
        yield sampler
        yield from _samplers(sampler)
