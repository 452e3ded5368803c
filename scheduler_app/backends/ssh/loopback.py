"""A real OpenSSH server on loopback, for rehearsals, benchmarks and tests. It needs no privileges."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from scheduler_app.backends.ssh.keys import write_key
from scheduler_app.errors import RoundhouseError

START_SECONDS = 60.0
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
# ForceCommand overrules the command that authorized_keys names for a key, so this puts that back.
COMMAND_OF_KEY = r"""
read -r _ _ key <"$SSH_USER_AUTH"
[ -f .ssh/authorized_keys ] && while IFS= read -r line; do
  case $line in *command=\"*"$key"*) line=${line#*command=\"}; SSH_ORIGINAL_COMMAND=${line%\" ssh-*};; esac
done <.ssh/authorized_keys
"""


def find_sshd() -> str:
    program = shutil.which("sshd", path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))
    if program is None:
        raise RoundhouseError("This needs OpenSSH's server. Install it: apt install openssh-server.")
    return program


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        for member in [root := psutil.Process(process.pid), *root.children(recursive=True)]:
            with suppress(psutil.Error):
                member.kill()
    process.wait()


class LoopbackSshd:
    """Logs the present user in to a home folder under `folder`, with this Python first on the PATH.

    `login` is shell text that runs before each command, as a .bashrc does. `config` holds
    sshd_config lines, which win over ours.
    """

    def __init__(
        self,
        folder: Path,
        *,
        login: str = "",
        env: Mapping[str, str] | None = None,
        config: Sequence[str] = (),
        ports: int = 1,
    ) -> None:
        self.folder = folder
        self.home = folder / "home"
        self.key = folder / "key"
        self.host_key = folder / "host-key"
        self.authorized_keys = folder / "authorized-keys"
        self.log = folder / "sshd.log"
        self.user = getpass.getuser()
        self.env = {
            "HOME": str(self.home),
            "PATH": f"{Path(sys.executable).parent}:{SYSTEM_PATH}",
            **(env or {}),
        }
        self.ports = [0] * ports
        self._config = config
        self._process: subprocess.Popen[bytes] | None = None
        self.home.mkdir(parents=True)
        write_key(self.host_key)
        self.authorized_keys.write_text(write_key(self.key) + "\n")
        (folder / "login").write_text(f'cd\n{login}{COMMAND_OF_KEY}eval "$SSH_ORIGINAL_COMMAND"\n')

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def port(self) -> int:
        return self.ports[0]

    @property
    def line(self) -> str:
        """The ssh line that logs in here, whatever the user's own configuration and agent hold."""
        flags = ["-F", "none", "-o", "IdentityAgent=none", "-i", str(self.key), "-p", str(self.port)]
        return shlex.join(["ssh", *flags, f"{self.user}@127.0.0.1"])

    def start(self) -> None:
        """After a `stop`, on the same ports."""
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # root's sshd insists on it
        known = self.ports
        for _ in range(5):  # another process may take a free port first
            self.ports = [port or free_port() for port in known]
            if self._listen():
                return
        raise RoundhouseError(f"sshd did not start: {self.log.read_text().strip()}")

    def hang_up(self) -> None:
        """Ends the server and its sessions. Processes that left their session go on."""
        if self._process:
            kill_tree(self._process)

    def stop(self) -> None:
        """As a power cut does: all that was started through it ends too."""
        self.hang_up()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if self.has_started(process):
                    process.kill()

    def has_started(self, process: psutil.Process) -> bool:
        """Told by its variables, since a worker outlives its connection and so leaves the server's tree."""
        variables = process.environ()
        return "SSH_CONNECTION" in variables and variables.get("HOME") == str(self.home)

    def sessions(self) -> list[psutil.Process]:
        """The processes that serve its connections, and all that they started."""
        assert self._process
        return psutil.Process(self._process.pid).children(recursive=True)

    def _listen(self) -> bool:
        lines = [
            *self._config,
            *(f"ListenAddress 127.0.0.1:{port}" for port in self.ports),
            f'HostKey "{self.host_key}"',
            f'AuthorizedKeysFile "{self.authorized_keys}" "{self.home}/.ssh/authorized_keys"',
            "ExposeAuthInfo yes",
            "SetEnv " + " ".join(f'"{name}={value}"' for name, value in self.env.items()),
            f"ForceCommand exec /bin/sh {shlex.quote(str(self.folder / 'login'))}",
            f"AllowUsers {self.user}",
            "AuthenticationMethods publickey",
            "PermitRootLogin prohibit-password",
            "PermitUserRC no",
            "PidFile none",
            "StrictModes no",
        ]
        config = self.folder / "sshd_config"
        config.write_text("\n".join(lines) + "\n")
        command = [find_sshd(), "-D", "-e", "-f", str(config)]
        # From OpenSSH 9.8 a few refused logins would lock out all of loopback.
        lenient = ["-o", "PerSourcePenalties=no"]
        if subprocess.run([*command, *lenient, "-t"], capture_output=True).returncode == 0:
            command += lenient
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env={}, start_new_session=True
            )
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            said = self.log.read_text()
            if said.count("Server listening on") == len(self.ports):
                return True
            if "Bind to port" in said:
                break
            time.sleep(0.01)
        self.stop()
        return False
