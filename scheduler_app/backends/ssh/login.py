"""Logs in to one host, and says exactly why when it cannot."""

import asyncio
import logging
import os
import random
import socket
from collections import defaultdict
from typing import Protocol
from weakref import WeakKeyDictionary

import asyncssh

from scheduler_app.backends.ssh.keys import Keyring, keyring
from scheduler_app.backends.ssh.line import fingerprint
from scheduler_app.backends.ssh.route import Hop
from scheduler_app.errors import LoginRefused, NodeError

LOGIN_SECONDS = 30.0
AT_ONCE = 8  # sshd starts dropping connections at ten unfinished logins
RETRY_PAUSES = (0.2, 0.6, 1.5)
KEEPALIVES = 3
# No certificates: their authority is unknown here, and the key under them is what gets pinned.
HOST_KEY_TYPES = (
    "ssh-ed25519",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "rsa-sha2-512",
    "rsa-sha2-256",
)
logger = logging.getLogger(__name__)
_limits: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str, asyncio.Semaphore]] = WeakKeyDictionary()


class KeyRefused(LoginRefused):
    """The host answered, and took none of our keys."""


class HostKeyChanged(LoginRefused):
    pass


class HostKeys(Protocol):
    """Where pinned keys are kept, as OpenSSH public key lines."""

    async def pinned(self, name: str) -> str | None: ...

    async def pin(self, name: str, key: str) -> str:
        """Pins `key` unless there is a pin already. Returns the one that holds."""


class _Client(asyncssh.SSHClient):
    def __init__(self, pin: str | None) -> None:
        self.pin = pin
        self.shown = ""

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self.shown = " ".join(key.export_public_key().decode().split()[:2])
        return self.pin in (None, self.shown)


async def log_in(
    hop: Hop, through: asyncssh.SSHClientConnection | None, host_keys: HostKeys, link_timeout: float
) -> asyncssh.SSHClientConnection:
    limits = _limits.setdefault(asyncio.get_running_loop(), defaultdict(lambda: asyncio.Semaphore(AT_ONCE)))
    async with limits[f"{hop}"]:
        client = _Client(await host_keys.pinned(hop.pin_name))
        ring = Keyring()
        try:
            async with asyncio.timeout(LOGIN_SECONDS), keyring(hop) as ring:
                connection = await _connect_patiently(hop, through, client, ring, link_timeout)
        except (OSError, asyncssh.Error, ValueError) as error:
            logger.debug("No login to %s: %r", hop, error)
            raise _explained(error, hop, client, ring) from None
    try:
        client.pin = client.pin or await host_keys.pin(hop.pin_name, client.shown)
        if client.pin != client.shown:
            raise _changed(hop, client)
    except BaseException:
        connection.abort()
        raise
    logger.debug("Logged in to %s.", hop)
    return connection


async def _connect_patiently(
    hop: Hop,
    through: asyncssh.SSHClientConnection | None,
    client: _Client,
    ring: Keyring,
    link_timeout: float,
) -> asyncssh.SSHClientConnection:
    pinned_type = client.pin.split()[0].replace("ssh-rsa", "rsa-") if client.pin else ""
    pauses = list(RETRY_PAUSES)
    while True:
        try:
            return await asyncssh.connect(
                hop.host,
                hop.port,
                username=hop.user,
                config=None,
                tunnel=through,
                proxy_command=["sh", "-c", hop.proxy_command] if hop.proxy_command else None,
                client_factory=lambda: client,
                known_hosts=([], [], []),  # None would turn checking off, and [] read the user's file
                server_host_key_algs=sorted(
                    HOST_KEY_TYPES, key=lambda algorithm: not algorithm.startswith(pinned_type)
                ),
                x509_trusted_certs=None,
                client_keys=ring.pairs or None,
                agent_path=None,
                agent_forwarding=False,
                preferred_auth="publickey",
                gss_host=None,
                encryption_algs="^aes128-gcm@openssh.com",  # about twice the speed of the default
                compression_algs=["none"],
                keepalive_interval=link_timeout / (KEEPALIVES + 1),
                keepalive_count_max=KEEPALIVES,
            )
        except (asyncssh.ConnectionLost, ConnectionResetError, BrokenPipeError):  # a busy sshd does this
            if not pauses:
                raise
        await asyncio.sleep(pauses.pop(0) * random.uniform(0.5, 1.5))


def _explained(error: Exception, hop: Hop, client: _Client, ring: Keyring) -> NodeError:
    match error:
        case asyncssh.HostKeyNotVerifiable() if client.pin and client.shown:
            return _changed(hop, client)
        case asyncssh.PermissionDenied():
            return KeyRefused(ring.explain_refusal(hop))
        case asyncssh.Error() if "Too many authentication failures" in error.reason:
            return KeyRefused(f"{hop} hung up after too many wrong keys. Name the right one with -i.")
        case asyncssh.ChannelOpenError() if error.code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED:
            text = f"The jump host may not forward to {hop}. Its sshd needs AllowTcpForwarding yes."
        case asyncssh.ChannelOpenError():
            text = f"The jump host cannot reach {hop}: {error.reason}. Check the address as seen from there."
        case socket.gaierror():
            text = f"There is no host called {hop.host}. Check the spelling, or its entry in ~/.ssh/config."
        case ConnectionRefusedError():
            text = f"{hop} refused the connection. Check the port, and that sshd is running there."
        case TimeoutError():
            text = (
                f"{hop} gave no SSH login within {LOGIN_SECONDS:g} s. "
                "Check that it is on, the port, and any firewall or VPN."
            )
        case asyncssh.ConnectionLost() | ConnectionError() if hop.proxy_command:
            text = f"The ProxyCommand of {hop} ended before the login. Try it by hand: {hop.proxy_command}"
        case asyncssh.ConnectionLost() | ConnectionError():
            text = f"{hop} hung up before the login. Check that this is its SSH port, and that it has booted."
        case OSError():
            cause = os.strerror(error.errno) if error.errno else error
            text = f"Cannot reach {hop}: {cause}. Check the address and this machine's network."
        case _:
            text = f"Cannot speak SSH with {hop}: {error}. Check that `ssh` can log in there."
    return NodeError(text)


def _changed(hop: Hop, client: _Client) -> HostKeyChanged:
    was = fingerprint(client.pin or "")
    now = fingerprint(client.shown)
    return HostKeyChanged(
        f"The host key of {hop} has changed from {was} to {now}, so nothing was sent to it."
    )
