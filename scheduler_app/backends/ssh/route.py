"""Turns an ssh line and the user's SSH configuration into the hosts to log in to, in order."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from scheduler_app.backends.ssh.config import look_up
from scheduler_app.backends.ssh.line import SshLine, place
from scheduler_app.errors import BadInput, NodeError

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
    found = look_up(line)
    jumps = line.jump or found.jumps
    before: list[Hop] = []
    if jumps and jumps != "none":
        earlier, _, last = jumps.rpartition(",")
        try:
            jump = SshLine.of_destination(last)
        except BadInput:
            raise NodeError(f"The jump host {last!r} of {line.host} is no host. Check ProxyJump.") from None
        before = resolve(replace(jump, jump=earlier or None, config=line.config), depth + 1)

    name = found.key_alias or place(found.host, found.port)
    hop = Hop(
        host=found.host,
        port=found.port,
        user=found.user,
        # Behind a jump host, the same private address may be another machine.
        pin_name=f"{name} via {before[-1].pin_name}" if before else name,
        keys=_paths([*line.keys, *found.keys]),
        certificates=_paths(found.certificates),
        keys_only=found.keys_only,
        agent=_agent(found.agent),
        proxy_command=None if before else found.proxy_command or None,
    )
    return [*before, hop]


def _paths(names: list[str]) -> tuple[Path, ...]:
    return tuple(Path(os.path.expanduser(name)) for name in names)  # noqa: PTH111 (Path's raises for ~nobody)


def _agent(setting: str | None) -> str | None:
    if setting and (setting == "SSH_AUTH_SOCK" or setting.startswith("$")):
        return os.environ.get(setting.removeprefix("$"))
    return str(_paths([setting])[0]) if setting and setting != "none" else None
