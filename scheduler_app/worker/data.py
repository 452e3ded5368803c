"""Where a round's batches come from: a Dataset that the coordinator deals out, or the job's own iterable."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from scheduler_app.wire.tensors import HOST
from scheduler_app.worker.group import Group
from scheduler_app.worker.job import Job, JobError, derive_seed, seed_everything
from scheduler_app.worker.shuffle import Shuffle

INDICES_AT_ONCE = 1 << 14
END = object()


def open_data(
    job: Job, settings: dict[str, Any], group: Group, on_progress: Callable[[], None]
) -> DealtData | StreamedData:
    seed_everything(settings["seed"])
    data = job.call("make_data")
    is_map = isinstance(data, Dataset) or (hasattr(data, "__getitem__") and hasattr(data, "__len__"))
    is_batches = isinstance(data, list | tuple) and not job.has("collate")
    if is_map and not is_batches and not isinstance(data, IterableDataset):
        return DealtData(job, data, settings, group)
    if not isinstance(data, Iterable):
        raise JobError(
            f"make_data returned {type(data).__name__}. Return a Dataset or an iterable of batches."
        )
    return StreamedData(job, data, settings["seed"], group, on_progress)


class DealtData:
    cursor = (0, 0)

    def __init__(self, job: Job, dataset: Any, settings: dict[str, Any], group: Group) -> None:
        self.own_batches = (group.index, None, group.size)  # the processes take turns
        self.job, self.batch_size = job, settings["batch_size"]
        self.size: int | None = len(dataset)
        self.shuffle = Shuffle(len(dataset), settings["seed"])
        self.ranges: list[list[int]] = []
        self.fetch = Fetch(job, dataset, self.shuffle)
        self.loader = None
        if settings["loader_workers"]:
            self.loader = DataLoader(
                self.fetch,
                batch_size=None,
                sampler=self,
                collate_fn=_unchanged,
                num_workers=settings["loader_workers"],
                persistent_workers=True,
                multiprocessing_context="fork",  # no other kind of process can be handed the job
                pin_memory=job.context["device"].type == "cuda",
                generator=torch.Generator(),  # or starting it would draw from the round's own seed
            )

    def batches(self, lease: dict[str, Any]) -> Iterator[Any]:
        self.ranges = lease["ranges"] if self.size else []
        made: Iterator[Any] = (self.fetch.batch(indices) for _, indices in self)
        if self.loader is not None:
            with HOST:
                made = iter(self.loader)
        for position in islice(self._positions(), *self.own_batches):
            self.job.context["epoch"] = position // self.shuffle.size
            yield next(made)

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        """The position and the indices for each of this process's batches of the lease."""
        indices = (
            index
            for start, stop in self.ranges
            for block in range(start, stop, INDICES_AT_ONCE)
            for index in self.shuffle.indices(block, min(stop, block + INDICES_AT_ONCE))
        )
        batches = ((start, list(islice(indices, self.batch_size))) for start in self._positions())
        return islice(batches, *self.own_batches)

    def _positions(self) -> Iterator[int]:
        return (position for start, stop in self.ranges for position in range(start, stop, self.batch_size))


class Fetch(Dataset[Any]):
    def __init__(self, job: Job, dataset: Any, shuffle: Shuffle) -> None:
        self.job, self.dataset, self.shuffle = job, dataset, shuffle

    def __getitem__(self, request: tuple[int, list[int]]) -> Any:
        """In a loader process, which outlives rounds and so is brought up to date for each batch."""
        position, indices = request
        self.job.context["epoch"] = position // self.shuffle.size
        seed_everything(derive_seed("batch", self.shuffle.seed, position))
        return to_device(self.batch(indices), HOST)  # so that the loader can pin it

    def batch(self, indices: list[int]) -> Any:
        if type(self.dataset) is TensorDataset and not self.job.has("collate"):
            rows = torch.tensor(indices, device=HOST)
            return [tensor[rows] for tensor in self.dataset.tensors]
        many = getattr(self.dataset, "__getitems__", None)
        samples = many(indices) if many else [self.dataset[index] for index in indices]
        return (
            self.job.call("collate", samples=samples) if self.job.has("collate") else default_collate(samples)
        )


