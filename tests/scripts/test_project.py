"""A project on its node: where it starts, what comes back, what it is told, and what travels."""

import hashlib
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

import roundhouse
from dashboard.accounts.models import Token
from roundhouse.client import submission
from scheduler_app import actions
from scheduler_app.engine.events import Kind
from scheduler_app.management.commands.train import submit
from scheduler_app.models import Coordinator, Experiment, State
from scheduler_app.runner.headless import run_to_end
from scheduler_app.worker.commands import watching
from tests.dashboard.pages.conftest import staff  # noqa: F401
from tests.dashboard.pages.test_submit import untouched
from tests.dashboard.people import person
from tests.folders import write_files
from tests.remote.conftest import quiet_server, shared_server  # noqa: F401

SCRIPT = """
import glob, os, pathlib, tempfile
from own import VALUE

os.makedirs("../../beside", exist_ok=True)
with open("../../beside/starts.txt", "a") as file:
    file.write("x")
read = [VALUE, open("link").read(), open("../corpus/a.txt").read(), open("corpus/a.txt").read()]
read.append(open("../../far/b.txt").read())
open("../empty/read.txt", "w").write(" ".join(read))
open("../saves/new.txt", "w").close()

os.path.exists("../weights/start.json")
glob.glob("../tables/*.csv")
pathlib.Path("../.env").is_file()
os.path.exists("../../forgotten")
try:
    import private
except ImportError:
    pass

os.path.exists("../saves/never.txt"), os.path.exists("never.txt"), glob.glob("../*.txt")
os.path.exists("../corpus/never.txt")
os.makedirs("../logs/today", exist_ok=True)
tempfile.TemporaryFile().close()
if open("../../beside/starts.txt").read() == "x":
    raise SystemExit(1)
"""
IGNORED = ["weights/start.json", "saves/old.txt", "logs/old.txt", "tables/a.csv", "code/private.py", ".env"]


@pytest.fixture
def project(transactional_db, tmp_path, monkeypatch):
    files = {".gitignore": "weights\nsaves\nlogs\n*.csv\nprivate.py\ncorpus", "empty/.gitkeep": ""}
    files |= {"code/train.py": SCRIPT, "src/own.py": "VALUE = 'own'", "tables/README": "linked"}
    top = write_files(tmp_path / "project", files | dict.fromkeys(IGNORED, "") | {"corpus/a.txt": "corpus"})
    write_files(tmp_path / "far", {"b.txt": "far"})
    (top / "code" / "link").symlink_to("../tables/README")
    subprocess.run(["git", "init", "-q"], cwd=top, check=True)
    monkeypatch.chdir(top / "code")
    return top


def ran(source, **flags):
    coordinator = Coordinator.for_this_process(takes_queue=False)
    run = submit(Path(source), {"cpus": 0.1} | flags, coordinator=coordinator).runs.get()
    run_to_end(coordinator)
    run.refresh_from_db()
    return run


def warnings_of(run):
    return [event.data["text"] for event in run.events.filter(kind=Kind.NOTE) if event.data.get("warning")]


