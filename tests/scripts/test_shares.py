"""Each row is trained once in an epoch, whatever the loader."""

import random
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from scheduler_app.worker.jobs.job import seed_everything
from scheduler_app.worker.scripts.places import Place
from scheduler_app.worker.scripts.shard import Shard

ROWS = 64


class Buckets:
    """Each is shuffled when its turn comes."""

    def __init__(self, shuffle):
        self.buckets, self.shuffle = [list(range(first, first + 16)) for first in range(0, ROWS, 16)], shuffle
        self.own = numpy.random.default_rng()

    def __len__(self):
        return ROWS // 4

    def __iter__(self):
        for bucket in self.buckets:
            self.shuffle(self, bucket)
            yield from (bucket[first : first + 4] for first in range(0, 16, 4))


class Stream(IterableDataset):
    def __iter__(self):
        for first in range(0, ROWS, 16):
            yield from first + torch.randperm(16)


class OwnIteration(DataLoader):
    """As timm's is: it goes through an iterator that it made at the start."""

    def __init__(self):
        super().__init__(range(ROWS), 4)
        self.batches = list(super().__iter__())

    def __iter__(self):
        return iter(self.batches)


def prepared(rank):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(DataLoader(range(ROWS), 4, shuffle=True), torch.device("cpu"), 1, 0)


LOADERS = {
    "plain": lambda rank: DataLoader(range(ROWS), 4, shuffle=True),
    "in place": lambda rank: DataLoader(
        range(ROWS), batch_sampler=Buckets(lambda _, rows: random.shuffle(rows))
    ),
    "numpy": lambda rank: DataLoader(
        range(ROWS), batch_sampler=Buckets(lambda _, rows: numpy.random.shuffle(rows))
    ),
    "own generator": lambda rank: DataLoader(
        range(ROWS), batch_sampler=Buckets(lambda self, rows: self.own.shuffle(rows))
    ),
    "stream": lambda rank: DataLoader(Stream(), 4),
    "own iteration": lambda rank: OwnIteration(),
    "distributed": lambda rank: DataLoader(range(ROWS), 4, sampler=DistributedSampler(range(ROWS), 2, rank)),
    "accelerate": prepared,
}


class Worker:
    def __init__(self, rank, make_loader, place=None, world_size=2):
        self.rank, self.place, self.salt, self.step = rank, place or Place(0), 0, 0
        setup, channel = SimpleNamespace(training={"seed": 0}), SimpleNamespace(send=lambda message: None)
        script = SimpleNamespace(rank=rank, world_size=world_size, setup=setup, channel=channel, wound=set())
        self.shard = Shard(make_loader(rank), self, script)

    @property
    def passed(self):
        return self.place.passed

    def begin(self):
        return self.place.begin(self.step)

    def take(self, samples):
        self.step += 1
        seed_everything(1000 * self.rank + self.step)  # as dropout draws on

    def end(self, *, is_spent):
        self.place.resume_at = None

    def epoch(self):
        return [int(row) for batch in self.shard for row in batch]


@pytest.mark.parametrize("make_loader", LOADERS.values(), ids=LOADERS)
def test_shares_are_equal_cover_each_row_once_and_are_found_again_after_a_restart(make_loader):
    workers = [Worker(rank, make_loader) for rank in range(2)]
    epochs = [[worker.epoch() for worker in workers] for _ in range(3)]
    restarted = Worker(1, make_loader, Place(0, number=2, began_at=0, resume_at=3))

    for first, second in epochs:
        assert len(first) == len(second) and sorted(first + second) == list(range(ROWS))
    assert sorted(epochs[0][1]) != sorted(epochs[1][1])
    assert restarted.epoch() == epochs[2][1][12:]


@pytest.mark.parametrize("make_loader", [LOADERS["plain"], LOADERS["stream"]])
@pytest.mark.parametrize(("before", "now"), [(1, 3), (3, 2), (2, 1)])
def test_a_pass_goes_on_at_its_next_batch_with_another_number_of_workers(make_loader, before, now):
    def batches(rank, world_size, place):
        return [tuple(map(int, batch)) for batch in Worker(rank, make_loader, place, world_size).shard]

    order = batches(0, 1, Place(0))
    rest = []
    for rank in range(now):
        place = Place(0, began_at=0, resume_at=1)
        place.share_out(before, now)
        rest += batches(rank, now, place)

    filling = -len(order[before:]) % now
    assert sorted(rest) == sorted(order[before:] + order[before % now :][:filling])


def test_a_sampler_whose_order_cannot_be_made_the_same_fails_the_run(script):
    loop = """
        import random, torch, roundhouse

        class Unseeded:
            def __iter__(self):
                return iter(random.Random().sample(range(64), 64))

        optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters())
        loader = torch.utils.data.DataLoader(range(64), sampler=Unseeded())
        for row in roundhouse.join(model, optimizer).shard(loader):
            optimizer.step()
    """
    run = script(loop, nodes=2)

    assert (run.state, run.reason) == (
        "FAILED",
        "job_error",
    ) and "another order on each worker" in run.message
