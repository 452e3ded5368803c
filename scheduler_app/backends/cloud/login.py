"""A fresh login to a rented machine: it proves the key, feeds the watchdog and reads the traffic."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

from django.conf import settings
from django.db import transaction
from filelock import FileLock

from scheduler_app.actions.inventory import ssh_machine
from scheduler_app.actions.renting import paced, vast_client
from scheduler_app.backends.cloud.money import meter_traffic
from scheduler_app.backends.cloud.vast import aboard
from scheduler_app.backends.cloud.vast.errors import VastError
from scheduler_app.backends.cloud.vast.rows import Address, Instance
from scheduler_app.backends.ssh.keys import write_key
from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.backends.ssh.login import KeyRefused
from scheduler_app.database import db
from scheduler_app.errors import NodeError
from scheduler_app.models import Node, Rental


async def visit(rental: Rental, addresses: list[Address]) -> None:
    """Tries each address, and makes the one that works its node's. Raises NodeError."""
    failure = NodeError("vast.ai lists no SSH address for it.")
    for address in addresses:
        assert rental.node
        line = await asyncio.to_thread(_line, rental, address)
        began = time.time()
        try:
            output = await ssh_machine(rental.node, line).run_script(aboard.FEED)
        except KeyRefused:
            await attach_key(rental)  # the service has been seen to wipe keys after some hours
            raise KeyRefused("It refuses the SSH key that vast.ai was asked to attach.") from None
        except NodeError as error:
            failure = error
            continue
        if (counters := aboard.said(output)) is None:
            raise NodeError(f"Its watchdog cannot be fed: {output.strip()[-200:]}")
        rental.node.ssh = str(line)
        await db(
            _record, rental.pk, str(line), aboard.traffic(counters), began, watched=aboard.WATCHED in output
        )
        return
    raise failure


async def feed(rental: Rental) -> None:
    """By the address that last worked, first. Raises NodeError."""
    if rental.node and rental.listed and (listed := Instance.model_validate(rental.listed)).running:
        last = SshLine.parse(rental.node.ssh) if rental.node.ssh else SshLine("")
        addresses = filter(None, (listed.direct, listed.proxy))
        await visit(rental, sorted(addresses, key=lambda address: address != (last.host, last.port)))


def feeding_interval(orphan_timeout: float) -> float:
    return min(paced(30), orphan_timeout / 5)


async def attach_key(rental: Rental) -> None:
    """A failure shows as a refused login, which asks again."""
    public = await asyncio.to_thread(lambda: Path(f"{_own_key()}.pub").read_text().strip())
    if rental.instance_id:
        with suppress(VastError):
            await vast_client().attach_key(rental.instance_id, public)


def _own_key() -> Path:
    path = Path(settings.ROUNDHOUSE_HOME, "rentals-key")
    with FileLock(path.with_name("generate.lock")):
        if not (path.exists() and Path(f"{path}.pub").exists()):
            write_key(path)
    return path


def _line(rental: Rental, address: Address) -> SshLine:
    """Nothing of the user's own SSH set-up is shown to a stranger's machine."""
    host, port = address
    options = ("IdentityAgent=none", f"HostKeyAlias=vast-{rental.instance_id}")
    user = rental.listed.get("ssh_user") or "root"
    return SshLine(host, user, port, keys=(str(_own_key()),), config="none", options=options)


@transaction.atomic
def _record(
    rental_id: int, line: str, counters: tuple[int, int] | None, began: float, *, watched: bool
) -> None:
    rental, now = Rental.objects.select_for_update().get(pk=rental_id), time.time()
    # Of two visits at once the later reading may be stored first, and the earlier would look like a reboot.
    if counters and began > (rental.fed_at or 0):
        meter_traffic(rental, *counters, now)
    rental.watched = watched
    rental.fed_at = now
    rental.save()
    Node.objects.filter(rental=rental).update(ssh=line)
