"""Ordinary PyTorch programs, with no more changed than the names of their functions."""

import runpy
import zipfile
from pathlib import Path

import pytest
import torch

from scheduler_app import actions
from scheduler_app.worker.jobs.data import to_device
from tests.ports.reviews.net.data import collate_fn
from tests.training import exported, in_background

HERE = Path(__file__).parent
pytestmark = pytest.mark.django_db(transaction=True)


def test_a_resnet_with_batch_norm_augmentation_and_loader_processes():
    with in_background(HERE / "resnet.py", rounds=2, local_steps=10, eval_every=2) as run:
        pass

    assert run.state == "FINISHED", run.message
    assert run.result["accuracy"] > 0.9
    model = runpy.run_path(str(HERE / "resnet.py"))["make_model"]()
    model.load_state_dict(exported(run), strict=True)
    assert model[0].body[1].num_batches_tracked == 20


def test_a_project_as_finder_zips_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "plain.zip", "w") as archive:
        for path in (HERE / "reviews").rglob("*"):
            name = path.relative_to(HERE).as_posix().replace("reviews.csv", "avis-???.csv")
            archive.write(path, name)
            archive.writestr(f"__MACOSX/{name}._", b"\0\5\26\7")
    # Finder stores é as e and an accent, in UTF-8, and does not set the flag that says so.
    zipped = tmp_path / "reviews.zip"
    zipped.write_bytes((tmp_path / "plain.zip").read_bytes().replace(b"avis-???", "avis-e\u0301".encode()))

    with in_background(
        zipped, rounds=2, local_steps=10, batch_size=4, params={"path": "data/avis-é.csv"}
    ) as run:
        pass

    assert run.state == "FINISHED", run.message
    assert run.result == {"accuracy": 1}
    assert [merged.samples for merged in run.rounds.all()] == [2 * 10 * 4] * 2
    assert [parameter.name for parameter in actions.snapshot(zipped).outline.parameters] == ["width", "path"]


def test_a_batch_that_is_a_dataclass_is_moved_to_the_device():
    batch = collate_fn([([1, 2], 0)])

    moved = to_device(batch, torch.device("meta"))

    assert [tensor.is_meta for tensor in (moved.labels, moved.words, batch.words)] == [True, True, False]