def _unchanged(batch: Any) -> Any:
    return batch


class StreamedData:
    size = None

    def __init__(
        self, job: Job, first: Iterable[Any], seed: int, group: Group, on_progress: Callable[[], None]
    ) -> None:
        self.job, self.seed, self.group, self.on_progress = job, seed, group, on_progress
        self.unused: Iterable[Any] | None = first  # made for epoch 0, step 0
        self.iterator: Iterator[Any] = iter(())
        self.cursor = (-1, 0)  # the epoch, and the batches taken from it

    def batches(self, lease: dict[str, Any]) -> Iterator[Any]:
        """Winds to the lease's cursor at once, before the round is seeded."""
        if self.cursor != (cursor := tuple(lease["cursors"][self.group.index])):
            self._open(*cursor)
        return self._endless()

    def _endless(self) -> Iterator[Any]:
        while True:
            epoch, step = self.cursor
            if (batch := next(self.iterator, END)) is not END:
                self.cursor = (epoch, step + 1)
                yield batch
            elif step:
                self._open(epoch + 1, 0)
            elif self.group.size > 1:  # the others would wait for its gradients
                rank = self.job.context["rank"]
                raise JobError(
                    f"make_data has no batch for one process, rank {rank}. Check its split by rank."
                )
            else:
                return

    def _open(self, epoch: int, step: int) -> None:
        skips_itself = self.job.takes("make_data", "start_step")
        self.job.context.update(epoch=epoch, start_step=step if skips_itself else 0)
        with _own_randomness():
            data, self.unused = self.unused, None
            if data is None or (epoch, self.job.context["start_step"]) != (0, 0):
                seed_everything(self.seed)  # as at first: synthetic data and random splits stay the same
                data = self.job.call("make_data")
            # An order is drawn with the first batch, so that is taken under the epoch's own seed.
            # A generator's body starts only then, and may split one shuffle by rank.
            rank = None if inspect.isgenerator(data) else self.job.context["rank"]
            seed_everything(derive_seed(self.seed, "epoch", epoch, rank))
            iterator = iter(data)
            self.iterator = chain(list(islice(iterator, 1)), iterator)
            if not skips_itself:
                for _ in islice(self.iterator, step):
                    self.on_progress()
        self.cursor = (epoch, step)


@contextmanager
def _own_randomness() -> Iterator[None]:
    """Leaves the generators at a seed that follows from where they were."""
    resume_with = random.getrandbits(63)
    yield
    seed_everything(resume_with)


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        if batch.layout == torch.strided and not batch.is_nested and 0 in batch.stride():
            batch = batch.contiguous()  # an expanded tensor cannot be pinned
        if device.type == "cuda" and batch.device.type == "cpu":
            return batch.pin_memory().to(device, non_blocking=True)
        return batch.to(device)
    if isinstance(batch, Mapping):
        moved = {key: to_device(value, device) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return moved
        batch = copy.copy(batch)  # keeps its class, such as a tokenizer's BatchEncoding
        batch.update(moved)
        return batch
    if callable(getattr(batch, "to", None)):  # before tuples: a PackedSequence keeps its sizes on the CPU
        return batch.to(device)
    if isinstance(batch, list | tuple):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if fields := _fields(batch):
        batch = copy.copy(batch)
        for name, value in fields.items():
            object.__setattr__(batch, name, to_device(value, device))  # it may be frozen
    return batch


def _fields(batch: Any) -> dict[str, Any]:
    is_record = dataclasses.is_dataclass(type(batch))
    return {each.name: getattr(batch, each.name) for each in dataclasses.fields(batch)} if is_record else {}


def sample_count(batch: Any) -> int | None:
    """The length of the first tensor."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.ndim else 1
    named = batch if isinstance(batch, Mapping) else _fields(batch)
    items = batch if isinstance(batch, list | tuple) else named.values()
    return next((count for count in map(sample_count, items) if count is not None), None)
