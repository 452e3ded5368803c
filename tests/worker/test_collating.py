"""A stream is batched if it holds samples, whatever else the job does with its `collate`."""

import sys
from types import SimpleNamespace

import pytest
import torch

from scheduler_app.worker.jobs.data import open_data
from scheduler_app.worker.jobs.job import Job
from scheduler_app.worker.model.group import Group
from tests.training import source

START = """
    import itertools, torch
    from concurrent.futures import ThreadPoolExecutor
    from torch.utils.data import DataLoader, default_collate

    ROWS = [(torch.ones(4), 1)] * 5

    def samples():
        while True:
            yield from ROWS
"""
COLLATES = {
    "function": "def collate(samples): return default_collate(samples)",
    "torch's": "collate = default_collate",
    "object": """
        class Collator:
            def __call__(self, features): return default_collate(features)
        collate = Collator()
    """,
}
OF_SAMPLES = {
    "in evaluate": "def make_data(): return samples()\ndef evaluate(): return collate(ROWS)",
    "at the top": "HELD_OUT = collate(ROWS)\ndef make_data(): return samples()",
    "in make_data": "def make_data():\n collate(ROWS)\n return samples()",
    "in the stream": "def make_data():\n collate(ROWS)\n yield from samples()",
}
OF_BATCHES = {
    "yielded": "def make_data(): yield collate(ROWS)",
    "changed": "def make_data(): yield (*collate(ROWS), 'more')",
    "made first": "def make_data(): return itertools.cycle([collate(ROWS)])",
    "made at the top": "BATCHES = [collate(ROWS)]\ndef make_data(): yield from BATCHES",
    "loader": "def make_data(): yield from DataLoader(ROWS, 5, collate_fn=collate)",
    "loader's process": "def make_data(): yield from DataLoader(ROWS, 5, collate_fn=collate, num_workers=1)",
    "thread": "def make_data(): yield from ThreadPoolExecutor().map(collate, [ROWS])",
}


@pytest.fixture
def first_batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace())

    def take(*parts):
        (tmp_path / "streaming.py").write_text(source(START, *parts))
        setup = SimpleNamespace(entry="streaming.py", training={"params": {}}, defaults={})
        job = Job(setup, SimpleNamespace(folder=tmp_path), {"rank": 0, "batch_size": 16})
        data = open_data(job, {"seed": 0}, Group(), lambda: None)
        data.restart([(0, 0)])
        return data.take()

    yield take
    del sys.modules["streaming"]


@pytest.mark.parametrize("collate", COLLATES)
@pytest.mark.parametrize("use", OF_SAMPLES | OF_BATCHES)
def test_only_a_stream_of_samples_is_batched(first_batch, collate, use):
    batch = first_batch(COLLATES[collate], (OF_SAMPLES | OF_BATCHES)[use])

    rows = 16 if use in OF_SAMPLES else 5
    assert batch.size == rows and batch.content[0].equal(torch.ones(rows, 4))
