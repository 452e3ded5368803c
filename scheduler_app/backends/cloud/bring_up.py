"""From a rental to a machine that is known to work, or to the reason why it never will."""

import asyncio
import time
from collections.abc import Callable

from scheduler_app.actions import inventory
from scheduler_app.actions.renting import paced
from scheduler_app.backends.cloud.login import attach_key, visit
from scheduler_app.backends.cloud.rentals import Ledger
from scheduler_app.backends.cloud.vast import aboard
from scheduler_app.backends.cloud.vast.rows import Instance
from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.database import db
from scheduler_app.errors import NodeError
from scheduler_app.models import Node, Rental
from scheduler_app.models.rentals import WANTED

BOOT_SHARE = 2 / 3  # of setup-timeout: by default the 40 minutes that vast.ai's own tests allow
LOGIN_SECONDS = 300.0
DIRECT_SECONDS = 30.0  # the direct port may be listed late, and is much faster than the proxy
RETRY_SECONDS = 5.0
GPU_CHECK_SECONDS = 180.0


class Unfit(Exception):
    """Its text completes "… is given up: "."""


async def bring_up(ledger: Ledger, rental: Rental, status: Callable[[str], None]) -> Node:
    """Follows the record, which the fleet's watch keeps up to date. Raises Unfit."""
    boot_seconds = ledger.wanted.setup_timeout * BOOT_SHARE
    boot_ends = (time.time() if rental.fed_at else rental.asked_at) + boot_seconds
    running_since: float | None = None
    attached = bool(rental.fed_at)
    while True:
        rental = await db(ledger.get, rental)
        if rental.phase not in WANTED or not rental.node:
            raise Unfit(rental.reason)
        if rental.instance_id and not attached:
            attached = True
            await attach_key(rental)
        listed = Instance.model_validate(rental.listed) if rental.listed else None
        if listed and listed.running:
            running_since = running_since or time.monotonic()
            status(f"{rental}: logging in")
            if await _log_in(rental, listed, waited=time.monotonic() - running_since):
                return rental.node
        elif listed and rental.metered_at > boot_ends:
            raise Unfit(f"it did not boot within {boot_seconds:g} s ({rental.status_text})")
        else:
            status(f"{rental}: {rental.problem or rental.status_text or 'waiting for vast.ai to list it'}")
        await asyncio.sleep(paced(RETRY_SECONDS))


async def _log_in(rental: Rental, listed: Instance, *, waited: float) -> bool:
    assert rental.node
    proxy = listed.proxy if waited > paced(DIRECT_SECONDS) else None
    try:
        await visit(rental, list(filter(None, (listed.direct, proxy))))
        if not rental.node.facts:
            await inventory.check(rental.node)
            if rental.node.problem:
                raise NodeError(rental.node.problem)
    except NodeError as error:
        # While the service cannot be reached either, the fault is probably at this end.
        if waited > paced(LOGIN_SECONDS) and not rental.problem:
            raise Unfit(f"no login worked for {paced(LOGIN_SECONDS):g} s. {str(error).rstrip('.')}") from None
        return False
    return True


async def check_gpu(node: Node, index: int) -> None:
    """Raises Unfit, or NodeError if the check could not be run."""
    machine = inventory.ssh_machine(node, SshLine.parse(node.ssh))
    output = await machine.run_script(aboard.gpu_check(node.facts["python_path"], index), GPU_CHECK_SECONDS)
    if (verdict := aboard.said(output)) != aboard.WORKS:
        raise Unfit(f"its GPU does not work ({(verdict or output.strip())[-300:]})")
