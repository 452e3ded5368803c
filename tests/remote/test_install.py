"""`server install` over a real sshd, into a home of its own. The machine's Python has all that is needed."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import safetensors.torch

import roundhouse
from scheduler_app.backends.ssh.loopback import SYSTEM_PATH
from scheduler_app.management.remote import machine
from scheduler_app.management.remote.installing import FOLDER
from scheduler_app.models import Experiment
from tests.support import PATIENCE, is_alive, need, until

# These stand in front of the real ones on the PATH, so that no test reaches this machine's own.
PROGRAMS = {
    "loginctl": "exit 1",
    "systemctl": "exit 1",
    "crontab": 'if [ "$1" = -l ]; then cat "$HOME/crontab"; else cat > "$HOME/crontab"; fi',
}
WAITS = """
import os, time

def compute_loss(model, batch):
    time.sleep(0.1 * os.path.exists({flag!r}))
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


def write_programs(folder, programs):
    folder.mkdir()
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    return folder


@pytest.fixture
def vm(start_sshd, tmp_path):
    need("ssh")
    path = f"{write_programs(tmp_path / 'bin', PROGRAMS)}:{Path(sys.executable).parent}:{SYSTEM_PATH}"
    offline = {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull, "VAST_URL": os.environ["VAST_URL"]}
    sshd = start_sshd(noisy=True, env={"PATH": path} | offline)
    (known := tmp_path / "known-hosts").touch()
    sshd.login = f"{sshd.line} -o UserKnownHostsFile={shlex.quote(str(known))} -o StrictHostKeyChecking=no"
    (sshd.home / "crontab").write_text("@daily backup\n")
    yield sshd
    if (script := sshd.home / FOLDER / "roundhouse").exists():
        subprocess.run([script, "stop"], timeout=PATIENCE, check=True)


def test_install_submit_leave_upgrade_come_back_and_download(vm, command, spawn, write_job, tmp_path):
    top = vm.home / FOLDER
    done = command("server", "install", vm.login, "--name", "vm")
    assert done.status == 0, done.err
    assert "key stays here" in done.out and "cron starts it after a reboot" in done.out
    assert "no-key-in-tests" not in (top / "environment").read_text() and top.stat().st_mode & 0o077 == 0
    assert not list(top.glob("python/lib/*/site-packages/torch*"))
    [serving] = psutil.Process(int((top / "keeper").read_text())).children()
    assert [
        connection.laddr.ip for connection in serving.net_connections() if connection.status == "LISTEN"
    ] == ["127.0.0.1"]

    (slow := tmp_path / "slow").touch()
    job = write_job(WAITS.format(flag=str(slow)))
    training = spawn("train", job, "--nodes", 1, "--rounds", 300, "--local-steps", 4, "--cpus", 1)
    assert any("round 0 end" in line for line in training.stdout)
    [tunnel] = psutil.Process(training.pid).children()
    training.kill()
    until(lambda: not is_alive(tunnel.pid))
    vm.hang_up()
    assert "Cannot reach the server vm" in command("status").err
    vm.start()

    with roundhouse.Client() as client:
        experiment = client.experiment(1)
        assert experiment.state == "RUNNING" and not Experiment.objects.exists()
        done = command("server", "install", vm.login, "--vast-key")
        assert done.status == 0, done.err
        assert not is_alive(serving.pid) and len(list(top.glob("code-*"))) == 1
        assert "VAST_API_KEY=no-key-in-tests" in (top / "environment").read_text()
        assert (vm.home / "crontab").read_text() == f"@daily backup\n@reboot {top / 'roundhouse'} start\n"
        slow.unlink()
        rounds = experiment.wait(PATIENCE).document["runs"][0]["rounds"]
        assert [merged["number"] for merged in rounds] == list(range(300))
        assert safetensors.torch.load_file(experiment.download(tmp_path / "model"))["0.weight"].shape == (
            8,
            4,
        )

    opening = spawn("server", "open", "--no-browser")
    link = next(found[0] for line in opening.stdout if (found := re.search(r"http://\S+", line)))
    with httpx.Client(follow_redirects=True, trust_env=False, timeout=PATIENCE) as browser:
        assert "tiny" in browser.get(link).raise_for_status().text
    opening.send_signal(signal.SIGINT)
    assert opening.wait(PATIENCE) == 0


def test_a_machine_that_cannot_be_used_is_named(vm, command):
    done = command("server", "install", vm.login, "--python", "/bin/false")
    assert done.status == 1 and "/bin/false is no Python 3.11 or newer" in done.err
    vm.stop()
    done = command("server", "install", vm.login)
    assert done.status == 1 and "Connection refused" in done.err
    assert command("server").out.startswith("* local") and not (vm.home / FOLDER).exists()


@pytest.mark.parametrize(
    ("programs", "starter"),
    [
        ({"loginctl": "", "systemctl": 'echo "$@" >> "$HOME/calls"'}, "systemd"),
        (
            {"loginctl": "exit 1", "systemctl": "", "crontab": "echo no crontab for me >&2; [ $1 = - ]"},
            "cron",
        ),
        ({"crontab": '[ $1 = - ] && echo > "$HOME/calls"; echo cannot read >&2; [ $1 = - ]'}, ""),
        ({}, ""),
    ],
    ids=["lingering", "no table yet", "a table that cannot be read", "neither"],
)
def test_what_starts_it_after_a_reboot(tmp_path, monkeypatch, programs, starter):
    monkeypatch.setenv("PATH", str(write_programs(tmp_path / "bin", programs)))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    started = []
    monkeypatch.setattr(machine, "start", lambda: started.append(True))

    assert machine._start_for_good() == starter
    assert bool(started) == (starter != "systemd") != (tmp_path / "calls").exists()
    if starter == "systemd":
        assert f"--user enable {machine.UNIT}\n--user restart" in (tmp_path / "calls").read_text()
        assert (
            f'ExecStart="{machine.SCRIPT}" keep'
            in (tmp_path / ".config/systemd/user" / machine.UNIT).read_text()
        )
