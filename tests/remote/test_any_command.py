"""A command, from every place that takes one, up to its queued run."""

import json
import shutil
import zipfile
from datetime import timedelta

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.utils import timezone

import roundhouse
from dashboard.accounts.models import Token
from scheduler_app import actions
from scheduler_app.history.schedules import fire_due
from scheduler_app.models import Coordinator, Experiment, JobRun, Schedule
from scheduler_app.reports.run.settings import settings_of
from scheduler_app.runner.claims import claim_next
from scheduler_app.runner.execution import Execution
from tests.dashboard.people import person, with_session, with_token
from tests.folders import write_files

FILES = {"pkg/__init__.py": "", "pkg/train.py": "", "scripts/sft.sh": "python -m pkg.train"}
WORDS = ["python", "-m", "pkg.train", "--lr", "{lr}"]


@pytest.fixture
def project(command, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := write_files(tmp_path / "project", FILES))
    return folder


def newest():
    return JobRun.objects.latest("pk")


def files_of(run):
    with zipfile.ZipFile(run.job.bundle) as bundle:
        return set(bundle.namelist())


def test_a_command_is_swept_shown_and_found(command, project):
    started = command("run", "--detach", "--resumes", "--sweep", "lr=1,2", "--", *WORDS)
    assert started.status == 0, started.err
    run = newest()
    assert (run.job.entry, run.spec.args, run.spec.resumes, files_of(run)) == ("", WORDS, True, set(FILES))
    assert ("command", "python -m pkg.train --lr 2") in settings_of(run)["Code"]
    assert "project" in command("status", "--all", "--search", "pkg.train").out
    assert "Command" in command("status", run.label).out


def test_the_engine_gets_no_entry_and_all_the_words(command, project):
    command("run", "--detach", "--param", "lr=1", "--", *WORDS)
    assignment, _ = Execution(claim_next(Coordinator.for_this_process(takes_queue=True)))._prepare()
    assert (assignment.entry, assignment.settings.args) == ("", WORDS)


def test_a_shell_script_takes_the_current_folder(command, project):
    assert command("run", "--detach", "scripts/sft.sh", "--", "a", "|").status == 0
    run = newest()
    assert (run.job.name, run.job.entry, run.spec.args) == ("sft", "scripts/sft.sh", ["a", "|"])
    assert files_of(run) == set(FILES)


@pytest.mark.parametrize(
    ("line", "flags", "entry", "args"),
    [
        ("command: python -m pkg.train --name 'a b'", [], "", ["python", "-m", "pkg.train", "--name", "a b"]),
        ("command: [python, -m, pkg.train, 010]", [], "", ["python", "-m", "pkg.train", "010"]),
        ("command: python -m pkg.train", ["--", "sh", "scripts/sft.sh"], "", ["sh", "scripts/sft.sh"]),
        ("script: scripts/sft.sh", [], "scripts/sft.sh", []),
    ],
)
def test_a_yaml_file_takes_its_own_folder(command, project, monkeypatch, line, flags, entry, args):
    (project / "run.yaml").write_text(line)
    monkeypatch.chdir(project.parent)
    assert command("run", "--detach", "project/run.yaml", *flags).status == 0
    run = newest()
    assert (run.job.entry, run.spec.args, files_of(run)) == (entry, args, {*FILES, "run.yaml"})


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        ("nodes: 1\ncommand: python a.py | tee log", "line 2: No shell reads the command"),
        ("command: python a.py\nargs: [x]", "line 2: A command has its arguments"),
        ("command: python a.py\nscript: a.py", "line 2: an experiment has a script or a command"),
    ],
)
def test_a_refusal_of_a_yaml_files_command_names_the_line(command, project, text, refusal):
    (project / "run.yaml").write_text(text)
    assert refusal in command("run", "--detach", "run.yaml").err


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("what", [["--", "sh", "scripts/sft.sh"], ["scripts/sft.sh"]])
def test_a_run_goes_on_with_a_mended_folder(command, remotely, quiet_server, project, is_remote, what):
    type_in = remotely(quiet_server, person("ada", "staff")) if is_remote else command
    write_files(project, {"corpus/a.txt": "text"})
    started = type_in("run", "--detach", "--data", "corpus", *what)
    assert started.status == 0, started.err
    actions.stop(JobRun.objects.all())
    write_files(project, {"mended.py": ""})

    resumed = type_in("resume", newest().label, "--detach", "--job", ".")
    assert resumed.status == 0, resumed.err
    run = newest()
    assert (run.job.entry, files_of(run)) == (run.experiment.job.entry, {*FILES, "mended.py"})


def test_the_client_and_a_schedule_submit_a_command(quiet_server, project):
    user = person("ada", "staff")
    with roundhouse.Client(quiet_server.url, Token.issue(user, "test")) as client:
        client.submit(command=WORDS, params={"lr": 1})
    first = Experiment.objects.get()
    actions.stop(first.runs.all())
    Schedule.objects.create(experiment=first, owner=user, cron="@daily", next_at=timezone.now())
    fire_due(timezone.now() + timedelta(seconds=1))
    assert [(run.job.entry, run.spec.args) for run in JobRun.objects.all()] == [("", WORDS)] * 2


def zipped_package(project):
    path = shutil.make_archive(project.parent / "code", "zip", project, "pkg")
    return SimpleUploadedFile("code.zip", (project.parent / path).read_bytes())


def test_the_api_runs_a_command_among_the_uploaded_files_for_those_who_may(project):
    def post(user, upload, **settings):
        body = {"job": upload, "settings": json.dumps({"command": "python -m pkg.train"} | settings)}
        return user.post("/api/experiments", body).status_code

    member = with_token(person("ada", "member"))
    assert post(member, zipped_package(project)) == 403  # The local backend is for staff.
    staff = with_token(person("bob", "staff"))
    assert post(staff, zipped_package(project)) == 201
    assert files_of(newest()) == {"pkg/__init__.py", "pkg/train.py"}
    assert post(staff, SimpleUploadedFile("train.py", b"pass"), command=["torchrun", "train.py"]) == 201
    assert (newest().job.entry, files_of(newest())) == ("", {"train.py"})


def test_the_form_takes_a_command_and_offers_it_again(project):
    browser = with_session(person("ada", "staff"))
    form = browser.post("/submit/", {"kind": "command", "job": zipped_package(project)}).url
    assert "begins with its program" in browser.post(form, {"command": ""}).text
    assert "No shell reads the command" in browser.post(form, {"command": "python a.py; ls"}).text

    page = browser.post(form, {"command": " ".join(WORDS), "params.lr": "3", "resumes": "true"}, follow=True)
    assert "<dt>Command</dt><dd><code>python -m pkg.train --lr 3</code>" in page.text
    first = newest()
    browser.post(f"/submit/?from={first.label}", {"seed": "1"})
    assert newest().spec == first.spec.model_copy(update={"seed": 1})
    assert first.spec.resumes
