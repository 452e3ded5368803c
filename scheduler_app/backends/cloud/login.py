"""Logging in to a rented machine: its key, its two addresses, and the check-in that resets its watchdog."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from django.conf import settings
from django.db import transaction
from filelock import FileLock

from scheduler_app.backends.cloud.budget import meter_traffic
from scheduler_app.backends.cloud.provider import Address, Provider, ProviderError, RunScript, WatchdogReport
from scheduler_app.backends.cloud.rentals import lock_with_runs
from scheduler_app.backends.inventory import ssh_machine
from scheduler_app.backends.ssh.keys import write_key
from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.backends.ssh.login import HostKeyChanged, KeyRefused
from scheduler_app.database import db
from scheduler_app.errors import NodeError
from scheduler_app.models import Node, Rental
from scheduler_app.models.rentals import Phase

RESET_SECONDS = 30.0  # between two resets of a watchdog
logger = logging.getLogger(__name__)


async def check_in(provider: Provider, rental: Rental, *, by_proxy: bool = True) -> None:
    """Proves that our key works, resets the watchdog and charges the traffic. Raises NodeError.

    The first one after a wait ends that.
    """
    if not rental.deadline:
        await _log_in(provider, rental, provider.reset_watchdog, by_proxy=by_proxy)
    elif await _log_in(provider, rental, provider.end_wait, by_proxy=by_proxy):
        same_wait = Rental.objects.filter(pk=rental.pk, deadline=rental.deadline).exclude(phase=Phase.WAITING)
        await db(same_wait.update, deadline=None)


async def begin_wait(provider: Provider, rental: Rental, ends: float) -> bool:
    """Whether a working watchdog now has the end of the machine's wait. Raises NodeError."""
    report = await _log_in(provider, rental, partial(provider.begin_wait, ends=ends), by_proxy=True)
    return bool(report and report.is_alive)


async def _log_in(
    provider: Provider,
    rental: Rental,
    tell_watchdog: Callable[[RunScript], Awaitable[WatchdogReport]],
    *,
    by_proxy: bool,
) -> WatchdogReport | None:
    """The address that works becomes the node's. An instance that is not running is left alone."""
    listed = provider.read_instance(rental.listed)
    if not (rental.node and listed and listed.running):
        return None
    last = SshLine.parse(rental.node.ssh) if rental.node.ssh else SshLine("")
    addresses = filter(None, (listed.direct, listed.proxy if by_proxy else None))
    failure = NodeError(f"{provider.name} lists no SSH address for it.")
    for address in sorted(addresses, key=lambda address: address != (last.host, last.port)):
        alias = f"{rental.node.backend}-{listed.id}"
        line = await asyncio.to_thread(_line, address, listed.user, alias)
        began = time.time()
        try:
            report = await tell_watchdog(ssh_machine(rental.node, line).run_script)
        except KeyRefused:
            problem = await attach_key(provider, rental)  # A provider may wipe keys after some hours.
            refusal = f"It refuses the SSH key that {provider.name} was asked to attach. {problem}"
            raise KeyRefused(refusal.strip()) from None
        except NodeError as error:
            logger.debug("%s: the check-in failed. %s", rental, error)
            failure = error
            continue
        logger.debug("%s: checked in at %s:%s, %s.", rental, *address, report)
        await db(_record, rental.pk, str(line), report, began)
        rental.node.ssh = str(line)
        return report
    raise failure


def check_in_interval(provider: Provider, orphan_timeout: float) -> float:
    """In real seconds. Several check-ins in a row may fail before the watchdog fires."""
    return min(provider.clock.real(RESET_SECONDS), orphan_timeout / 5)


def is_by_proxy(provider: Provider, rental: Rental) -> bool:
    """Whether its next login would go through the provider's proxy."""
    listed = provider.read_instance(rental.listed)
    line = rental.node and rental.node.ssh
    last = SshLine.parse(line) if line else None
    return bool(listed and last and (last.host, last.port) == listed.proxy)


async def public_key() -> str:
    return await asyncio.to_thread(lambda: Path(f"{_own_key()}.pub").read_text().strip())


async def attach_key(provider: Provider, rental: Rental) -> str:
    """Returns why it failed, or "". The instance admits the key by itself too, so that may not matter."""
    try:
        if rental.instance_id:
            await provider.attach_key(rental.instance_id, await public_key())
    except ProviderError as error:
        logger.debug("%s: its key was not attached. %s", rental, error)
        return str(error)
    return ""


def for_viewers(error: NodeError) -> str:
    """Every user can read a run's records, and the cause of a failed login names the machine's address."""
    if isinstance(error, HostKeyChanged):
        return "Its host key has changed."
    return "It cannot be reached over SSH." if error.public else str(error)


def _own_key() -> Path:
    path = Path(settings.ROUNDHOUSE_HOME, "rentals-key")
    with FileLock(path.with_name("generate.lock")):
        if not (path.exists() and Path(f"{path}.pub").exists()):
            write_key(path)
    return path


def _line(address: Address, user: str, alias: str) -> SshLine:
    """Nothing of the user's own SSH set-up is shown to a stranger's machine."""
    host, port = address
    options = ("IdentityAgent=none", f"HostKeyAlias={alias}")
    return SshLine(host, user, port, keys=(str(_own_key()),), config="none", options=options)


@transaction.atomic
def _record(rental_id: int, line: str, report: WatchdogReport, began: float) -> None:
    for rental in lock_with_runs(Rental.objects.filter(pk=rental_id)):
        now = time.time()
        # Of two check-ins at once, the later may be stored first. The earlier would then look like a reboot.
        if report.traffic and began > (rental.checked_in_at or 0):
            meter_traffic(rental, *report.traffic, now)
        rental.watched = report.is_alive
        rental.checked_in_at = now
        rental.save()
        Node.objects.filter(rental=rental).update(ssh=line)
