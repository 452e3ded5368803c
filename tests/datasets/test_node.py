"""A node's side, with a coordinator that is only a queue."""

import os
import shutil
from collections import deque
from types import SimpleNamespace

import pytest

from scheduler_app.protocol import frames
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.manifest import PIECE, read_piece
from scheduler_app.spec.survey import root_of, survey
from scheduler_app.worker.node import datasets
from scheduler_app.worker.node.environment import BuildFailed
from tests.datasets.conftest import contents


class Node:
    def __init__(self, folder):
        self.folder, self.home, self.starts = folder, folder / "node", 0

    def get(self, path, *, breaks_after=None, meanwhile=lambda: None, stays=False):
        """Returns where it appears. `sent` is then the bytes of the pieces that arrived."""
        manifest, waiting = survey(path, self.folder / "hashes"), deque()
        meanwhile()
        self.sent = self.most_waiting = 0
        self.starts += 1

        def answer(request):
            if isinstance(request, m.NeedData):
                is_piece = request.piece is not None
                piece = is_piece and manifest.pieces[request.piece]
                content = read_piece(root_of(path, manifest), piece) if is_piece else manifest.encoded
                waiting.append((m.File(len(content)).frame()[frames.HEADER.size :], 0))
                waiting.extend((body, len(body) * is_piece) for _, body in frames.data_frames([content]))
                self.most_waiting = max(self.most_waiting, sum(size for _, size in waiting))

        def next_frame():
            if breaks_after is not None and self.sent >= breaks_after:
                raise EOFError
            body, size = waiting.popleft()
            self.sent += size
            return 0, bytearray(body)

        work = self.folder / f"work-{self.starts}"
        before = len(datasets._locks)
        try:
            data = [m.Data(name="in/here", digest=manifest.digest, path="")]
            datasets.Datasets(self.home, answer, next_frame).provide(data, work, self.folder)
        finally:
            while len(datasets._locks) > before and not stays:  # as when its process ends
                datasets._locks.pop().close()
        return work / "in" / "here"


@pytest.fixture
def node(tmp_path):
    yield Node(tmp_path)
    while datasets._locks:
        datasets._locks.pop().close()


def test_only_what_the_node_lacks_travels(node, corpus):
    total = sum(map(len, contents(corpus).values()))
    with pytest.raises(EOFError):
        node.get(corpus, breaks_after=2 * PIECE + PIECE // 2)
    before_the_break = node.sent

    assert contents(here := node.get(corpus)) == contents(corpus)
    assert total <= before_the_break + node.sent < total + PIECE
    assert not any(path.stat().st_mode & 0o222 for path in here.rglob("*") if path.is_file())
    assert contents(node.get(corpus)) == contents(corpus)
    assert node.sent == 0

    (corpus / "images" / "0" / "new.jpg").write_bytes(b"new")
    assert contents(node.get(corpus)) == contents(corpus)
    assert 0 < node.sent < sum(range(600))
    assert node.get(corpus / "tokens.bin").read_bytes() == (corpus / "tokens.bin").read_bytes()
    assert node.sent == 0


def test_no_more_than_a_few_pieces_wait_in_memory(node, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(10 * PIECE)
    node.get(tmp_path / "large")
    assert node.most_waiting == datasets.AHEAD < node.sent


def test_a_harmed_copy_is_mended(node, corpus):
    files = (node.get(corpus) / "tokens.bin").resolve().parent
    (files / "tokens.bin").chmod(0o644)
    with (files / "tokens.bin").open("r+b") as file:
        file.write(b"harm")
    (files / ".zarray").unlink()
    (files / "stray").write_text("x")

    assert contents(node.get(corpus)) == contents(corpus)
    assert PIECE < node.sent < 2 * PIECE


def test_a_piece_that_changed_after_hashing_is_refused(node, corpus):
    with pytest.raises(BuildFailed, match="has changed since it was submitted"):
        node.get(corpus, meanwhile=lambda: (corpus / ".zarray").write_text("[]"))
    assert not list(node.home.glob("data/*/seal"))


def test_the_oldest_unused_data_makes_way_unless_that_would_not_do(node, tmp_path, monkeypatch):
    def disk_usage(folder):
        used = sum(path.stat().st_size for path in node.home.glob("data/*/files/*"))
        return SimpleNamespace(free=datasets.SPARE_BYTES + 350_000 - used)

    def get(name, size, **options):
        (tmp_path / name).write_bytes(os.urandom(size))
        node.get(tmp_path / name, **options)
        for folder in node.home.glob("data/*/"):
            os.utime(folder, (0, folder.stat().st_mtime - 60))

    def kept():
        return {path.name for path in node.home.glob("data/*/files/*")}

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    get("in use", 100_000, stays=True)
    get("old", 100_000)
    get("recent", 100_000)
    get("new", 100_000)
    assert kept() == {"in use", "recent", "new"}

    with pytest.raises(BuildFailed, match="no room for the data"):
        get("too large", 300_000)
    assert (node.sent, kept()) == (0, {"in use", "recent", "new"})
