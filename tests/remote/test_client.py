import json
import random
import socket
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

import roundhouse
from dashboard.accounts.models import Token
from roundhouse.client import BadInput, Forbidden, NotFinished, NotFound, Unauthorized
from roundhouse.client.snapshots import Upload
from scheduler_app import actions
from scheduler_app.models import Experiment, Node
from scheduler_app.spec.bundle import Label
from tests.conftest import TINY_JOB
from tests.dashboard.people import person, with_token
from tests.support import ROOT

NOTES = """
import pathlib

def evaluate(model, output_dir):
    print("evaluating")
    pathlib.Path(output_dir, "deep").mkdir(exist_ok=True)
    pathlib.Path(output_dir, "deep/50% #1.txt").write_text("notes")
    return {"loss": float("inf")}
"""


def test_import_loads_the_client_only_when_asked_and_django_never():
    program = """
import sys, roundhouse
assert not {"httpx", "roundhouse.client", "scheduler_app"} & set(sys.modules)
roundhouse.Client
assert not {"django", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_reading_and_changing_experiments(train, quiet_server, write_job, tmp_path, monkeypatch):
    run = train(NOTES, eval_every=1)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match="No server is chosen"):
        roundhouse.Client(token="rh_for_nowhere")
    with pytest.raises(Unauthorized):
        roundhouse.Client(quiet_server.url, "rh_wrong")
    monkeypatch.setenv("ROUNDHOUSE_SERVER", quiet_server.url)
    monkeypatch.setenv("ROUNDHOUSE_TOKEN", Token.issue(person("ann", "member", run_local=True), "test"))

    with roundhouse.Client() as client:
        done = client.experiment(run.experiment_id).wait()
        stored = run.metrics.filter(name="train/loss").order_by("round").values_list("round", "value")
        assert [(point.round, point.value) for point in done.metrics("train/loss")] == list(stored) != []
        assert list(done.curve("train/loss")) == list(done.curve("train/loss", rank=0)) == [1, 2, 3, 4, 5, 6]
        assert done.curve("eval/loss") == dict.fromkeys([2, 4, 6], float("inf")) and "lr/0" in done.curves()
        [compared] = client.compare(done, metric="train/loss", level=99, against=done)["runs"]
        assert compared["reached"]["steps"] == 1
        assert done.result == {"loss": float("inf")} and "evaluating" in done.output(0)
        assert len(done.events()) == run.last_seq
        actions.export_model(run, tmp_path / "expected")
        assert done.download("model.safetensors").stat().st_size == (tmp_path / "expected").stat().st_size
        assert done.files() == ["deep/50% #1.txt"]
        assert [path.read_text() for path in done.download_files("out")] == ["notes"]
        with pytest.raises(NotFound, match="no such file"):
            done.download_file("missing.txt")
        with pytest.raises(Forbidden, match="not yours"):
            done.delete()

        with pytest.raises(BadInput, match="nodes cannot be 0") as refusal:
            client.submit(write_job(), nodes=0)
        assert refusal.value.field == "nodes"
        both = client.submit(write_job(), sweep={"lr": [0.1, 0.2]}, secrets={"HF_TOKEN": "from a notebook"})
        assert both.document["settings"]["env"] == ["HF_TOKEN"]
        with pytest.raises(TimeoutError):
            both.wait(0)
        with pytest.raises(NotFinished, match="KILLED"):
            both.stop().wait()
        assert both.runs[1].resume(rounds=50).state == "PENDING" and both.refresh().runs[0].state == "KILLED"
        assert [experiment.id for experiment in client.experiments()] == [both.id, done.id]
        both.stop().delete()
        with pytest.raises(NotFound):
            both.refresh()


def test_a_script_arrives_as_the_laptop_packed_it(quiet_server, remotely, tmp_path):
    Path("src").mkdir()
    Path("src/train.py").write_text("import helper\n")
    Path("src/helper.py").write_text("")
    Path("src/small.yaml").write_text("a: 1")
    Path("requirements.txt").write_text("peft>=0.10\n")
    args = ["--config", "src/small.yaml", "--json"]
    laptop = remotely(quiet_server, person("boss", "staff"))

    done = laptop("run", "src/train.py", "--detach", "--", *args)

    assert done.status == 0 and "Queued." in done.out, done
    experiment = Experiment.objects.get()
    assert (
        experiment.job == actions.snapshot(Path("src/train.py"), args) and experiment.settings["args"] == args
    )
    assert experiment.job.outline.dependencies == ["peft>=0.10"]


def test_an_uploaded_script_names_no_file_of_the_servers(db, tmp_path):
    (tmp_path / "private.txt").write_text("not for members")
    boss = with_token(person("boss", "staff"))

    def upload(requirements):
        with zipfile.ZipFile(tmp_path / "mine.zip", "w") as archive:
            for name, text in {"train.py": "", "requirements.txt": requirements, "more.txt": "peft"}.items():
                archive.writestr(name, text)
        with (tmp_path / "mine.zip").open("rb") as job:
            return boss.post("/api/experiments", {"job": job, "settings": '{"args": []}'})

    refusal = upload(f"-r {tmp_path / 'private.txt'}").json()["detail"]
    assert "outside the zip" in refusal and "not for members" not in refusal
    assert upload("-r more.txt").status_code == 201
    assert Experiment.objects.get().job.outline.dependencies == ["peft"]


def test_a_submission_whose_reply_is_lost_starts_one_experiment(quiet_server, write_job, monkeypatch):
    """A relay passes everything on, but hangs up in place of the first reply to a submission."""
    monkeypatch.setattr("roundhouse.client.connection.RETRY_PAUSES", (0,))
    replies = []

    def copy(source, target):
        with source:
            while data := source.recv(65536):
                if data.startswith(b"HTTP/1.1 201"):
                    replies.append(data)
                    if len(replies) == 1:
                        break
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def relay():
        for _ in range(2):
            near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", quiet_server.port))
            for ends in ((near.dup(), far), (far.dup(), near)):
                threading.Thread(target=copy, args=ends, daemon=True).start()

    token = Token.issue(person("boss", "staff"), "test")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        with roundhouse.Client(f"http://127.0.0.1:{listener.getsockname()[1]}", token) as client:
            experiment = client.submit(write_job())
            assert len(replies) == 2 and experiment.id == str(Experiment.objects.get())
            ids = [client.submit(write_job(), key="nightly", rounds=rounds).id for rounds in (5, 5, 6)]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"bundle": {"name": "a", "entry": "../job.py"}}, "lacks its entry"),
        (
            {"bundle": {"name": "a", "entry": "job.py", "dependencies": ["--index-url x"]}},
            "bundle.dependencies",
        ),
        ({"bundle": {"name": "a", "entry": "job.py", "settings": {}}}, "bundle.settings"),
        ({"settings": {"init_from": "weights.safetensors"}}, "takes the id of a run"),
        ({"settings": {"init_from": "weights.safetensors"}, "weights": b"text"}, "not a safetensors file"),
        ({"weights": b"text"}, "init-from names no file"),
        ({"secrets": {"HF_TOKEN": "hunter22"}}, "env does not name"),
        ({"secrets": ["hunter22"]}, "must be a JSON object"),
        ({"secrets": {"HF_TOKEN": ["hunter22"]}, "settings": {"env": ["HF_TOKEN"]}}, "must be text"),
        ({"settings": {"env": ["HF_TOKEN"]}}, "may not pass HF_TOKEN"),
        ({"dry_run": "perhaps"}, "true or false"),
    ],
)
def test_a_bad_part_of_a_submission_is_refused(db, tmp_path, parts, words):
    Node.objects.create(name="box", ssh="ssh 127.0.0.1", slots=8)
    with zipfile.ZipFile(tmp_path / "job.zip", "w") as archive:
        archive.writestr("job.py", TINY_JOB)
    parts = parts | {"job": (tmp_path / "job.zip").read_bytes()}
    parts["settings"] = parts.get("settings", {}) | {"backend": "inventory"}
    body = {
        name: SimpleUploadedFile(f"{name}.zip", value) if isinstance(value, bytes) else json.dumps(value)
        for name, value in parts.items()
    }
    reply = with_token(person("ann", "member")).post("/api/experiments", body)
    assert reply.status_code == 400 and words in reply.json()["detail"] and "hunter22" not in reply.text
    assert not Experiment.objects.exists()


def test_an_upload_compresses_only_what_shrinks(tmp_path):
    files = {"corpus.txt": b"a line\n" * 20_000, "weights.bin": random.Random(0).randbytes(140_000)}
    with zipfile.ZipFile(tmp_path / "snapshot.zip", "w") as snapshot:
        for name, content in files.items():
            snapshot.writestr(name, content)
    upload = Upload(tmp_path / "snapshot.zip", Label(name="job", entry=""), "http://127.0.0.1:0")
    upload.write(tmp_path / "job.zip", whole=True)
    with zipfile.ZipFile(tmp_path / "job.zip") as sent:
        assert {name: sent.read(name) for name in sent.namelist()} == files
        methods = [member.compress_type for member in sent.infolist()]
    assert methods == [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED]
