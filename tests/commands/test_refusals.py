import pytest

from scheduler_app.models import Coordinator, Experiment, JobRun, Node, Project
from tests.reports.stored import HARMLESS, HOSTILE, store


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("missing.py", "There is no file missing.py"),
        ("jobs/mnist.py", "or the name of an example: char_gpt, finetune_lora, mnist"),
        ("missing.yaml", "Cannot read missing.yaml"),
        ("broken.py", "line 2"),
        ("empty.py", "Add `def make_model():`"),
        ("tiny.py --param hiden=4", "Did you mean hidden?"),
        ("tiny.py --param hidden", "--param NAME=VALUE"),
        ("tiny.py --param hidden=1 --param hidden=2", "gives hidden twice"),
        ("tiny.py --param hidden=big", "a whole number"),
        ("tiny.py --hidden 4", "--param hidden=VALUE"),
        ("tiny.py --round 4", "Did you mean --rounds?"),
        ("tiny.py --nodes 0", "nodes cannot be 0"),
        ("tiny.py --nodes", "expected one argument"),
        ("tiny.py --lr nan", "lr cannot be nan"),
        ("tiny.py --backend inventory --nodes 2", "has room for 1 worker"),
        ("tiny.py --mem 900TB", "has room for 0 workers"),
        ("tiny.py --sweep lr=0,01", "ambiguous"),
        ("tiny.py --sweep lr=1,2 --lr 3", "both swept and given one value"),
        ("tiny.py --env NOT_SET_ANYWHERE", "Export it in this shell"),
        ("tiny.py --init-from 99", "There is no experiment or run 99"),
        ("tiny.py --output nowhere/model.safetensors", "there is no folder nowhere"),
        ("tiny.py --output .", "is a folder"),
        ("tiny.py --output tiny.py", "would be overwritten"),
        (f"tiny.py --output {'x' * 300}", "File name too long"),
        ("tiny.py --output model.safetensors --detach", "Use `export`"),
        ("bad.yaml", "bad.yaml, line 2: nodes cannot be 0"),
        ("lost.yaml", "lost.yaml, line 1: There is no file gone.py"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(command, write_job, tmp_path, arguments, words):
    write_job()
    files = {
        "broken.py": "\ndef (",
        "empty.py": "",
        "bad.yaml": "job: tiny.py\nnodes: 0",
        "lost.yaml": "job: gone.py",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    Node.objects.create(name="only")
    done = command("train", *arguments.split())
    assert (done.status, done.out) == (2, "")
    assert words in done.err
    assert not any(model.objects.exists() for model in (Experiment, JobRun, Project, Coordinator))
    assert {path.name for path in tmp_path.iterdir()} == {"tiny.py", *files}


def test_with_json_a_refusal_is_a_document_too(command):
    done = command("train", "missing.py", "--json")
    assert done.status == 2
    assert "missing.py" in done.document["error"]


def test_a_secret_given_by_mistake_is_not_printed(command, write_job):
    done = command("train", write_job(), "--env", "TOKEN=hunter2")
    assert done.status == 2
    assert "hunter2" not in done.err


@pytest.mark.parametrize(
    "name", ["status", "logs", "stop", "resume", "report", "monitor", "delete", "export"]
)
def test_an_unknown_id_is_refused_as_text(command, name):
    done = command(name, HOSTILE)
    assert done.status == 2
    assert f"There is no experiment or run {HARMLESS}" in done.err
    assert "\x1b" not in done.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("report {}", "Name one, such as"),
        ("export {}.1 model.safetensors", "has no model"),
        ("export {}.1", "Name the file"),
        ("resume {}.1", "give a higher total"),
        ("resume {}.1 --seed 1", "unrecognized arguments: --seed"),
        ("logs {}.1.2", "ranks go from 0 to 1"),
        ("delete {}.1 --yes", "a set is deleted whole"),
        ("delete {}", "add --yes"),
    ],
)
def test_other_refusals_leave_the_experiment_as_it_was(command, arguments, words):
    experiment = store({}, {})
    done = command(*arguments.format(experiment).split())
    assert done.status == 2
    assert words in done.err
    assert [run.state for run in experiment.runs.all()] == ["FINISHED"] * 2
