import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from django.conf import settings
from django.core.files.uploadedfile import SimpleUploadedFile

import roundhouse
from dashboard.accounts.models import Token
from roundhouse.client import Unreachable
from roundhouse.client.connection import Connection
from scheduler_app import actions
from scheduler_app.actions import datasets
from scheduler_app.models import Coordinator, Experiment
from scheduler_app.models.jobs import data_store
from scheduler_app.protocol.manifest import hash_of
from scheduler_app.runner.headless import run_to_end
from tests.conftest import TINY_JOB
from tests.dashboard.people import person, queue, with_token
from tests.datasets.conftest import contents
from tests.remote.conftest import quiet_server, shared_server  # noqa: F401 (fixtures)
from tests.training import printed

BYTES = "application/octet-stream"
WORDS = {"files": {"words.txt": 5}, "hashes": [hash_of(b"words")], "is_file": True}


@pytest.fixture(autouse=True)
def empty_store():
    shutil.rmtree(data_store(), ignore_errors=True)


@pytest.fixture
def member(db):
    return with_token(person("ann", "member", run_local=True))


def submit(client, code=TINY_JOB, **given):
    job = SimpleUploadedFile("tiny.py", code.encode())
    return client.post("/api/experiments", {"job": job, "settings": json.dumps(given)})


def test_a_broken_upload_goes_on_and_the_run_needs_no_laptop(quiet_server, corpus, tmp_path, monkeypatch):  # noqa: F811
    client = roundhouse.Client(quiet_server.url, Token.issue(person("ann", "member", run_local=True), "test"))
    (script := tmp_path / "count.py").write_text("import os; print(os.path.getsize('corpus/tokens.bin'))")
    before, request, arrived, broken = contents(corpus), Connection.json, [], ["/2"]

    def request_or_break(connection, method, path, **options):
        if method == "PUT" and path.endswith(tuple(broken)):
            raise Unreachable("The link is down.")
        reply = request(connection, method, path, **options)
        arrived.extend([path.rpartition("/")[2]] * (method == "PUT"))
        return reply

    monkeypatch.setattr(Connection, "json", request_or_break)
    with pytest.raises(Unreachable, match="the upload goes on"):
        client.submit(script, args=[], data=corpus)
    broken.clear()
    client.submit(script, args=[], data=corpus)
    assert (arrived.count("0"), arrived.count("1"), arrived.count("2")) == (1, 1, 1)
    arrived.clear()
    experiment = Experiment.find(client.submit(script, args=[], data=corpus).id)
    assert arrived == []
    client.close()

    shutil.rmtree(corpus)
    assert str(tmp_path) not in json.dumps([experiment.settings, experiment.data])
    assert contents(experiment.data_sources()[0].path) == before
    coordinator = Coordinator.for_this_process(takes_queue=False)
    experiment.runs.update(owner=coordinator, queued=False)
    run_to_end(coordinator)
    assert printed(experiment.runs.get()) == f"{len(before['tokens.bin'])}\n"


def test_nobody_names_a_path_on_the_server(member, corpus, write_job):
    header = f"# /// script\n# [tool.roundhouse]\n# data = ['{corpus}']\n# ///\n"
    staff = with_token(person("root", "staff"))
    for reply in (
        submit(member, data=[str(corpus)]),
        submit(member, Data={"name": str(corpus / "absent")}),
        submit(member, header + TINY_JOB),
        submit(staff, data=str(corpus)),
    ):
        assert (reply.status_code, reply.json()["field"]) == (400, "data")
        assert "takes only uploads" in reply.json()["detail"]
    assert not data_store().exists()

    [theirs] = queue(write_job(), data=[str(corpus)]).data  # whose digest every user can read
    assert "still lacks" in submit(member, data=[f"mine=upload:{theirs['digest']}"]).json()["detail"]


@pytest.mark.parametrize(
    "fault",
    [
        {"files": {"../words.txt": 5}},
        {"files": {"/words.txt": 5}},
        {"files": {"a": 2, "a.txt": 0, "a/b": 3}, "is_file": False},
        {"files": {"words.txt": -5}},
        {"files": {"words.txt": 10**18}},
        {"files": {"\ud800": 5}},
        {"hashes": []},
        {"files": []},
        {"more": 1},
    ],
)
def test_a_bad_manifest_is_refused(member, fault):
    reply = member.post("/api/data", json.dumps(WORDS | fault), BYTES)
    assert (reply.status_code, data_store().exists()) == (400, False)


def test_an_upload_is_checked_and_kept_while_it_is_used(member, monkeypatch):
    def begin(client=member):
        return client.post("/api/data", json.dumps(WORDS), BYTES)

    assert begin(with_token(person("bob", "viewer"))).status_code == 403
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=datasets.SPARE_BYTES))
        assert "no room" in begin().json()["detail"]
    digest = begin().json()["digest"]
    assert member.put(f"/api/data/{digest}/0", b"wrong", BYTES).status_code == 400
    assert member.put(f"/api/data/{digest}/1", b"words", BYTES).status_code == 400
    assert begin().json()["lacking"] == [0]
    assert member.put(f"/api/data/{digest}/0", b"words", BYTES).status_code == 204
    reply = submit(member, data={"in.txt": f"upload:{digest}"})
    assert "in.txt (5B, 1 file" in member.get(f"/runs/{reply.json()['id']}.1/").text

    os.utime(folder := Path(settings.ROUNDHOUSE_HOME, "data", digest), (0, 0))
    datasets.discard_unused()
    assert contents(folder / "files") == {"words.txt": b"words"}
    actions.delete(Experiment.objects.get())
    datasets.discard_unused()
    assert not folder.exists()
