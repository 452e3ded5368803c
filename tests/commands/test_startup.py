"""What a command meets before its own work: imports, the environment and the examples."""

import json
import subprocess
import sys
from importlib import import_module

import pytest
from django.contrib import admin

from scheduler_app.management.overview import COMMANDS
from scheduler_app.models import Coordinator, Job
from tests.history.logs import second
from tests.support import PATIENCE, ROOT, run_command

# One process for all, since an import that any of them makes stays in it.
RUN_EACH = """
import json, sys
from dashboard.manage import main

for expected, line in json.load(sys.stdin):
    sys.argv, status = ["roundhouse", *line], 0
    try:
        main()
    except SystemExit as exit:
        status = exit.code
    assert status == expected, f"{line} gave {status}"
    unneeded = {"torch", "ray", "scheduler_app.admin"} | (set() if "html" in line else {"plotly"})
    heavy = unneeded & set(sys.modules)
    assert not heavy, f"{line} imported {heavy}"
"""


def test_commands_that_touch_no_weights_do_not_import_torch(train, vast, tmp_path, monkeypatch):
    run = train().label
    queued = str(int(run.partition(".")[0]) + 1)
    (tmp_path / "logs/index").mkdir(parents=True)
    (tmp_path / "logs/index/toynet_speed_1_sp").write_text(second())
    (tmp_path / "hosts").write_text("ssh -p 1 me@127.0.0.1\n")
    fine = [
        "--help",
        *(f"{name} --help" for group in COMMANDS.values() for name in group),
        "init",
        "train job.py --detach",
        f"stop {queued}",
        f"resume {run} --rounds 5 --detach",
        f"stop {run}",
        "status --all --long",
        f"status {run}",
        f"status {run} --json",
        f"logs {run}",
        "monitor",
        *(f"report {run} --format {name}" for name in ("summary", "log", "gantt")),
        "import_logs logs",
        "nodes import hosts --no-check",
        "nodes list",
        "offers",
        "token",
        f"delete {queued} --yes",
    ]
    refused = ["train job.py --rounds 0", "train missing.py", "export 999 model.safetensors"]
    lines = [(status, line.split()) for status, group in ((0, fine), (2, refused)) for line in group]
    lines.append((0, ["report", run, "--format", "html"]))  # last, as the only one that may import plotly

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "dashboard.settings")
    options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": PATIENCE}
    done = subprocess.run([sys.executable, "-c", RUN_EACH], input=json.dumps(lines), **options)
    assert done.returncode == 0, done.stderr


def test_the_admin_passes_its_checks_though_it_loads_late():
    import_module("dashboard.urls")
    assert admin.site.is_registered(Job)
    assert admin.site.check(None) == []


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("ROUNDHOUSE_NODE_WAIT", "5m", "ROUNDHOUSE_NODE_WAIT cannot be 5m"),
        ("ROUNDHOUSE_LEASE_SECONDS", "nan", "ROUNDHOUSE_LEASE_SECONDS cannot be nan"),
        ("ROUNDHOUSE_LOG_LEVEL", "verbose", "Choose from DEBUG"),
        ("ROUNDHOUSE_URL", "train.example.org", "with its scheme"),
        ("ROUNDHOUSE_HOME", __file__, "it is a file. Set ROUNDHOUSE_HOME"),
        ("ROUNDHOUSE_HOME", f"{__file__}/below", "Not a directory. Set ROUNDHOUSE_HOME"),
    ],
    ids=["a unit", "not a number", "no level", "no scheme", "a file", "below a file"],
)
def test_an_unusable_variable_is_named(variable, value, words):
    done = run_command("status", env={variable: value})
    assert done.returncode == 1
    assert words in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("source", ["mnist", "experiment.yaml"])
@pytest.mark.parametrize(("held", "entry"), [("digits.csv", "mnist.py"), ("job.py", "job.py")])
def test_a_folder_hides_an_example_only_if_it_holds_code(command, write_job, tmp_path, source, held, entry):
    Coordinator.for_this_process(takes_queue=True)
    (tmp_path / "mnist").mkdir()
    (tmp_path / "experiment.yaml").write_text("job: mnist")
    write_job(name=f"mnist/{held}")
    assert command("train", source, "--detach").status == 0
    assert Job.objects.get().entry == entry
