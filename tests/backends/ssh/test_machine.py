"""SshMachine against real OpenSSH."""

import asyncio
import os
import socket
import subprocess
import sys
from functools import partial

import asyncssh
import pytest

from scheduler_app.backends.ssh import login, pythons
from scheduler_app.backends.ssh.keys import write_key
from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.backends.ssh.machine import SshMachine
from scheduler_app.backends.ssh.route import resolve
from scheduler_app.errors import NodeError
from tests.support import need, until

ECHO = "import os\nwhile data := os.read(0, 1 << 16): open(1, 'wb', closefd=False).write(data)"

pytestmark = pytest.mark.cold


class Pins(dict):
    async def pinned(self, name):
        return self.get(name)

    async def pin(self, name, key):
        return self.setdefault(name, key)


def machine(line, pins=None, **options):
    options = {"python": sys.executable} | options
    return SshMachine(
        "box", partial(resolve, SshLine.parse(line)), Pins() if pins is None else pins, **options
    )


async def read_all(stream):
    return b"".join([data async for data in chunks(stream)])


async def chunks(stream):
    while data := await stream.read(1 << 20):
        yield data


async def output(box, code="print('hello')", *arguments):
    stream = await box.run_python(code, *arguments)
    try:
        return (await read_all(stream)).decode(errors="replace").strip()
    finally:
        await stream.close()


async def echoed(stream):
    await stream.write(b"x")
    return await stream.read(1) == b"x"


async def test_code_and_arguments_arrive_as_text(sshd):
    nasty = "a b; $(touch owned) 'q' \"d\" \\ * ë"
    assert await output(machine(sshd.line), "import sys\nprint(sys.argv[1], end='!')", nasty) == nasty + "!"
    assert not (sshd.home / "owned").exists()


async def test_megabytes_cross_both_ways_past_a_flood_of_stderr(start_sshd):
    sshd = start_sshd(config=["LogLevel DEBUG1"])
    data = os.urandom(20 << 20)
    stream = await machine(sshd.line).run_python(f"import sys; sys.stderr.write('e' * (40 << 20))\n{ECHO}")
    writing = asyncio.create_task(stream.write(memoryview(data)))
    received = bytearray()
    async for chunk in chunks(stream):
        received += chunk
        if len(received) == len(data):
            break
    await writing
    assert received == data
    assert len(await stream.close()) < 5000
    assert "cipher: aes128-gcm@openssh.com" in sshd.log.read_text()


@pytest.mark.parametrize(
    ("code", "ending"),
    [
        ("pass", ""),
        ("import sys; print('no room', file=sys.stderr); sys.exit(3)", "exit status 3: no room"),
        ("import os; os.kill(os.getpid(), 9)", "killed by signal 9"),
    ],
)
async def test_closing_says_how_a_process_ended(sshd, code, ending):
    stream = await machine(sshd.line).run_python(code)
    await read_all(stream)
    assert await stream.close() == ending
    with pytest.raises(OSError):
        await stream.write(b"x")


async def test_more_workers_than_sshd_takes_at_once_all_start(sshd):
    box = machine(sshd.line)
    streams = await asyncio.gather(*(box.run_python(ECHO) for _ in range(16)))
    assert all(await asyncio.gather(*map(echoed, streams)))
    await box.close()
    assert "MaxStartups" not in sshd.log.read_text()


async def test_a_login_that_a_busy_sshd_drops_is_tried_again(start_sshd, monkeypatch):
    monkeypatch.setattr(login, "RETRY_PAUSES", (0.05,) * 2000)
    sshd = start_sshd(config=["MaxStartups 1"])
    with socket.create_connection(("127.0.0.1", sshd.port)) as hog:
        hog.recv(1)
        greeting = asyncio.create_task(output(machine(sshd.line)))
        await asyncio.to_thread(until, lambda: "MaxStartups" in sshd.log.read_text())
    assert await greeting == "hello"


