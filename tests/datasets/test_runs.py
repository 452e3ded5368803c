"""Real runs with data, here and over OpenSSH."""

import hashlib
import json
import os
import zipfile

import pytest
from django.conf import settings

from scheduler_app.engine.sessions import data_feed
from scheduler_app.engine.sessions.link import Link
from scheduler_app.management.commands.train import submit
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.manifest import PIECE
from scheduler_app.runner.recording import DatabaseRecorder
from tests.datasets.conftest import contents
from tests.sshd import add_node
from tests.training import printed, resume, warnings

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.timeout(600)]

READS_AND_TRIES_TO_WRITE = """
import hashlib, shutil
files = sorted(path for path in Path("corpus").rglob("*") if path.is_file())
Path("seen").write_text(hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest())
Path("more/own").write_text(str(len(list(Path("more").rglob("*.jpg")))))
for harm in (
    lambda: open("corpus/tokens.bin", "r+b"),
    lambda: open(os.path.realpath("corpus/new"), "w"),
    lambda: os.remove("corpus/.zarray"),
    lambda: os.replace("seen", "corpus/.zarray"),
    lambda: shutil.rmtree("more/images"),
):
    try:
        harm()
    except PermissionError as error:
        print(error)
os.makedirs("corpus/images", exist_ok=True)
"""


def assert_it_read_and_left_alone(run, corpus, before):
    assert run.state == "FINISHED", run.message
    whole = b"".join(path.read_bytes() for path in sorted(corpus.rglob("*")) if path.is_file())
    assert contents(run.files_folder) == {
        "seen": hashlib.sha256(whole).hexdigest().encode(),
        "more/own": b"600",
    }
    assert printed(run).count("`data` is read-only") == 5
    assert contents(corpus) == before


def test_a_script_here_reads_it_in_place(script, corpus):
    before, stored = contents(corpus), set(settings.ROUNDHOUSE_HOME.rglob("*"))

    run = script(READS_AND_TRIES_TO_WRITE, data=[str(corpus), f"more/images={corpus}/images"])

    assert_it_read_and_left_alone(run, corpus, before)
    new = set(settings.ROUNDHOUSE_HOME.glob("[dfn]*/**/*")) - stored
    assert sum(path.stat().st_size for path in new if "programs" not in path.parts) < PIECE / 10


def test_a_node_gets_it_once_although_the_link_breaks_and_the_code_changes(script, corpus, sshd, monkeypatch):
    add_node(sshd.line)
    before, send, large, shown = contents(corpus), Link.send, [], []
    cuts = []
    total = sum(map(len, before.values()))

    async def send_or_break(link, message, data=()):
        large.extend([message] if message == m.File(PIECE) else [])
        if large == [message] and not cuts:
            cuts.append(link.stream.cut())  # which the worker outlives
        if large[2:] == [message]:
            large.append("broken")
            await link.stream.close()  # after what was sent so far
        else:
            await send(link, message, data)

    monkeypatch.setattr(Link, "send", send_or_break)
    monkeypatch.setattr(DatabaseRecorder, "sending", lambda _, figures: shown.append(figures))
    given = {"backend": "inventory", "data": [str(corpus), f"more/images={corpus}/images"]}

    first = script(READS_AND_TRIES_TO_WRITE, **given)
    second = script(READS_AND_TRIES_TO_WRITE, "# a comment", **given)

    for run in (first, second):
        assert_it_read_and_left_alone(run, corpus, before)
    assert first.workers.count() == 2
    assert any("was cut, and is back" in note for note in warnings(first))
    assert any("that it lacks" in note for note in warnings(first))
    assert {"names": ["corpus"], "total": total, "done": 0}.items() <= next(filter(None, shown)).items()
    assert shown[-1] == {}
    assert not second.account["bytes"].get("data")
    assert second.experiment.data == first.experiment.data
    assert second.experiment.job != first.experiment.job


def test_a_job_prepares_each_version_and_stops_when_its_data_changes(train, tmp_path, monkeypatch):
    monkeypatch.setattr(data_feed, "CHECK_SECONDS", 0.1)
    (words := tmp_path / "words.txt").write_text("one")
    job = """
        from pathlib import Path
        def prepare():
            Path("prepared").write_text(Path("words.txt").read_text().upper())
        def evaluate(model):
            print(Path("prepared").read_text())
            return {}
    """
    first = train(job, nodes=1, data=words)
    assert (first.state, printed(first).split()[0]) == ("FINISHED", "ONE")

    was = words.stat()
    words.write_text("two")
    os.utime(words, ns=(was.st_atime_ns, was.st_mtime_ns))
    first = resume(first, rounds=10**6)
    assert first.state == "FAILED"
    assert "The data words.txt ('words.txt' differs) has changed" in first.message
    assert printed(train(job, nodes=1, data=words)).split()[0] == "TWO"

    words.write_text("one")
    assert resume(first, rounds=first.rounds_saved + 1).state == "FINISHED"


def test_a_change_just_before_the_end_is_noticed(script, corpus):
    run = script("os.system('echo more >> corpus/.zarray')", data=[str(corpus)])
    assert run.state == "FAILED"
    assert "'.zarray' differs" in run.message


def test_the_command_finds_it_from_flags_yaml_and_header_and_packs_none_of_it(tmp_path, monkeypatch):

    monkeypatch.chdir(tmp_path)
    (project := tmp_path / "project").mkdir()
    for name in ("header.txt", "yaml.txt", "flag.txt", "code.txt", "replaced.txt", "../large.txt"):
        (project / name).write_text(name)
    names = json.dumps([path.name for path in project.iterdir()])
    header = "# /// script\n# [tool.roundhouse]\n# data = ['header.txt']\n# ///\n"
    (project / "train.py").write_text(f"{header}print({names})")
    (project / "one.yaml").write_text("script: train.py\ndata: [yaml.txt]\n")
    flags = {"data": ["project/flag.txt", "replaced.txt=large.txt"]}

    experiment = submit(project / "one.yaml", flags)

    assert {dataset["name"]: dataset["path"] for dataset in experiment.data} == {
        **{name: str(project / name) for name in ("header.txt", "yaml.txt", "flag.txt")},
        "replaced.txt": str(tmp_path / "large.txt"),
    }
    with zipfile.ZipFile(experiment.job.bundle) as bundle:
        assert bundle.namelist() == ["code.txt", "train.py"]
