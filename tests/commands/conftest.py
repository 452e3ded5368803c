import json
from dataclasses import dataclass

import pytest
from django.core.management import execute_from_command_line


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def document(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.fixture
def command(db, capsys, monkeypatch, tmp_path):
    """Runs a command line in this process, from `tmp_path`, with its output piped."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["roundhouse"])
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        capsys.readouterr()
        status = 0
        try:
            execute_from_command_line(["roundhouse", *map(str, arguments)])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run