async def test_a_silent_link_ends_only_its_own_stream_and_the_next_start_reconnects(sshd):
    box = machine(sshd.line, link_timeout=4)
    silent = await box.run_python(ECHO)
    assert await echoed(silent)
    frozen = sshd.sessions()
    other = await machine(sshd.line).run_python(ECHO)
    for process in frozen:
        process.suspend()

    assert await silent.read(1) == b""
    assert "connection dropped" in await silent.close()
    assert await echoed(other)
    await other.close()
    sshd.stop()
    sshd.start()
    assert await output(box) == "hello"


async def test_a_host_key_is_pinned_and_a_changed_one_refused(sshd):
    pins = Pins()
    await output(machine(sshd.line, pins))
    assert list(pins.values()) == [sshd.host_key.with_suffix(".pub").read_text().strip()]
    sshd.stop()
    write_key(sshd.host_key)
    sshd.start()

    with pytest.raises(login.HostKeyChanged, match="--forget-host-key") as refusal:
        await output(machine(f"{sshd.line} -o StrictHostKeyChecking=no -o UserKnownHostsFile=none", pins))
    shown = subprocess.check_output([need("ssh-keygen"), "-lf", f"{sshd.host_key}.pub"], text=True)
    assert shown.split()[1] in str(refusal.value)
    assert "Accepted" not in sshd.log.read_text()


async def test_config_names_and_jump_hosts_work_and_a_jump_hosts_key_is_pinned_too(start_sshd, ssh_folder):
    gate, inner = start_sshd(), start_sshd(env={"WHERE": "inner"})
    (ssh_folder / "config").write_text(f"""
        Host gate
            Port {gate.port}  # the user's comment
            IdentityFile {gate.key}
        Host inner
            Port {inner.port}
            IdentityFile {inner.key}
            IdentityFile ~/.ssh/long-gone
            ProxyJump gate
            RemoteCommand tmux
            RequestTTY force
        Host *
            HostName 127.0.0.1
    """)
    pins = Pins()
    assert await output(machine("inner", pins), "import os; print(os.environ['WHERE'])") == "inner"
    assert "Accepted" in gate.log.read_text()
    gate.stop()
    write_key(gate.host_key)
    gate.start()
    with pytest.raises(login.HostKeyChanged, match=f"127.0.0.1:{gate.port} has changed"):
        await output(machine("inner", pins))


async def test_a_proxy_command_carries_the_connection(start_sshd):
    gate, inner = start_sshd(), start_sshd()
    proxy = gate.line.replace("ssh ", f"{need('ssh')} -W %h:%p ", 1)
    proxy += " -o UserKnownHostsFile=/dev/null -o StrictHostKeyChecking=no -q"
    assert await output(machine(f"{inner.line} -o 'ProxyCommand={proxy}'")) == "hello"
    assert "Accepted" in gate.log.read_text()


async def test_the_agent_logs_in_and_is_never_forwarded(sshd, agent):
    agent(sshd.key)
    box = machine(f"ssh -A -o ForwardAgent=yes -p {sshd.port} 127.0.0.1")
    assert await output(box, "import os; print(os.environ.get('SSH_AUTH_SOCK'))") == "None"


async def test_a_named_key_goes_before_a_crowded_agent(sshd, agent, tmp_path):
    for number in range(8):
        write_key(tmp_path / f"other-{number}")
        agent(tmp_path / f"other-{number}")
    with pytest.raises(login.KeyRefused, match="too many wrong keys"):
        await output(machine(f"ssh -p {sshd.port} 127.0.0.1"))
    assert await output(machine(f"ssh -i {sshd.key} -p {sshd.port} 127.0.0.1")) == "hello"


async def test_the_users_default_key_is_offered(sshd, ssh_folder):
    sshd.key.rename(ssh_folder / "id_ed25519")
    assert await output(machine(f"ssh -p {sshd.port} 127.0.0.1")) == "hello"


