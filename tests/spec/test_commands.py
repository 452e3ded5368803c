"""A command's words, and its launcher's processes."""

import pytest

from scheduler_app.errors import BadInput
from scheduler_app.spec.commands import launched_processes, words_of
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.plan import make_plan

OF_A_COMMAND = Outline(is_script=True, is_command=True)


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


def test_a_job_takes_no_resumes():
    with pytest.raises(BadInput, match="Only a script or a command takes resumes"):
        make_plan(Outline(), {"resumes": True})
