"""Importing torch takes seconds, so only a command that touches weights may do it."""

import json
import subprocess
import sys

from scheduler_app.management.overview import COMMANDS
from tests.history.logs import second
from tests.support import PATIENCE, ROOT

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
    assert not (heavy := {"torch", "ray"} & set(sys.modules)), f"{line} imported {heavy}"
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
        *(f"report {run} --format {each}" for each in ("summary", "log", "gantt", "html")),
        "import_logs logs",
        "nodes import hosts --no-check",
        "nodes list",
        "offers",
        "token",
        f"delete {queued} --yes",
    ]
    refused = ["train job.py --rounds 0", "train missing.py", "export 999 model.safetensors"]
    lines = [(status, line.split()) for status, group in ((0, fine), (2, refused)) for line in group]

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "dashboard.settings")
    options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": PATIENCE}
    done = subprocess.run([sys.executable, "-c", RUN_EACH], input=json.dumps(lines), **options)
    assert done.returncode == 0, done.stderr
