"""Reaches a server's machine with the user's own `ssh`, and so with its known hosts, agent and prompts."""

import shlex
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from urllib.parse import urlsplit

from roundhouse.client.errors import Unreachable
from roundhouse.client.servers import Server

# ssh takes the first value of an option, so the user's own line wins over these.
OPTIONS = ("ConnectTimeout=15", "ServerAliveInterval=15", "RemoteCommand=none", "RequestTTY=no")
# A shared connection would keep the forwarded port for good.
FORWARDING = ("ExitOnForwardFailure=yes", "ControlPath=none")
SSH_FAILED = 255
READY = b"roundhouse-ready"


def ssh_command(line: str, command: str, *flags: str) -> list[str]:
    """`line` is as SshLine writes it, with the host last."""
    if not shutil.which("ssh"):
        raise Unreachable("This server is reached with `ssh`, which is not installed. Install OpenSSH.")
    *own, host = shlex.split(line)
    return [*own, *(f"-o{option}" for option in OPTIONS), *flags, "--", host, command]


def last_line(said: bytes) -> str:
    lines = said.decode(errors="replace").strip().splitlines() or ["it gave no reason"]
    return "".join(filter(str.isprintable, lines[-1])).rstrip(".")[:500]


class Tunnel:
    """Forwards a port on loopback to the server. It ends with this process, even one that is killed."""

    def __init__(self, server: Server) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        self.url = f"http://{address}"
        flags = [*(f"-o{option}" for option in FORWARDING), "-L", f"{address}:{urlsplit(server.url).netloc}"]
        # `cat` ends when our end of its input closes. Ctrl-C reaches ssh too, but is for us to pass on.
        command = ssh_command(server.ssh, f"echo {READY.decode()}; exec cat", *flags)
        with tempfile.TemporaryFile() as errors:
            self.process = subprocess.Popen(
                ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
            try:
                if not any(READY in line for line in self.process.stdout or ()):
                    self.process.wait()
                    errors.seek(0)
                    raise Unreachable(f"Cannot reach the server {server}: {last_line(errors.read())}.")
            except BaseException:
                self.close()
                raise

    @property
    def is_open(self) -> bool:
        return self.process.poll() is None

    def close(self) -> None:
        with suppress(OSError), self.process:
            self.process.terminate()
