import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest

from dashboard.accounts.models import Token
from scheduler_app.models import JobRun
from scheduler_app.reports.figures.curves import curve_figure
from tests.dashboard.people import person, with_session, with_token
from tests.sshd import add_node
from tests.support import until
from tests.training import exported, exported_bytes, in_background, journal, source, tools, warnings

pytestmark = pytest.mark.django_db(transaction=True)
ADDING = """
    def make_model(size=1):
        return nn.ParameterList([torch.zeros(size)])

    def compute_loss(model, batch, amount=1):
        return -model[0].sum() * amount * FACTOR

    def evaluate(): return {}
"""


def test_a_resume_takes_mended_code_and_new_values_but_no_other_model(command, write_job):
    command(
        "train",
        write_job(source(ADDING, "FACTOR = 1")),
        *["--rounds", "1", "--local-steps", "1", "--lr", "1"],
    )
    run, mended = JobRun.objects.get(), write_job(source(ADDING, "FACTOR = 10"), name="mended.py")
    first = exported_bytes(run)

    assert "no parameter called amuont" in command("resume", run, "--rounds", 2, "--param", "amuont=3").err
    other = command("resume", run, "--rounds", 2, "--param", "size=2", "--max-price", 1)
    assert (other.status, exported_bytes(run)) == (1, first) and "where the run has trainable 0" in other.out
    values = ["--lr", "2", "--param", "amount=3", "--param", "size=1"]
    assert command("resume", run, "--job", mended, *values).status == 0
    assert command("resume", run, "--rounds", 3).status == 0

    run = JobRun.objects.get()
    assert exported(run)["0"] == 1 + 2 * (2 * 3 * 10)
    assert (run.params, run.job.entry, run.experiment.job.entry) == (
        {"size": 1, "amount": 3},
        "mended.py",
        "tiny.py",
    )
    assert f"Attempt 3 has size 1, amount 3, lr 2.0, code {run.job}." in warnings(run)
    assert {mark["x0"] for mark in curve_figure([run], "train/loss")["layout"]["shapes"]} == {0}
    assert command("delete", "--yes", run.experiment).status == 0


def typed_into(spawn, arguments, keys, env):
    """A command's exit status and all that it showed, in a terminal."""
    ours, theirs = pty.openpty()
    process = spawn(*arguments, env=env, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    os.write(ours, keys.encode())
    shown = b""
    with suppress(OSError):  # how Linux says that a terminal has closed
        while chunk := os.read(ours, 1 << 16):
            shown += chunk
    os.close(ours)
    return process.wait(), shown.decode()


def test_a_live_run_is_changed_by_command_api_and_page_and_has_a_shell(
    command, spawn, serve, sshd, write_job, tmp_path
):
    add_node(sshd.line)
    code = source(tools(tmp_path), "def after_step(lr): note(lr=lr), time.sleep(0.02)")
    owner, other = person("owner", "staff"), person("other", "member")
    with in_background(write_job(code), backend="inventory", nodes=1, rounds=10**6, local_steps=1) as run:
        url = f"/api/experiments/{run.experiment}"
        until(run.rounds.exists)
        assert command("set", run, "--lr", 0.5).status == 0
        until(lambda: journal(tmp_path)[-1]["lr"] == 0.5)
        assert "has room for 1 worker" in command("set", run, "--nodes", 2).err
        assert "Give one" in command("set", run).err
        for user, status in ((other, 403), (owner, 200)):
            assert (
                with_token(user).patch(url, json.dumps({"lr": 0.25}), "application/json").status_code
                == status
            )
        until(lambda: journal(tmp_path)[-1]["lr"] == 0.25)

        shell = spawn("shell", f"{run}.0", stdin=subprocess.PIPE)
        assert "tiny.py" in shell.communicate("ls\n")[0] and shell.returncode == 0
        assert "is not running" in command("shell", f"{run}.5").err
        laptop = {
            "ROUNDHOUSE_SERVER": serve("--no-scheduler").url,
            "ROUNDHOUSE_TOKEN": Token.issue(owner, "test"),
        }
        for env in ({}, laptop):
            status, shown = typed_into(spawn, ["shell", f"{run}.0"], "ls; exit 7\n", env)
            assert status == 7 and "tiny.py" in shown
        status, shown = typed_into(spawn, ["shell", f"{run}.5"], "", laptop)
        assert status == 2 and shown.endswith("\r\n") and "is not running" in shown

        with_session(owner).post(f"/runs/{run}/set/", {"rounds": JobRun.find(run.label).rounds_done + 99})

    assert (run.state, run.workers.count()) == ("FINISHED", 1)
