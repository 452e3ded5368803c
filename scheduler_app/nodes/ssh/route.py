"""Turns an ssh line and the user's SSH configuration into the hosts to log in to, in order."""

import os
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import asyncssh

from scheduler_app.errors import BadInput, NodeError
from scheduler_app.nodes.ssh.line import SshLine, place
from scheduler_app.text import decode_leniently

MAX_HOPS = 8


@dataclass(frozen=True)
class Hop:
    host: str
    port: int
    user: str
    pin_name: str  # what its host key is pinned under
    keys: tuple[Path, ...] = ()
    certificates: tuple[Path, ...] = ()
    keys_only: bool = False  # offer no other key, from the agent or ~/.ssh
    agent: str | None = None
    proxy_command: str | None = None

    def __str__(self) -> str:
        return place(self.host, self.port)


def resolve(line: SshLine, depth: int = 0) -> list[Hop]:
    """The jump hosts, then the machine itself."""
    if depth > MAX_HOPS:
        raise NodeError(f"The jump hosts of {line.host} go round in a circle. Check ProxyJump.")
    found = _look_up(line)
    jumps = line.jump or found.config.get("ProxyJump")
    before: list[Hop] = []
    if jumps and jumps != "none":
        earlier, _, last = jumps.rpartition(",")
        try:
            jump = SshLine.of_destination(last)
        except BadInput:
            raise NodeError(f"The jump host {last!r} of {line.host} is no host. Check ProxyJump.") from None
        before = resolve(replace(jump, jump=earlier or None, config=line.config), depth + 1)

    name = found.config.get("HostKeyAlias") or place(found.host, found.port)
    command = found.config.get("ProxyCommand")
    hop = Hop(
        host=found.host,
        port=found.port,
        user=found.username,
        # Behind a jump host, the same private address may be another machine.
        pin_name=f"{name} via {before[-1].pin_name}" if before else name,
        keys=_paths([*line.keys, *found.config.get("IdentityFile", [])]),
        certificates=_paths(found.config.get("CertificateFile", [])),
        keys_only=bool(found.config.get("IdentitiesOnly")),
        agent=_agent(found.config.get("IdentityAgent", "SSH_AUTH_SOCK")),
        proxy_command=command.lstrip("= ") if command and not before and command != "none" else None,
    )
    return [*before, hop]


def _look_up(line: SshLine) -> Any:
    path = Path(line.config or "~/.ssh/config").expanduser()
    try:
        absent = line.config == "none" or not (line.config or path.exists())
        text = "" if absent else decode_leniently(path.read_bytes())
    except OSError as error:
        raise NodeError(f"Cannot read the SSH configuration {path}: {error.strerror}.") from None
    with tempfile.NamedTemporaryFile("w") as combined:
        # The first value of an option wins, so -o goes first. OpenSSH allows comments at
        # the end of a line, and asyncssh does not.
        combined.writelines(option.replace("=", " ", 1) + "\n" for option in line.options)
        combined.write(re.sub(r'[ \t]+#[^"\n]*$', "", text, flags=re.MULTILINE))
        combined.flush()
        try:
            return asyncssh.SSHClientConnectionOptions(
                config=[combined.name],
                host=line.host,
                port=line.port or (),
                username=line.user or (),
                client_keys=None,
                agent_identities=None,
            )
        except (ValueError, OSError) as error:
            fault = re.sub(rf"^{re.escape(combined.name)} line \d+: ", "", str(error))
            source = f"{path} or the line's -o options" if line.options else path
            raise NodeError(f"There is a mistake in {source}: {fault}.") from None


def _paths(names: list[str]) -> tuple[Path, ...]:
    return tuple(Path(os.path.expanduser(name)) for name in names)  # noqa: PTH111 (Path's raises for ~nobody)


def _agent(setting: str | None) -> str | None:
    if setting and (setting == "SSH_AUTH_SOCK" or setting.startswith("$")):
        return os.environ.get(setting.removeprefix("$"))
    return str(_paths([setting])[0]) if setting else None
