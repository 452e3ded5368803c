"""Where batches come from: a Dataset that the coordinator deals out, or the job's own iterable."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from scheduler_app.protocol.messages import Cursor, Range, Training
from scheduler_app.protocol.tensors import HOST
from scheduler_app.worker.errors import JobError
from scheduler_app.worker.jobs.job import Job, derive_seed, seed_everything
from scheduler_app.worker.jobs.shuffle import Shuffle
from scheduler_app.worker.model.group import Group

INDICES_AT_ONCE = 1 << 14
NAMED_SAMPLES = 64


class Batch(NamedTuple):
    content: Any
    size: int | None  # in samples; None if there is no telling


class Request(NamedTuple):
    """A batch that is still to be loaded."""

    position: int  # of its first sample, in the shuffled order
    indices: list[int]


def open_data(
    job: Job, settings: Training, group: Group, on_progress: Callable[[], None]
) -> DealtData | StreamedData:
    seed_everything(settings["seed"])
    with job.collating.watched() if job.has("collate") else nullcontext():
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
    """The ranges that the worker is dealt, in their order. Its processes take turns at their batches."""

    cursor = (0, 0)

    def __init__(self, job: Job, dataset: Any, settings: Training, group: Group) -> None:
        self.job = job
        self.group = group
        self.batch_size = settings["batch_size"]
        self.size: int | None = len(dataset)
        self.shuffle = Shuffle(len(dataset), settings["seed"])
        self.fetch = Fetch(job, dataset, self.shuffle)
        self.requests = Requests()
        self.loaded: Iterator[Any] = iter(())
        self.position = 0  # of the latest batch
        self.loader = None
        if settings["loader_workers"]:
            self.loader = DataLoader(
                self.fetch,
                batch_size=None,
                sampler=self.requests,
                collate_fn=_unchanged,
                num_workers=settings["loader_workers"],
                persistent_workers=True,
                multiprocessing_context="fork",  # no other kind of process can be handed the job
                pin_memory=job.context["device"].type == "cuda",
                generator=torch.Generator(),  # or starting it would draw from the round's own seed
            )

    def restart(self, cursors: list[Cursor]) -> None:
        self.requests.parts.clear()
        self.loaded = iter(())

    def extend(self, ranges: list[Range]) -> None:
        indices = (
            index
            for start, stop in ranges
            for block in range(start, stop, INDICES_AT_ONCE)
            for index in self.shuffle.indices(block, min(stop, block + INDICES_AT_ONCE))
        )
        positions = (position for start, stop in ranges for position in range(start, stop, self.batch_size))
        batches = (Request(position, list(islice(indices, self.batch_size))) for position in positions)
        if self.size:
            self.requests.parts.append(islice(batches, self.group.index, None, self.group.size))

    def take(self) -> Batch | None:
        if self.loader is None:
            request = next(self.requests, None)
            fetched = None if request is None else self.fetch.batch(request)
        else:
            fetched = next(self.loaded, None)
            if fetched is None:  # more may have been dealt since it ran dry
                with HOST:
                    self.loaded = iter(self.loader)
                fetched = next(self.loaded, None)
        if fetched is None:
            return None
        self.position, batch = fetched
        self.job.context["epoch"] = self.position // self.shuffle.size
        return Batch(batch, self.batch_size)

    def describe(self, batch: Batch) -> str:
        """Names the latest batch's samples: only those that are not finite themselves, if there are any."""
        indices = self.shuffle.indices(self.position, self.position + self.batch_size)
        indices = sorted({indices[row] for row in _bad_rows(batch.content, self.batch_size)} or indices)
        named = ", ".join(map(str, indices[:NAMED_SAMPLES]))
        if len(indices) > NAMED_SAMPLES:
            named += ", …"
        noun = "samples" if len(indices) > 1 else "sample"
        return f"{noun} {named} of the Dataset"


class Requests(Iterator[Request]):
    """The coming batches. Unlike a generator, it can run dry and then go on."""

    def __init__(self) -> None:
        self.parts: deque[Iterator[Request]] = deque()

    def __next__(self) -> Request:
        while self.parts:
            if request := next(self.parts[0], None):
                return request
            self.parts.popleft()
        raise StopIteration


class Fetch(Dataset[Any]):
    def __init__(self, job: Job, dataset: Any, shuffle: Shuffle) -> None:
        self.job = job
        self.dataset = dataset
        self.shuffle = shuffle

    def __getitem__(self, request: Request) -> tuple[int, Any]:
        """In a loader process, which outlives rounds and so is seeded for each batch."""
        seed_everything(derive_seed("batch", self.shuffle.seed, request.position))
        position, batch = self.batch(request)
        return position, to_device(batch, HOST)  # so that the loader can pin it

    def batch(self, request: Request) -> tuple[int, Any]:
        self.job.context["epoch"] = request.position // self.shuffle.size
        return request.position, self._collated(request.indices)

    def _collated(self, indices: list[int]) -> Any:
        if type(self.dataset) is TensorDataset and not self.job.has("collate"):
            rows = torch.tensor(indices, device=HOST)
            return [tensor[rows] for tensor in self.dataset.tensors]
        many = getattr(self.dataset, "__getitems__", None)
        samples = many(indices) if many else [self.dataset[index] for index in indices]
        if self.job.has("collate"):
            return self.job.call("collate", samples=samples)
        return default_collate(samples)


