"""A command's words, its launcher's processes, and the folder that goes along."""

import subprocess
import zipfile

import pytest

from scheduler_app.errors import BadInput
from scheduler_app.spec.bundle import Label
from scheduler_app.spec.commands import launched_processes, words_of
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.plan import make_plan
from scheduler_app.spec.project import COMMAND, pack_project, repack_project
from tests.folders import write_files

OF_A_COMMAND = Outline(is_script=True, is_command=True)
PYPROJECT = '[project]\nname = "pkg"\ndependencies = ["humanize"]\n'
KEY_HEADING = "-----BEGIN PRIVATE KEY-----"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (
            "python -m pkg.train \\\n --name 'a b' $HOME",
            ["python", "-m", "pkg.train", "--name", "a b", "$HOME"],
        ),
        ("python a.py\n  --lr 1 \\\n  b=2\n", ["python", "a.py", "--lr", "1", "b=2"]),
        ("sh -c 'a | b > c && d'", ["sh", "-c", "a | b > c && d"]),
        (
            ["./a b.sh", 3, "A=1", "<pad>", ">=2", "--sep=|"],
            ["./a b.sh", "3", "A=1", "<pad>", ">=2", "--sep=|"],
        ),
    ],
)
def test_words_are_kept_as_they_are(command, words):
    assert words_of(command) == words


@pytest.mark.parametrize(
    ("command", "fix"),
    [
        *(
            (["python", "a.py", word, "b"], "sh -c")
            for word in ("|", ">", ">>", "&&", ";", "2>&1", ">out.log")
        ),
        ("python a.py; python b.py", "sh -c"),
        ("python a.py|tee log", "sh -c"),
        ("cd src", "sh -c"),
        ("python a.py\npython b.py", "several commands"),
        ("python a.py --lr\xa01", "no-break space"),
        ("TOKEN=hunter2 python a.py", "--env TOKEN=VALUE"),
        (["python a.py"], "each word on its own"),
        ("train.py --lr 1", "Write python train.py"),
        ("--lr 1", "begins with its program"),
        ([], "begins with its program"),
        ("python 'a.py", "command cannot be"),
    ],
)
def test_what_cannot_run_without_a_shell_is_refused_with_the_fix(command, fix):
    with pytest.raises(BadInput, match=fix) as refusal:
        words_of(command)
    assert refusal.value.field == "command"
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("command", "processes"),
    [
        ("torchrun --standalone --nproc_per_node=4 a.py", 4),
        ("/venv/bin/torchrun --nnodes 2 --nproc-per-node 3 -m pkg", 3),
        ("python3.12 -m torch.distributed.run --nproc-per-node 2 a.py", 2),
        ("accelerate launch --multi_gpu --num_processes 8 --num_machines 2 a.py", 4),
        ("torchrun --nproc-per-node gpu a.py", None),
        ("torchrun --standalone a.py --nproc-per-node 2", None),
        ("accelerate launch -m pkg --num_processes 2", None),
        ("python a.py --num_processes 2", None),
    ],
)
def test_only_a_launchers_own_flags_count_processes(command, processes):
    assert launched_processes(words_of(command)) == processes


@pytest.mark.parametrize(
    ("given", "processes", "gpus", "warning"),
    [
        ({}, 2, 0, "train on CPUs"),
        ({"gpus": 0}, 2, 0, None),
        ({"gpus": 2}, 2, 2, None),
        ({"gpus": 4}, 4, 4, "gives way to gpus (4)"),
        ({"procs": 1}, 1, None, "gives way to procs (1)"),
        ({"backend": "vast", "budget": 1}, 2, 2, None),
    ],
)
def test_a_launcher_counts_the_processes_unless_the_settings_do(given, processes, gpus, warning):
    command = {"command": "torchrun --nproc-per-node {n} a.py", "params": {"n": 2}}
    plan = make_plan(OF_A_COMMAND, command | given)
    settings = plan.runs[0].settings
    assert (settings.processes, settings.gpus) == (processes, gpus)
    assert [warning in text for text in plan.warnings] == ([True] if warning else [])


