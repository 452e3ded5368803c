"""Real OpenSSH servers, and a user whose own ~/.ssh and agent are out of reach."""

import asyncio
import itertools
import subprocess
from contextlib import ExitStack

import pytest

from scheduler_app.actions import inventory
from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.backends.ssh.listing import Entry
from scheduler_app.backends.ssh.loopback import LoopbackSshd
from tests.support import need
from tests.warm.pythons import warm_login

NOISY_LOGIN = r"""
echo 'Welcome to Ubuntu! 3 updates can be applied.'
printf '\033[1mno newline, and not UTF-8: \377\000'
echo 'conda: command not found' >&2
"""


@pytest.fixture
def ssh_folder(tmp_path, monkeypatch):
    """The user's ~/.ssh, empty."""
    folder = tmp_path / "user" / ".ssh"
    folder.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    return folder


@pytest.fixture
def start_sshd(tmp_path, ssh_folder):
    """Starts servers with LoopbackSshd's options. A `noisy` one prints at login."""
    need("sshd")
    numbers = itertools.count()
    with ExitStack() as servers:

        def start(*, noisy=False, **options):
            options = {"login": NOISY_LOGIN if noisy else ""} | options
            options["login"] += warm_login()
            return servers.enter_context(LoopbackSshd(tmp_path / f"sshd-{next(numbers)}", **options))

        yield start


@pytest.fixture
def sshd(start_sshd):
    return start_sshd()


@pytest.fixture
def agent(tmp_path_factory, ssh_folder, monkeypatch):
    """Adds keys to a real ssh-agent."""
    path = tmp_path_factory.mktemp("agent") / "socket"
    with subprocess.Popen([need("ssh-agent"), "-D", "-a", path], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        monkeypatch.setenv("SSH_AUTH_SOCK", str(path))
        yield lambda key: subprocess.run(["ssh-add", "-q", key], check=True)
        process.terminate()


def add_node(line, **fields):
    """Puts a machine in the inventory and checks it, as `nodes add` does."""
    nodes = inventory.add([Entry(SshLine.parse(line), **fields)])
    asyncio.run(inventory.check_all(nodes))
    return nodes[0]
