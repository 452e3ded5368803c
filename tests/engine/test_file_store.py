"""What a node sends stays inside the run's folder, and replaces nothing that should be kept."""

import os
import tempfile
from pathlib import Path

import pytest

from roundhouse.client.files import copy_files
from scheduler_app.engine.files.delivery import Delivery
from scheduler_app.engine.files.file_store import FileStore
from scheduler_app.management.remote import frames
from scheduler_app.protocol.files import entries
from scheduler_app.protocol.frames import ProtocolError
from scheduler_app.protocol.messages import FilePart, FilesSent
from scheduler_app.reports.run.files import file_in
from tests.scripts.test_files import texts


@pytest.fixture
def deliver(tmp_path):
    """Each delivery goes to a new store, as after a restart of the coordinator."""

    def deliver(files=None, *, links=None, rank=0, start=1, removed=(), spare=()):
        with tempfile.TemporaryDirectory(dir=tmp_path) as scratch:
            delivery = Delivery(Path(scratch), [], 100)
            for name, text in (files or {}).items():
                delivery.take(FilePart(name, len(text), 0, modified=10**18, mode=0o750), text.encode())
            for name, target in (links or {}).items():
                delivery.take(FilePart(name, 0, 0, link=target), b"")
            delivery.end(FilesSent(start, list(removed), list(spare), 0, ""))
            FileStore(tmp_path, 20, 1, is_script=True).keep(delivery, rank, set())
        return delivery.refused

    return deliver


@pytest.mark.parametrize("target", ["/tmp", "../..", "up/../..", "../here/../private"])
def test_a_link_that_could_lead_out_is_refused(deliver, target):
    with pytest.raises(ProtocolError, match="a file outside output_dir"):
        deliver(links={"folder/link": target})


def test_nothing_is_written_or_removed_through_a_link(deliver, tmp_path):
    deliver({"model.pt": "kept"}, links={"a/b/up": "../..", "loop": "loop"})
    deliver(removed=["a/b/up/model.pt"], start=2)
    deliver(links={"a/b/up/out": "../../.."})  # from where `up` leads, that would be far outside

    files = tmp_path / "files"
    assert (files / "a/b/up/out").resolve() == files and texts(files) == {"model.pt": "kept"}
    assert [file_in(files, name) for name in ("a/b/up/out/model.pt", "loop", "../files.json")] == [
        files / "model.pt",
        None,
        None,
    ]


def test_what_a_restart_replaces_or_removes_is_kept_but_for_a_log_that_grew(deliver, tmp_path):
    deliver({"model.pt": "a", "old.pt": "b", "grown.log": "1", "anew.log": "1"})
    deliver({"model.pt": "c", "grown.log": "12", "anew.log": "2"}, removed=["old.pt"], start=2)
    deliver({"model.pt": "d"}, start=2)
    deliver({"model.pt": "e"}, start=4)
    deliver({"model.pt": "late"}, start=3)  # from a node that was away meanwhile

    assert texts(tmp_path / "files") == {"model.pt": "e", "grown.log": "12", "anew.log": "2"}
    assert texts(tmp_path / "versions/before-restart-1") == {"model.pt": "a", "old.pt": "b", "anew.log": "1"}
    assert sorted(texts(tmp_path / "versions").values()) == ["1", "a", "b", "d", "late"]


def test_only_files_that_the_node_can_spare_make_room(deliver, tmp_path):
    deliver({"images": "x" * 18})
    assert list(deliver({"model.pt": "model"})) == ["model.pt"]
    deliver(spare=["images"])

    assert (deliver({"model.pt": "model"}), texts(tmp_path / "files")) == ({}, {"model.pt": "model"})


def copy_from_a_server(source, target):
    sent = []
    frames.send_files(sent.append, source)
    frames.receive_files(iter(sent).__next__, target)


@pytest.mark.parametrize("copy", [copy_files, copy_from_a_server])
def test_an_export_has_the_times_modes_and_links_also_over_an_earlier_one(deliver, tmp_path, copy):
    deliver({"1/model.pt": "one", "2/model.pt": "two"}, links={"latest": "1"})
    copy(tmp_path / "files", out := tmp_path / "out")
    deliver(links={"latest": "2"})
    copy(tmp_path / "files", out)

    assert dict(entries(out)) == dict(entries(tmp_path / "files"))
    assert (out / "latest/model.pt").read_text() == "two" and os.access(out / "1/model.pt", os.X_OK)
    assert (out / "1").stat().st_mtime_ns == 10**18
