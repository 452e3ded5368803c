"""A run's regular logins to its machines, which reset their watchdogs and read their traffic."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from scheduler_app.backends.cloud import login
from scheduler_app.backends.cloud.rentals import RunRentals
from scheduler_app.database import db
from scheduler_app.engine.tasks import Tasks
from scheduler_app.errors import NodeError
from scheduler_app.models import Rental
from scheduler_app.models.rentals import Phase

LAST_READING_SECONDS = 3.0
logger = logging.getLogger(__name__)


class CheckIns:
    def __init__(self, rentals: RunRentals, note: Callable[..., None]) -> None:
        self.rentals = rentals
        self.provider = rentals.provider
        self.seconds = login.check_in_interval(self.provider, rentals.wanted.orphan_timeout)
        self.by_proxy: set[int] = set()
        self.needs_changed = asyncio.Event()
        self._note = note
        self._reported_unwatched: set[int] = set()
        self._last: asyncio.Task[None] | None = None

    def go_on_for(self, seconds: float) -> None:
        self._last = asyncio.create_task(self._check_in_for(seconds), name="last-check-ins")

    async def close(self) -> None:
        if self._last:
            self._last.cancel()
            await asyncio.wait([self._last])

    async def check_in(self, rental: Rental, *, by_proxy: bool = True) -> None:
        """The proxy is slow, so it is the route only for as long as the direct port fails."""
        await login.check_in(self.provider, rental, by_proxy=by_proxy)
        if rental.pk in self.by_proxy and login.is_by_proxy(self.provider, rental):
            with suppress(NodeError, TimeoutError):
                async with asyncio.timeout(self.seconds):
                    await login.check_in(self.provider, rental, by_proxy=False)
        if not login.is_by_proxy(self.provider, rental):
            if rental.pk in self.by_proxy:
                self.by_proxy.remove(rental.pk)
                self._note(f"The direct port of {rental} works again.")
        elif rental.pk not in self.by_proxy:
            self.by_proxy.add(rental.pk)
            self._note(
                f"The direct port of {rental} does not answer. Until it does, logins go through "
                f"{self.provider.name}'s proxy, which is slow.",
                warning=True,
            )

    async def keep_up(self) -> None:
        """One task for each position that the run has had."""
        tasks = Tasks[None]()

        async def follow() -> None:
            followed: set[int] = set()
            while True:
                for position in self.rentals.places.needed().keys() - followed:
                    followed.add(position)
                    tasks.start(self._keep_checking_in(position))
                self.needs_changed.clear()
                await self.needs_changed.wait()

        tasks.start(follow())
        await tasks.outcome()

    async def _keep_checking_in(self, position: int) -> None:
        has_warned = False
        while True:
            await asyncio.sleep(self.seconds)
            try:
                if rental := await db(self.rentals.at, position):
                    await self.check_in(rental)
                    await self._report_missing_watchdog(position)
                has_warned = False
            except NodeError as error:
                if rental and rental.phase == Phase.READY and not has_warned:
                    has_warned = True
                    cause = login.for_viewers(error)
                    self._note(f"A fresh login to {rental} failed. {cause} Trying again.", warning=True)

    async def _report_missing_watchdog(self, position: int) -> None:
        rental = await db(self.rentals.at, position)  # A refusal may have erased the one that was there.
        if not rental or rental.phase != Phase.READY or rental.watched:
            return
        if rental.pk not in self._reported_unwatched:
            self._reported_unwatched.add(rental.pk)
            self._note(
                f"{rental} shows no working watchdog. If this coordinator vanishes, it will go on billing.",
                warning=True,
            )

    async def _check_in_for(self, seconds: float) -> None:
        """The watch is over, but no watchdog may destroy a machine while the last checkpoint comes home."""

        async def check_in(rental: Rental) -> None:
            with suppress(NodeError, TimeoutError):
                async with asyncio.timeout(self.rentals.wanted.orphan_timeout / 2):
                    await login.check_in(self.provider, rental)

        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    await asyncio.gather(*map(check_in, await db(self.rentals.keep_for_homecoming)))
                    await asyncio.sleep(self.seconds)

    async def read_last_traffic(self, rental: Rental) -> None:
        """The run's end must be stored whatever happens here."""
        try:
            async with asyncio.timeout(LAST_READING_SECONDS):
                await login.check_in(self.provider, rental)
        except (NodeError, TimeoutError) as error:
            logger.debug("%s: its last traffic could not be read: %r", rental, error)
        except Exception:
            logger.exception("The last traffic of %s could not be charged.", rental)
