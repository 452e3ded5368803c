"""What the user's SSH configuration says of one host.

`ssh -G` prints it without connecting, so a file means here just what it means to ssh. It leaves the
tokens in some values, such as %h, for us to fill in. A machine without ssh has asyncssh read the file.
"""

import getpass
import hashlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import asyncssh

from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.errors import NodeError

READ_SECONDS = 30.0
# A pasted line may have options that only another system's ssh knows, so only these are passed on.
USED_OPTIONS = re.compile(
    r"(HostName|Port|User|(Identity|Certificate)File|IdentitiesOnly|IdentityAgent|HostKeyAlias"
    r"|Proxy(Jump|Command))=",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class HostConfig:
    host: str
    port: int
    user: str
    keys: list[str]
    certificates: list[str]
    keys_only: bool
    agent: str | None  # a socket, or the variable that names one
    key_alias: str | None
    jumps: str | None
    proxy_command: str | None


def look_up(line: SshLine) -> HostConfig:
    """Leaves the line's own keys and jump hosts to the caller."""
    path = Path(os.path.expanduser(line.config or "~/.ssh/config"))  # noqa: PTH111 (never raises)
    try:
        if line.config == "none" or not (line.config or path.exists()):
            path = Path(os.devnull)
        path.open("rb").close()
    except OSError as error:
        raise NodeError(f"Cannot read the SSH configuration {path}: {error.strerror}.") from None
    options = ["ProxyJump=none"] if line.jump else []
    options += filter(USED_OPTIONS.match, line.options)
    read = _ask_openssh if shutil.which("ssh") else _ask_asyncssh
    try:
        return read(line, path, options)
    except (ValueError, OSError) as error:
        fault = " ".join(str(error).split())[:500].rstrip(".")
        raise NodeError(f"There is a mistake in the SSH configuration of {line.host}: {fault}.") from None


def _ask_openssh(line: SshLine, path: Path, options: list[str]) -> HostConfig:
    # Once any key is named, ssh no longer lists its default ones as if the user had named them.
    flags = [("-F", path), ("-p", line.port), ("-l", line.user), ("-o", "IdentityFile=none")]
    flags += [("-o", option) for option in options]
    words = [word for flag, value in flags if value for word in (flag, str(value))]
    try:
        done = subprocess.run(
            ["ssh", "-G", "-T", *words, "--", line.host],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=READ_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"ssh did not read it within {READ_SECONDS:g} s. Check any `Match exec`") from None
    if done.returncode:
        raise ValueError(re.sub(r".*: terminating, .*", "", done.stderr.decode(errors="replace")))

    values = defaultdict(list)
    for printed in os.fsdecode(done.stdout).split("\n"):
        name, _, value = printed.partition(" ")
        values[name].append(value)
    one = {name: given[0] for name, given in values.items()}
    tokens = _tokens(line, one)
    return HostConfig(
        host=one["hostname"],
        port=int(one["port"]),
        user=one["user"],
        keys=[_filled(path, tokens) for path in values["identityfile"] if path != "none"],
        certificates=[_filled(path, tokens) for path in values["certificatefile"] if path != "none"],
        keys_only=one["identitiesonly"] == "yes",
        agent=one.get("identityagent", "SSH_AUTH_SOCK"),
        key_alias=one.get("hostkeyalias"),
        jumps=_filled(one.get("proxyjump", ""), tokens),
        proxy_command=_filled(one.get("proxycommand", ""), tokens, variables=False),  # the shell's job
    )


def _tokens(line: SshLine, config: dict[str, str]) -> dict[str, str]:
    """Those under TOKENS in `man ssh_config`."""
    host = config["hostname"]
    port = config["port"]
    user = config["user"]
    here = socket.gethostname()
    return {
        "%%": "%",
        "%C": hashlib.sha1(os.fsencode(here + host + port + user), usedforsecurity=False).hexdigest(),
        "%d": str(Path.home()),
        "%h": host,
        "%i": str(os.getuid()),
        "%j": config.get("proxyjump", ""),
        "%k": config.get("hostkeyalias", line.host),
        "%L": here.partition(".")[0],
        "%l": here,
        "%n": line.host,
        "%p": port,
        "%r": user,
        "%u": getpass.getuser(),
    }


def _filled(text: str, tokens: dict[str, str], *, variables: bool = True) -> str:
    def value(found: re.Match[str]) -> str:
        if found[1] is None:
            return tokens.get(found[0], found[0])
        return os.environ.get(found[1], found[0]) if variables else found[0]

    return re.sub(r"%.|\$\{(\w+)\}", value, text)


def _ask_asyncssh(line: SshLine, path: Path, options: list[str]) -> HostConfig:
    with tempfile.NamedTemporaryFile("w") as first:
        first.writelines(option.replace("=", " ", 1) + "\n" for option in options)
        first.flush()
        try:
            found = asyncssh.SSHClientConnectionOptions(
                config=[first.name, path],
                host=line.host,
                port=line.port or (),
                username=line.user or (),
                client_keys=None,
                agent_identities=None,
            )
        except ValueError as error:
            raise ValueError(f"{error}. If ssh accepts that, install ssh here to have it read") from None
    get: Callable[..., Any] = found.config.get
    return HostConfig(
        host=found.host,
        port=found.port,
        user=found.username,
        keys=get("IdentityFile", []),
        certificates=get("CertificateFile", []),
        keys_only=get("IdentitiesOnly", False),
        agent=get("IdentityAgent", "SSH_AUTH_SOCK"),
        key_alias=found.host_key_alias,
        jumps=get("ProxyJump"),
        proxy_command=shlex.join(found.proxy_command or []),
    )