def test_offers_are_for_the_gpus_that_renting_will_take():
    plan = make_plan(OF_A_COMMAND, {"command": "torchrun --nproc-per-node 2 a.py"}, for_offers=True)
    assert plan.runs[0].settings.gpus == 2


def test_a_job_takes_no_resumes():
    with pytest.raises(BadInput, match="Only a script or a command takes resumes"):
        make_plan(Outline(), {"resumes": True})


def modes_in(bundle):
    with zipfile.ZipFile(bundle) as archive:
        return {member.filename: member.external_attr >> 16 & 0o777 for member in archive.infolist()}


def test_the_folder_goes_without_what_is_private_ignored_or_data(tmp_path):
    going = {"run.sh": "", "pkg/a.py": f"HEADING = '{KEY_HEADING}'", "pkg/old.py": "print 1", "kept.log": ""}
    staying = {".env": "", "env/pyvenv.cfg": "", "out/model.pt": "", "pkg/a.log": "", "corpus/a.txt": ""}
    staying["account.json"] = f'{{"private_key": "{KEY_HEADING}\\n{"A" * 64}"}}'
    folder = write_files(tmp_path / "repository" / "project", going | staying)
    (folder / "run.sh").chmod(0o700)
    (folder.parent / ".gitignore").write_text("out/\n*.log\n")
    for command in (
        ["git", "init", "-q", ".."],
        ["git", "add", "--force", "kept.log"],
        ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "deploy"],
    ):
        subprocess.run(command, cwd=folder, check=True)

    bundle = pack_project(folder, COMMAND, tmp_path / "a.zip", {"corpus": str(folder / "corpus")})
    assert modes_in(tmp_path / "a.zip") == dict.fromkeys([*going, "deploy.pub"], 0o600) | {"run.sh": 0o755}
    assert (bundle.name, bundle.entry) == ("project", "")
    assert repack_project(tmp_path / "a.zip", Label.of(bundle), tmp_path / "b.zip") == bundle
    assert (tmp_path / "b.zip").read_bytes() == (tmp_path / "a.zip").read_bytes()

    pack_project(folder / "out", COMMAND, tmp_path / "a.zip")
    assert list(modes_in(tmp_path / "a.zip")) == ["model.pt"]


@pytest.mark.parametrize("place", [".", "home"])
def test_a_home_folder_and_those_above_it_are_refused(tmp_path, monkeypatch, place):
    monkeypatch.setenv("HOME", str(write_files(tmp_path / "home", {"a.py": ""})))
    with pytest.raises(BadInput, match="a folder of its own"):
        pack_project(tmp_path / place, COMMAND, tmp_path / "a.zip")


@pytest.mark.parametrize(
    ("files", "dependencies"),
    [
        ({"pyproject.toml": PYPROJECT}, ["humanize"]),
        ({"pyproject.toml": "[tool.ruff]\n"}, []),
        ({"pyproject.toml": PYPROJECT, "requirements.txt": "peft>=0.10"}, ["peft>=0.10"]),
        ({"pyproject.toml": PYPROJECT, "requirements.txt": "peft\n-e .\n"}, ["peft", "humanize"]),
    ],
)
def test_requirements_win_over_pyproject(tmp_path, files, dependencies):
    bundle = pack_project(write_files(tmp_path / "project", files), COMMAND, tmp_path / "a.zip")
    assert bundle.outline.dependencies == dependencies


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[project", "is not TOML"),
        ('[project]\ndependencies = "peft"', "write .project."),
        ("[project]\ndependencies = [3]", "cannot install `3`"),
        ('[project]\ndynamic = ["dependencies"]', "List them in requirements.txt"),
    ],
)
def test_a_pyproject_that_gives_no_dependencies_is_refused(tmp_path, text, cause):
    with pytest.raises(BadInput, match=cause):
        pack_project(write_files(tmp_path / "project", {"pyproject.toml": text}), COMMAND, tmp_path / "a.zip")


def test_the_projects_code_tells_whether_it_uses_adam(tmp_path):
    folder = write_files(tmp_path / "project", {"pkg/a.py": "torch.optim.AdamW"})
    assert pack_project(folder, COMMAND, tmp_path / "a.zip").outline.uses_adam
