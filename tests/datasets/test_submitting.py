import os
from pathlib import Path

import pytest

from scheduler_app import actions
from scheduler_app.errors import BadInput
from scheduler_app.models import Experiment
from scheduler_app.spec import survey as surveying
from scheduler_app.spec.data import located
from scheduler_app.spec.survey import survey
from tests.datasets.conftest import contents


@pytest.mark.parametrize(
    ("entry", "name", "path"),
    [
        ("tokens.bin", "tokens.bin", "/here/tokens.bin"),
        ("./data/train/", "data/train", "/here/data/train"),
        ("job/data/train", "data/train", "/here/job/data/train"),
        ("../shards", "shards", "/shards"),
        ("/mnt/tokens.bin", "tokens.bin", "/mnt/tokens.bin"),
        ("data/fr=/mnt/lang=fr", "data/fr", "/mnt/lang=fr"),
    ],
)
def test_where_it_appears(entry, name, path):
    assert located([entry], Path("/here"), Path("/here/job")) == {name: path}


@pytest.mark.parametrize(
    ("data", "refusal"),
    [
        (["missing"], "missing, which is no file or folder"),
        (["empty"], "holds no file"),
        (["broken"], "a link that leads nowhere"),
        (["pipe"], "a device or a pipe"),
        (["."], "the working folder itself"),
        (["a/../..=words"], "NAME is a path within the working folder"),
        (["name="], "write PATH or NAME=PATH"),
        (["https://example.com/a.bin"], "Download a URL in prepare"),
        (["a=words", "a/b=words"], "Two entries of data would appear at a"),
        (["tiny.py=words"], "hide the job's tiny.py"),
        ([f"a=upload:{'0' * 64}"], "no such upload"),
        ([f"{index}=words" for index in range(101)], "limit of 100 entries"),
    ],
)
def test_refusals(db, write_job, tmp_path, monkeypatch, data, refusal):
    monkeypatch.chdir(tmp_path)
    for folder in ("empty", "broken"):
        (tmp_path / folder).mkdir()
    (tmp_path / "broken" / "link").symlink_to("nowhere")
    (tmp_path / "words").write_text("words")
    os.mkfifo("pipe")
    with pytest.raises(BadInput, match=refusal):
        actions.submit(actions.snapshot(write_job()), {"data": data})
    assert not Experiment.objects.exists()


def test_only_what_was_touched_is_read_again(corpus, tmp_path, monkeypatch):
    expected = {name: len(content) for name, content in contents(corpus).items()}
    (corpus / "images" / "loop").symlink_to(corpus)
    (corpus / ".env").write_text("TOKEN=secret")
    first, read, read_piece = survey(corpus, tmp_path / "hashes"), [], surveying.read_piece
    assert first.files == expected
    monkeypatch.setattr(surveying, "read_piece", lambda *given: read.append(given[1]) or read_piece(*given))

    assert survey(corpus, tmp_path / "hashes") == first
    assert read == []
    os.utime(corpus / ".zarray", (0, 0))
    assert survey(corpus, tmp_path / "hashes") == first
    assert len(read) == 1
