import json
import os
import pty
import signal
import subprocess
import termios
from contextlib import suppress

import pytest
from django.urls import reverse

from dashboard.accounts.models import Token
from scheduler_app.backends.launch import start_terminal
from scheduler_app.backends.local import LocalMachine
from scheduler_app.models import JobRun
from scheduler_app.reports.figures.curves import curve_figure
from tests.dashboard.people import person, queue, with_session, with_token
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
UNTIL_RESIZED = 'ls; echo =$((6*7))=; until [ "$(stty size)" = "31 101" ]; do sleep 0.05; done; exit 7\n'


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
    """A command's exit status and all that it showed, in a terminal that is resized once it shows =42=."""
    ours, theirs = pty.openpty()
    process = spawn(*arguments, env=env, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    os.write(ours, keys.encode())
    shown = b""
    with suppress(OSError):  # how Linux says that a terminal has closed
        while chunk := os.read(ours, 1 << 16):
            shown += chunk
            if b"=42=" in shown and termios.tcgetwinsize(ours) != (31, 101):
                termios.tcsetwinsize(ours, (31, 101))
                process.send_signal(signal.SIGWINCH)  # It is not the terminal's foreground process.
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
        assert "tiny.py" in shell.communicate("ls\nsh -c 'exit 3'\n")[0] and shell.returncode == 3
        assert "is not running" in command("shell", f"{run}.5").err
        laptop = {
            "ROUNDHOUSE_SERVER": serve("--no-scheduler").url,
            "ROUNDHOUSE_TOKEN": Token.issue(owner, "test"),
        }
        for env in ({}, laptop):
            status, shown = typed_into(spawn, ["shell", f"{run}.0"], UNTIL_RESIZED, env)
            assert status == 7 and "tiny.py" in shown
        status, shown = typed_into(spawn, ["shell", f"{run}.5"], "", laptop)
        assert status == 2 and shown.endswith("\r\n") and "is not running" in shown

        with_session(owner).post(f"/runs/{run}/set/", {"rounds": JobRun.find(run.label).rounds_done + 99})

    assert (run.state, run.workers.count()) == ("FINISHED", 1)


@pytest.mark.parametrize(
    ("size", "keys", "status"), [((0, 0), b"false\n", 1), ((80, 24), b"kill -9 $$\n", 137)]
)
async def test_a_shell_on_this_machine_gives_its_status(tmp_path, size, keys, status):
    terminal = await start_terminal(LocalMachine(str(tmp_path)), os.getpid(), "dumb", os.terminal_size(size))
    await terminal.type(keys)
    await terminal.type(b"")
    assert await terminal.follow(lambda output: None) == status


def test_an_owner_who_may_no_longer_rent_can_use_less_but_not_more(write_job):
    owner = person("owner", "member")
    experiment = queue(write_job(), backend="vast", budget=5, nodes=3, rounds=10)
    experiment.owner = owner
    experiment.save()
    api, pages = with_token(owner), with_session(owner)

    def patch(**changes):
        return api.patch(f"/api/experiments/{experiment}", changes, "application/json").status_code

    assert [patch(nodes=4), patch(budget=6), patch(rounds=11), patch(nodes=2, budget=6)] == [403] * 4
    assert patch(nodes=2, budget=4, rounds=9) == 200
    assert pages.post(f"/runs/{experiment}.1/set/", {"nodes": 3}).status_code == 403
    pages.post(f"/runs/{experiment}.1/set/", {"nodes": 1, "budget": 4})
    settings = JobRun.objects.get().spec
    assert (settings.nodes, settings.budget, settings.rounds) == (1, 4, 9)

    notice = "You may not use the backend vast, so it was changed to inventory."
    assert notice in pages.get(reverse("submit"), {"from": experiment.pk}).text
    assert "You may not use" not in pages.get(reverse("submit"), {"job": experiment.job_id}).text