async def test_each_failure_to_log_in_says_why(start_sshd, tmp_path):
    sshd, strict = start_sshd(), start_sshd(config=["AllowTcpForwarding no"])
    stopped = start_sshd()
    stopped.stop()
    write_key(wrong := tmp_path / "wrong")
    locked = tmp_path / "locked"
    subprocess.run([need("ssh-keygen"), "-qt", "ed25519", "-N", "secret", "-f", locked], check=True)
    (tmp_path / "config").write_text("Port many\n")
    here = f"-p {sshd.port} 127.0.0.1"
    for name, gate in (("open", sshd), ("strict", strict)):
        (tmp_path / name).write_text(f"IdentityFile {gate.key}\n")
    for line, complaint in {
        stopped.line: "refused the connection",
        here: "none to offer",
        f"-i {wrong} {here}": f"refused the login as {sshd.user} with {wrong}.*authorized_keys",
        f"-i {locked} {here}": "has a passphrase: load it with `ssh-add",
        f"-i {wrong}.pub {here}": "not a private key",
        f"-i {tmp_path}/absent {here}": "absent: No such file",
        f"-F {tmp_path}/config {here}": "mistake in .*config line 1: Bad port 'many'",
        f"-F {tmp_path}/strict -J 127.0.0.1:{strict.port} {here}": "AllowTcpForwarding",
        f"-F {tmp_path}/open -J 127.0.0.1:{sshd.port} -p {stopped.port} 127.0.0.1": "jump host cannot reach",
    }.items():
        with pytest.raises(NodeError, match=complaint):
            await output(machine(line))


async def test_a_host_that_never_answers_is_given_up(ssh_folder, monkeypatch):
    monkeypatch.setattr(login, "LOGIN_SECONDS", 0.2)
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        pytest.raises(NodeError, match="no SSH login within"),
    ):
        await output(machine(f"ssh -p {mute.getsockname()[1]} 127.0.0.1"))


async def test_the_python_with_torch_is_preferred_to_the_first_on_the_path(start_sshd, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    sshd = start_sshd(noisy=True, env={"VIRTUAL_ENV": str(tmp_path / "bare")})
    assert (await output(machine(sshd.line, python=""), "import sys; print(sys.prefix)")).endswith(sys.prefix)


@pytest.mark.parametrize(
    "place", [".pyenv/versions/3.12.4", "micromamba/envs/ml", ".local/share/mamba/envs/ml"]
)
async def test_torch_is_found_in_pyenv_and_micromamba(start_sshd, place):
    sshd = start_sshd(env={"PATH": "/usr/bin:/bin"})
    prefix = sshd.home / place
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    (torch := next(prefix.glob("lib/*/site-packages")) / "torch-2.8.0.dist-info").mkdir()
    (torch / "METADATA").write_text("Name: torch\nVersion: 2.8.0\n")
    assert await output(machine(sshd.line, python=""), "import sys; print(sys.prefix)") == str(prefix)


async def test_a_missing_or_old_python_is_named(sshd, monkeypatch):
    with pytest.raises(NodeError, match=r"no Python at ~/my env/python.*--python"):
        await output(machine(sshd.line, python="~/my env/python"))
    monkeypatch.setattr(pythons, "OLDEST_PYTHON", (4, 0))
    with pytest.raises(NodeError, match=f"is Python 3.{sys.version_info.minor}, and"):
        await output(machine(sshd.line))


@pytest.mark.parametrize("ends_first", [False, True])
async def test_an_account_that_runs_no_commands_is_told_apart(start_sshd, monkeypatch, ends_first):
    async def ended_session(*arguments, honest=asyncssh.SSHClientConnection.create_session, **options):
        channel, process = await honest(*arguments, **options)
        await channel.wait_closed()
        return channel, process

    if ends_first:  # before we have sent it anything
        monkeypatch.setattr(asyncssh.SSHClientConnection, "create_session", ended_session)
    sshd = start_sshd(login="echo 'Please login as the user ubuntu'; exit 1")
    with pytest.raises(NodeError, match=r"runs no commands.*as the user ubuntu"):
        await output(machine(sshd.line))
