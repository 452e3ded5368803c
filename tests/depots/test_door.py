"""What a depot's key allows, as a real sshd enforces it, and what it leaves of authorized_keys."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import closing

import pytest

from scheduler_app.backends.ssh.keys import write_key
from scheduler_app.protocol.messages import Address, Door
from scheduler_app.worker.depot import door, visit
from scheduler_app.worker.depot.keys import DoorKey
from scheduler_app.worker.depot.visit import Failed, Visit
from tests.support import PATIENCE


class OpenDepot:
    """A folder and its key, on a server that obeys authorized_keys and nothing of ours."""

    def __init__(self, server, scratch):
        self.server = server
        self.scratch = scratch
        self.folder = server.home / "depots" / 'a "seat"'
        self.folder.mkdir(parents=True)
        self.key = DoorKey(self.folder)
        self.key.admit()
        self.host_key = " ".join(server.host_key.with_suffix(".pub").read_text().split()[:2])
        (scratch / "door-key").touch(0o600)
        (scratch / "door-key").write_text(self.key.private)
        (scratch / "known").write_text(f"depot {self.host_key}\n")

    def ssh(self, *words, flags=(), sends=b"", key=None):
        options = ["BatchMode=yes", "IdentityAgent=none", "UserKnownHostsFile=known", "HostKeyAlias=depot"]
        login = ["-i", key or "door-key", "-p", str(self.server.port), f"{self.server.user}@127.0.0.1"]
        command = ["ssh", "-F", "none", *(f"-o{option}" for option in options), *flags, *login, *words]
        return subprocess.run(command, input=sends, capture_output=True, cwd=self.scratch, timeout=PATIENCE)

    def visit(self, host_key):
        address = Address(host="127.0.0.1", port=self.server.port, user=self.server.user, host_key=host_key)
        way = Door(number=1, seat="", address=address, key=self.key.private)
        return closing(Visit(way, PATIENCE, self.scratch, self.scratch))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def depot(start_sshd, tmp_path, monkeypatch):
    server = start_sshd(config=["ForceCommand none", "AllowTcpForwarding yes"])
    monkeypatch.setenv("HOME", str(server.home))
    monkeypatch.setattr(visit, "REFUSAL_SECONDS", -1)
    return OpenDepot(server, tmp_path)


def test_the_key_gives_the_door_and_no_shell_command_terminal_or_forwarding(depot, tmp_path):
    made, owners = tmp_path / "made", str(depot.server.key)
    assert depot.ssh("echo ran", key=owners).stdout.endswith(b"ran\n")

    assert depot.ssh(f"touch {made}").stdout.endswith(door.GREETING)
    assert depot.ssh(sends=f"touch {made}\n".encode()).stdout.endswith(door.GREETING)
    assert not made.exists()
    assert b"PTY allocation request failed" in depot.ssh(flags=["-tt"]).stderr
    with socket.create_server(("127.0.0.1", 0)) as listener:
        target = f"127.0.0.1:{listener.getsockname()[1]}"
        assert b"administratively prohibited" in depot.ssh(flags=["-W", target]).stderr
        backward = depot.ssh(flags=["-oExitOnForwardFailure=yes", "-R", f"127.0.0.1:0:{target}"])
        assert b"remote port forwarding failed" in backward.stderr


def test_the_door_reaches_no_file_outside_its_folder(depot):
    outside = depot.folder.parent / "secret.0"
    outside.write_text("secret")
    spans = json.dumps([[str(outside), 0, 6]]).encode()
    puts = [f"put {name} {len(spans)}" for name in ("../in-a.0", "in-a/../../secret.0", "data-a.0", "own.0")]
    for asked in ["get ../secret.0", f"get {outside}", *puts]:
        assert depot.ssh(sends=door.request(asked) + spans).stdout.endswith(door.GREETING)
    assert (outside.read_text(), names_in(depot.folder)) == ("secret", [])
    assert names_in(depot.folder.parent) == [depot.folder.name, "keys.lock", "secret.0"]

    with depot.visit(depot.host_key) as guest:
        guest.put("in-a", [spans])
        assert list(guest.get([("in-a.0", len(spans))])) == [spans]


def test_a_wrong_host_key_is_refused_and_so_is_a_key_that_was_left_behind_or_revoked(depot, tmp_path):
    with (
        depot.visit(write_key(tmp_path / "other")) as guest,
        pytest.raises(Failed, match="verification failed"),
    ):
        guest.put("in-a", [b"weights"])
    os.utime(depot.folder, (0, 0))
    with depot.visit(depot.host_key) as guest, pytest.raises(Failed, match="has closed"):
        guest.put("in-a", [b"weights"])
    depot.key.revoke()
    with depot.visit(depot.host_key) as guest, pytest.raises(Failed, match="Permission denied"):
        guest.put("in-a", [b"weights"])
    assert names_in(depot.folder) == []


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b""])
@pytest.mark.parametrize("is_linked", [False, True])
def test_the_owners_lines_survive_byte_for_byte(ssh_folder, tmp_path, ending, is_linked):
    theirs = b"# caf\xe9\r\n\n  ssh-ed25519 AAAA one\t\nssh-rsa BBBB two" + ending
    keys = ssh_folder / "authorized_keys"
    real = tmp_path / "dotfiles-keys" if is_linked else keys
    real.write_bytes(theirs)
    real.chmod(0o640)
    if is_linked:
        keys.symlink_to(real)
    folders = [tmp_path / "depots" / name for name in ("killed", "first", "second")]
    for folder in folders:
        folder.mkdir(parents=True)
    killed, first, second = map(DoorKey, folders)

    for key in (killed, first, second, first):
        key.admit()
    assert keys.read_bytes().endswith(b"\n" + theirs) and keys.read_bytes().count(b"restrict,") == 3
    shutil.rmtree(folders[0])
    first.revoke()
    assert keys.read_bytes().count(b"restrict,") == 1
    second.revoke()

    assert (real.read_bytes(), real.stat().st_mode & 0o777, keys.is_symlink()) == (theirs, 0o640, is_linked)
    assert names_in(ssh_folder) == ["authorized_keys"]
