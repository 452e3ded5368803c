"""Commands from a laptop. The server has the test's own data folder, so both must answer alike."""

import os
import pty
import re
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from django.conf import settings
from django.core.management import get_commands, load_command_class

from dashboard.accounts.models import Token
from roundhouse.client import servers
from roundhouse.client.connection import Connection
from scheduler_app import actions
from scheduler_app.backends.ssh.loopback import free_port
from scheduler_app.errors import RoundhouseError
from scheduler_app.management.overview import COMMANDS
from scheduler_app.management.remote import frames
from scheduler_app.management.remote.forwarding import Forwarder
from scheduler_app.management.terminal.screen import Screen
from scheduler_app.models import Batch, Experiment, Node, State
from tests.dashboard.people import person, queue
from tests.history.logs import second
from tests.support import PATIENCE, files_holding, until

SECRET = "a secret that travels"
USES_SECRET = """
import os, pathlib

def evaluate(model, output_dir):
    print("it is", os.environ["HF_TOKEN"])
    pathlib.Path(output_dir, "deep").mkdir(exist_ok=True)
    pathlib.Path(output_dir, "deep/backwards.txt").write_text(os.environ["HF_TOKEN"][::-1])
    return {"first": model[0].weight[0, 0]}
"""


def test_a_job_trains_there_and_every_command_answers_as_it_does_here(
    serve, remotely, command, write_job, tmp_path, monkeypatch, spawn
):
    server, boss = serve(), person("boss", "staff")
    remote = remotely(server, boss)
    monkeypatch.setenv("HF_TOKEN", SECRET)  # after the server has started
    write_job(USES_SECRET)
    shapes = {"0.weight": (8, 4), "0.bias": (8,), "2.weight": (3, 8), "2.bias": (3,)}
    safetensors.torch.save_file({name: torch.full(shape, 7.0) for name, shape in shapes.items()}, "start.st")
    Path("tiny.yaml").write_text("job: tiny.py\ninit-from: start.st\nenv: [HF_TOKEN]\nlr: 1e-9\nrounds: 2\n")

    done = remote("train", "tiny.yaml", "--local-steps", 2, "--output", "model.safetensors", "--json")
    assert done.status == 0, done.err
    assert done.err.startswith(f"Server: {server.url}, as boss\n") and "Saved model.safetensors" in done.err
    id = done.document["id"]
    assert done.document == command("status", id, "--json").document and done.document["user"] == "boss"
    assert safetensors.torch.load_file("model.safetensors")["0.weight"][0, 0] == pytest.approx(7)
    assert f"it is {'*' * len(SECRET)}" in done.err
    home = Path(settings.ROUNDHOUSE_HOME)
    holding = files_holding(SECRET)
    assert holding == [home / "secrets" / f"{id}.json"] and holding[0].stat().st_mode & 0o077 == 0

    Path("taken").touch()
    for line in (
        f"logs {id} -f",
        f"export {id} --files out",
        f"export {id} nowhere/model.safetensors",
        f"report {id} --output report.txt",
        "status 999 --json",
        "train tiny.yaml --nodes 0",
        "nodes import missing.csv",
        f"delete {id}",
    ):
        there, here = remote(*line.split()), command(*line.split())
        assert (there.status, there.out, there.err.partition("\n")[2]) == (here.status, here.out, here.err), (
            line
        )
    assert Path("out/deep/backwards.txt").read_text() == SECRET[::-1]

    # The secret is still there for a resume. Ctrl-C then stops the run, as it would here.
    monkeypatch.delenv("HF_TOKEN")
    laptop = {"ROUNDHOUSE_SERVER": server.url, "ROUNDHOUSE_TOKEN": Token.issue(boss, "laptop")}
    resuming = spawn("resume", id, "--rounds", 100_000, env=laptop)
    run = Experiment.find(id).runs.all()
    until(lambda: run.filter(rounds_done__gt=2).exists())
    resuming.send_signal(signal.SIGINT)
    out, _ = resuming.communicate(timeout=PATIENCE)
    assert (resuming.returncode, run.get().state) == (130, State.KILLED) and f"resume {id}" in out

    ours, theirs = pty.openpty()
    os.write(ours, b"y\n")
    deleting = spawn("delete", id, env=laptop, stdin=theirs)
    assert "[y/N]" in deleting.communicate(timeout=PATIENCE)[1]
    assert not Experiment.objects.exists() and not holding[0].exists()
    os.close(ours), os.close(theirs)


def test_a_token_gives_no_more_through_a_command_than_through_the_pages(quiet_server, remotely, write_job):
    Node.objects.create(name="box", ssh="ssh 127.0.0.1", slots=8, problem="the key /keys/mine was refused")
    ann, bob = person("ann", "member"), person("bob", "member")
    anns = queue(write_job(), ann, backend="inventory")
    local = queue(write_job(), bob)  # from when he was allowed to
    actions.stop(local.runs.all())
    member, viewer = remotely(quiet_server, bob), remotely(quiet_server, person("eve", "viewer"))

    for laptop, line, words in (
        (viewer, "train tiny.py --backend inventory", "Viewers can only look"),
        (member, "train tiny.py", "You may not run jobs on the server itself"),
        (member, f"train tiny.py --backend inventory --detach --submitted {anns}", "is not yours"),
        (member, f"stop {anns}", "is not yours"),
        (member, f"resume {local}", "You may not run jobs on the server itself"),
        (member, "offers", "You may not rent"),
        (member, "nodes remove box", "Only staff"),
        (member, "token --user ann", "Only staff"),
        (member, "token --link", "Only staff"),
    ):
        done = laptop(*line.split())
        assert done.status == 2 and words in done.err, line
    assert Experiment.objects.get(pk=anns.pk).state == State.PENDING

    listed = viewer("nodes").out
    assert "Staff can see why" in listed and "/keys/mine" not in listed
    assert Token.accept(member("token").out.strip()).user == bob