def test_a_script_runs_as_at_home_and_is_told_what_stayed(project, staff, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PYTHONPATH", "../src", prepend=os.pathsep)
    run = ran("train.py", args=[], data=["../corpus", "../../far"], max_restarts=0)
    assert run.state == State.FAILED
    coordinator = Coordinator.for_this_process(takes_queue=False)
    actions.resume(run.experiment.runs.all(), {}, coordinator=coordinator)
    run_to_end(coordinator)
    run.refresh_from_db()

    assert run.state == State.FINISHED, run.message
    files = (path for path in run.files_folder.rglob("*") if path.is_file())
    assert {str(path.relative_to(run.files_folder)): path.read_text() for path in files} == {
        "empty/read.txt": "own linked corpus corpus far",
        "saves/new.txt": "",
        "_outside/beside/starts.txt": "xx",
    }
    told = [text for text in dict.fromkeys(warnings_of(run)) if text.startswith("The code")]
    expected = [
        ("../weights/start.json, but ../weights stayed behind (ignored by git)", "--include ../weights"),
        ("listed ../tables, but ../tables/a.csv stayed", "--include ../tables/a.csv"),
        ("../.env, which stayed behind (hidden)", "--env NAME"),
        ("../../forgotten, which is outside the project", "--data ../../forgotten"),
        ("import private.py, which stayed", "--include private.py"),
    ]
    assert len(told) == len(expected), told
    for text, (cause, fix) in zip(told, expected, strict=True):
        assert cause in text and fix in text
    page = staff.get(f"/runs/{run}/").text
    assert "starting in code/" in page and "../.env (hidden)" in page


def test_any_python_of_a_command_is_told_and_a_second_try_sends_little(project, tmp_path):
    (project / "large.bin").write_bytes(os.urandom(3 << 20))
    code = "import os, sys; os.path.isdir('../weights'); open(sys.argv[1] + '/model.pt', 'w')"
    (tmp_path / "results").mkdir()
    command = ["python", "-c", code, str(tmp_path / "results")]

    first = ran(".", command=command)
    (project / "a_new.py").write_text("")
    second = ran(".", command=command)

    assert (first.state, second.state) == (State.FINISHED, State.FINISHED)
    missed, lost = warnings_of(second)
    assert "../weights, which stayed behind" in missed and "model.pt, which is outside the project" in lost
    sent = [run.events.get(kind=Kind.DEPLOY).bytes for run in (first, second)]
    assert sent[0] > 3 << 20 and sent[1] < 10_000


def test_native_savers_are_heard_and_caches_raise_no_alarm(tmp_path):
    """This one takes the temporary folder for an ordinary one, and has another in its place."""
    top = write_files(tmp_path / "rank" / "job", {"a.py": ""})
    brief = dict.fromkeys(["top", "start", "nest"], str(top)) | {"named": [], "left_behind": []}
    brief |= {"cache": str(tmp_path / "ours"), "pipe": str(tmp_path / "heard")}
    write_files(tmp_path, {"brief": json.dumps(brief), "heard": ""})
    code = """
import os, sys, tempfile
from scheduler_app.worker.commands import watching
watching.TEMPORARY = (f"{sys.argv[1]}/temporary/",)
watching.Watcher._tell = lambda self, subject, text: print(os.path.basename(subject))
watching.watch()
import safetensors.torch, torch
for name in ("ours", ".triton", "hf_cache", "site-packages", "scratch", "torch", "tensors"):
    os.mkdir(folder := f"{sys.argv[1]}/{name}")
    if name == "tensors":
        safetensors.torch.save_file({}, f"{folder}/model.safetensors")
    else:
        torch.save({}, f"{folder}/model.pt")
os.makedirs(chosen := f"{sys.argv[1]}/temporary/chosen")
open(f"{sys.argv[1]}/temporary/notes.txt", "w").close()
os.mkdir(handed_over := f"{sys.argv[1]}/rank/looks")
os.mkdir(kept := f"{sys.argv[1]}/rank.states")
for folder in (chosen, tempfile.mkdtemp(dir=chosen), handed_over, kept):
    torch.save({}, f"{folder}/model.pt")
"""
    variables = {watching.BRIEF: str(tmp_path / "brief"), "TMPDIR": str(tmp_path / "scratch")}
    heard = subprocess.check_output([sys.executable, "-c", code, str(tmp_path)], env=os.environ | variables)
    assert heard.split() == [b"torch", b"tensors", b"chosen"]


def test_a_server_is_sent_only_what_changed(project, quiet_server, monkeypatch):  # noqa: F811
    (project / "large.bin").write_bytes(os.urandom(1 << 20))
    sizes = []
    post = submission._post

    def measured(connection, **request):
        sizes.append(os.fstat(request["files"]["job"].fileno()).st_size)
        return post(connection, **request)

    monkeypatch.setattr(submission, "_post", measured)
    tokens = {name: Token.issue(person(name, "staff"), "test") for name in ("ann", "bob")}

    def send(name):
        with roundhouse.Client(quiet_server.url, tokens[name]) as client:
            client.submit("train.py", args=[], include="../.env")
        return hashlib.sha256(Experiment.objects.latest("pk").job.bundle.read_bytes()).hexdigest()

    send("ann")
    (project / "src" / "own.py").rename(project / "src" / "moved.py")
    (project / "empty" / "now.txt").write_text("")
    with actions.tentative_snapshot(Path("train.py"), [], include=["../.env"]) as packed_here:
        assert send("ann") == packed_here.digest
    # Nobody builds on another's upload, so this one is refused and then sent whole.
    assert send("bob") == packed_here.digest
    assert [size > 1 << 20 for size in sizes] == [True, False, False, True]


def test_the_form_takes_include_with_the_file(staff, tmp_path):  # noqa: F811
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as upload:
        for name in ("train.py", ".settings"):
            upload.writestr(name, "")

    def post(url, **fields):
        job = SimpleUploadedFile("code.zip", (tmp_path / "code.zip").read_bytes())
        return staff.post(url, {"job": job, **fields})

    url = post("/submit/", kind="script").url
    assert ".settings (hidden)" in staff.get(url).text
    fields = untouched(staff, url) | {"include": ".settings"}
    assert "Replace the file" in staff.post(url, fields).context["form"].errors["include"][0]
    staff.post(f"/submit/?job={post(url, **fields).context['job'].pk}", fields)
    experiment = Experiment.objects.get()
    assert experiment.settings["include"] == [".settings"]
    assert zipfile.ZipFile(experiment.job.bundle).namelist() == [".settings", "train.py"]


def test_a_typo_in_a_hydra_script_is_named_although_hydra_only_exits(project):
    hydra = "def main(task):\n    try:\n        task()\n    except Exception:\n        raise SystemExit(1)"
    script = "from hydra.running import main\nmain(lambda: misspelt)"
    write_files(project / "code", {"hydra/__init__.py": "", "hydra/running.py": hydra, "train.py": script})
    assert "train.py, line 2: NameError" in ran("train.py", args=[], max_restarts=0).message.splitlines()[0]