def _unchanged(batch: Any) -> Any:
    return batch


class StreamedData:
    size = None

    def __init__(
        self, job: Job, first: Iterable[Any], seed: int, group: Group, on_progress: Callable[[], None]
    ) -> None:
        self.job = job
        self.seed = seed
        self.group = group
        self.on_progress = on_progress
        self.is_unbatched = isinstance(first, IterableDataset) and not job.has("collate")
        # Whether its items are samples. With a `collate`, only the first of them can tell.
        self.holds_samples = None if job.has("collate") and not isinstance(first, DataLoader) else False
        self.unused: Iterable[Any] | None = first  # made for epoch 0, step 0
        self.iterator: Iterator[Any] = iter(())
        self.cursor = (-1, 0)  # the epoch, and the batches taken from it

    def restart(self, cursors: list[Cursor]) -> None:
        epoch, step = cursors[self.group.index]
        if self.cursor != (epoch, step):
            self._open(epoch, step)

    def extend(self, ranges: list[Range]) -> None:
        """It is dealt none."""

    def take(self) -> Batch | None:
        """None if an epoch has no batch."""
        while True:
            epoch, step = self.cursor
            if batch := next(self.iterator, None):
                self.cursor = (epoch, step + 1)
                return batch
            if step:
                self._open(epoch + 1, 0)
            elif self.group.size > 1:  # the others would wait for its gradients
                rank = self.job.context["rank"]
                raise JobError(
                    f"make_data has no batch for one process, rank {rank}. Check its split by rank."
                )
            else:
                return None

    def describe(self, batch: Batch) -> str:
        epoch, step = self.cursor
        return f"batch {step - 1} of epoch {epoch} on rank {self.job.context['rank']}"

    def _open(self, epoch: int, step: int) -> None:
        skips_itself = self.job.takes("make_data", "start_step")
        self.job.context.update(epoch=epoch, start_step=step if skips_itself else 0)
        with _own_randomness():
            data = self.unused
            self.unused = None
            if data is None or (epoch, self.job.context["start_step"]) != (0, 0):
                seed_everything(self.seed)  # as at first: synthetic data and random splits stay the same
                data = self.job.call("make_data")
            # An order is drawn with the first batch, so that is taken under the epoch's own seed.
            # A generator's body starts only then, and may split one shuffle by rank.
            rank = None if inspect.isgenerator(data) else self.job.context["rank"]
            seed_everything(derive_seed(self.seed, "epoch", epoch, rank))
            iterator = self._batches(data)
            self.iterator = chain(list(islice(iterator, 1)), iterator)
            if not skips_itself:
                for _ in islice(self.iterator, step):
                    self.on_progress()
        self.cursor = (epoch, step)

    def _batches(self, data: Iterable[Any]) -> Iterator[Batch]:
        items = self._judged(data) if self.holds_samples is None else iter(data)
        if not self.holds_samples:
            return (Batch(batch, size_in(data, index, batch)) for index, batch in enumerate(items))
        groups = iter(lambda: list(islice(items, self.job.context["batch_size"])), [])
        return (Batch(self.job.call("collate", samples=samples), len(samples)) for samples in groups)

    def _judged(self, data: Iterable[Any]) -> Iterator[Any]:
        """Its items, once the first has shown what they are."""
        with self.job.collating.watched():
            items = iter(data)
            first = list(islice(items, 1))
        if first:
            self.holds_samples = not self.job.collating.has_made(first[0])
        return chain(first, items)


def size_in(loader: Any, index: int, batch: Any) -> int | None:
    """A DataLoader knows the size of its batches, whatever their shape."""
    size = loader.batch_size if isinstance(loader, DataLoader) else None
    if size is None or isinstance(loader.dataset, IterableDataset) or not hasattr(loader.sampler, "__len__"):
        return sample_count(batch)
    return min(size, len(loader.sampler) - index % max(1, len(loader)) * size)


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
    if not dataclasses.is_dataclass(type(batch)):
        return {}
    return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}


def tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
        return
    named = batch if isinstance(batch, Mapping) else _fields(batch)
    for item in batch if isinstance(batch, list | tuple) else named.values():
        yield from tensors_in(item)


def sample_count(batch: Any) -> int | None:
    """The length of the first tensor, or else of the lists that hold one entry for each sample."""
    columns: Sequence[Any] = []
    if isinstance(batch, Mapping):
        columns = list(batch.values())
    elif isinstance(batch, list | tuple):
        columns = batch
    lengths = {len(column) if isinstance(column, list | tuple) else None for column in columns}
    if len(lengths) == 1 and None not in lengths:  # as detection has them, or text
        shapes = [{getattr(entry, "shape", None) for entry in column} for column in columns]
        if any(None in shape or len(shape) > 1 for shape in shapes):
            return lengths.pop()
    return next((len(tensor) if tensor.ndim else 1 for tensor in tensors_in(batch)), None)


def _bad_rows(batch: Any, size: int) -> set[int]:
    with_rows = (
        tensor
        for tensor in tensors_in(batch)
        if tensor.shape[:1] == (size,) and tensor.layout == torch.strided
    )
    are_bad = ((~tensor.isfinite()).reshape(size, -1).any(1) for tensor in with_rows if tensor.numel())
    return {row for is_bad in are_bad for row in is_bad.nonzero().flatten().tolist()}
