"""The keys to offer a host, in OpenSSH's order: a server hangs up after about six."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import asyncssh

from scheduler_app.backends.ssh.route import Hop
from scheduler_app.units import counted

DEFAULT_NAMES = ("id_ed25519", "id_ecdsa", "id_rsa")


@dataclass
class Keyring:
    pairs: list[asyncssh.SSHKeyPair] = field(default_factory=list)
    offered: list[str] = field(default_factory=list)
    unusable: list[str] = field(default_factory=list)  # a sentence for each file

    def explain_refusal(self, hop: Hop) -> str:
        if self.offered:
            cause = f"{hop} refused the login as {hop.user} with {', '.join(self.offered)}."
            fix = (
                f"Add the public key to ~{hop.user}/.ssh/authorized_keys there, or name another user or key."
            )
        else:
            cause = f"{hop} wants a key to log in as {hop.user}, and there is none to offer."
            fix = "Name one with -i or load one with ssh-add. Passwords are not used: see ssh-copy-id."
        return " ".join([cause, *self.unusable, fix])


def write_key(path: Path) -> str:
    """Makes a key pair at `path` and then `path`.pub, and returns the public line."""
    key = asyncssh.generate_private_key("ssh-ed25519")
    path.touch(mode=0o600)
    key.write_private_key(path)
    key.write_public_key(f"{path}.pub")
    return key.export_public_key().decode().strip()


@asynccontextmanager
async def keyring(hop: Hop) -> AsyncIterator[Keyring]:
    """The agent signs only while this is open."""
    agent = asyncssh.SSHAgentClient(hop.agent) if hop.agent else None
    try:
        held: list[asyncssh.SSHKeyPair] = []
        if agent:
            with suppress(ValueError, OSError):  # a stale SSH_AUTH_SOCK
                held = list(await agent.get_keys())
        yield await asyncio.to_thread(_collect, hop, held)
    finally:
        if agent:
            agent.close()


def _collect(hop: Hop, held: list[asyncssh.SSHKeyPair]) -> Keyring:
    ring = Keyring()
    defaults = [path for name in DEFAULT_NAMES if (path := Path.home() / ".ssh" / name).exists()]
    for path in hop.keys or defaults:
        public = _public_half(path)
        pairs = [pair for pair in held if pair.key_public_data == public]
        held = [pair for pair in held if pair not in pairs]
        try:
            ring.pairs += pairs or asyncssh.load_keypairs(path, certlist=list(hop.certificates))
            ring.offered.append(str(path))
        except OSError as error:
            ring.unusable.append(f"Cannot read {error.filename}: {error.strerror}.")
        except ValueError as error:
            ring.unusable.append(
                f"{path} has a passphrase: load it with `ssh-add {path}`."
                if "passphrase" in str(error).lower()
                else f"{path} is not a private key in OpenSSH or PEM format."
            )
    if held and not hop.keys_only:
        at = len(ring.pairs) if hop.keys else 0
        ring.pairs[at:at] = held
        ring.offered.append(f"the agent's {counted(len(held), 'key')}")
    return ring


def _public_half(path: Path) -> bytes | None:
    for candidate in (f"{path}.pub", path):
        with suppress(OSError, ValueError):
            return asyncssh.read_public_key(candidate).public_data
    return None
