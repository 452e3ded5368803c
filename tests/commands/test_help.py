import re

import pytest
from django.core.management import get_commands

from scheduler_app.management.overview import COMMANDS
from scheduler_app.spec.scripts import INAPPLICABLE
from scheduler_app.spec.settings import Settings
from tests.support import ROOT, run_command

FLAGS = [name.replace("_", "-").replace("params", "param") for name in Settings.model_fields]


@pytest.mark.parametrize("verb", ["train", "run"])
def test_every_setting_that_applies_has_a_flag_under_its_group(command, verb):
    text = command(verb, "--help").out
    for name, flag in zip(Settings.model_fields, FLAGS, strict=True):
        if name in {"train": ("args", "resumes"), "run": ("args", *INAPPLICABLE)}[verb]:  # args go after --
            assert not re.search(rf"^ +--{flag}[ ,]", text, re.M), flag
            continue
        section = text.partition(f"\n{Settings.group_of(name)}:\n")[2].partition("\n\n")[0]
        assert re.search(rf"--{flag}[ ,]", section), flag
    assert "--pythonpath" not in text


def test_the_first_help_lists_exactly_our_commands():
    ours = {name for name, app in get_commands().items() if app.startswith(("dashboard", "scheduler_app"))}
    assert {name for group in COMMANDS.values() for name in group} == ours
    assert "changepassword" not in run_command("--help").stdout


def test_the_docs_have_every_setting_and_variable():
    page = (ROOT / "docs/settings.md").read_text()
    source = (ROOT / "dashboard/settings.py").read_text()
    variables = re.findall(r'\(\s*"((?:ROUNDHOUSE|VAST)_\w+)"', source)
    assert variables
    assert [name for name in [*FLAGS, *variables] if not re.search(rf"`{name}[` ]", page)] == []


def test_the_docs_have_every_command():
    page = (ROOT / "docs/commands.md").read_text()
    assert [name for group in COMMANDS.values() for name in group if f"`{name}" not in page] == []


@pytest.mark.parametrize("arguments", [["trian", "job.py"], ["help", "trian"]])
def test_an_unknown_command_is_bad_input(arguments):
    done = run_command(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert "no command 'trian'. Did you mean train?" in done.stderr