def test_files_are_read_from_the_laptop(quiet_server, remotely):
    staff = remotely(quiet_server, person("boss", "staff"))
    (index := Path("log_1.8.0/index")).mkdir(parents=True)
    (index / "toynet_speed_1_sp").write_text(second())
    os.utime(index / "toynet_speed_1_sp", (1e9, 1e9))

    assert "Imported 1 file." in staff("import_logs", "log_1.8.0").out
    case = Batch.objects.get().cases.get()
    assert (case.environment["framework"], case.measured_at.timestamp()) == ("1.8.0", 1e9)

    Path("hosts").write_text("ssh -p 1 me@127.0.0.1\n")
    assert staff("nodes", "import", "hosts", "--no-check").status == 0
    assert Node.objects.filter(ssh="ssh -p 1 me@127.0.0.1").exists()


def test_the_server_runs_no_command_that_is_only_for_its_own_machine(quiet_server, capsys):
    connection = Connection(servers.find(quiet_server.url, Token.issue(person("boss", "staff"), "test")))
    for name in ("init", "migrate"):
        forwarder = Forwarder(Screen(sys.stdout), Screen(sys.stderr), [], [])
        assert forwarder.run(connection, ["roundhouse", name]) == 2
        assert "only for the server's own machine" in capsys.readouterr().err
    connection.close()


def test_every_command_says_where_it_runs_and_which_files_it_names():
    commands = {
        name: load_command_class(get_commands()[name], name) for group in COMMANDS.values() for name in group
    }
    local = {name for name, command in commands.items() if not command.needs}
    assert local == {"init", "server", "serve", "scheduler", "standin", "import_sqlite"}
    for name in commands.keys() - local:
        options = commands[name].create_parser("roundhouse", name)._actions
        paths = {option.dest for option in options if option.metavar in ("FILE", "DIR", "PATH")}
        assert paths <= {*commands[name].reads, *commands[name].writes}, name


@pytest.mark.parametrize(
    ("to", "name"), [("read", "model.st"), ("write", "other.st"), ("write", "out/../x"), ("write", "hosts")]
)
def test_the_laptop_touches_only_the_files_that_were_named(to, name):
    forwarder = Forwarder(None, None, reads=["hosts"], writes=["model.st", "out"])
    assert forwarder._answer("is_file", "model-7.2.st") == {"value": False}
    with pytest.raises(RoundhouseError, match="does not name"):
        forwarder._answer(to, name)


def test_a_file_that_breaks_off_leaves_the_old_one(tmp_path):
    (tmp_path / "new").write_bytes(os.urandom(2 * frames.CHUNK))
    (tmp_path / "old").write_text("old")
    sent = []
    frames.send_files(sent.append, tmp_path / "new")
    with pytest.raises(StopIteration):
        frames.receive_files(iter(sent[:2]).__next__, tmp_path / "old")
    assert {path.name for path in tmp_path.iterdir()} == {"old", "new"} and (
        tmp_path / "old"
    ).read_text() == "old"
    frames.receive_files(iter(sent).__next__, tmp_path / "old")
    assert (tmp_path / "old").read_bytes() == (tmp_path / "new").read_bytes()


def test_choosing_a_server_and_one_that_cannot_be_used(
    quiet_server, command, remotely, write_job, monkeypatch
):
    queue(write_job())  # What a fall back to this data folder would list.
    token = Token.issue(person("ann", "member"), "test")

    def refusal(done):
        assert (done.status, done.out) == (1, "") and done.err.count("\n") == 1
        return done.err

    assert "refuses the token" in refusal(remotely(quiet_server, "rh_wrong")("status"))
    assert "no token" in refusal(command("server", "use", quiet_server.url))
    with monkeypatch.context() as patch:
        patch.setattr("roundhouse.client.connection.__version__", "99")
        assert re.search(
            r"runs \S+ of Roundhouse, and this is 99", refusal(remotely(quiet_server, token)("status"))
        )
    assert "with no path" in remotely(quiet_server.link, token)("status").err

    with monkeypatch.context() as patch:
        patch.setenv("ROUNDHOUSE_TOKEN", token)
        assert (
            command("server", "use", quiet_server.url, "--name", "lab").out
            == "Commands now use lab, as ann (member).\n"
        )
    assert f"* lab    {quiet_server.url}\n" in command("server").out
    assert quiet_server.url in command("server", "open", "--no-browser").out
    assert "Did you mean lab?" in command("server", "use", "lap").err
    servers.choose(replace(servers.find("lab"), url=f"http://127.0.0.1:{free_port()}"))
    assert "Cannot reach the server lab" in refusal(command("status"))
    assert command("server", "use", "local").status == 0 and "tiny" in command("status").out
