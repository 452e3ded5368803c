import time
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from scheduler_app.backends.cloud.provider import Clock, Instance, NoCredit, Offer, RunScript, WatchdogReport
from scheduler_app.backends.cloud.torch_builds import TorchNeeds
from scheduler_app.backends.cloud.vast import offers, watchdog
from scheduler_app.backends.cloud.vast.client import GAPS, NO_CREDIT, Client, account_key
from scheduler_app.backends.cloud.vast.rows import InstanceRow
from scheduler_app.spec.settings import Settings


@dataclass
class Vast:
    """vast.ai as a Provider. The key is read for each request, so that sums of money need none."""

    url: str
    clock: Clock
    name: str = "vast.ai"
    create_seconds: float = GAPS["create"]
    destroy_seconds: float = GAPS["destroy"]

    @property
    def client(self) -> Client:
        return Client(self.url, self.clock)

    def credentials(self) -> dict[str, str]:
        return {"VAST_API_KEY": account_key()[0], "VAST_URL": self.url}

    async def account_id(self) -> str:
        return await self.client.account_id()

    async def check_credit(self) -> None:
        credit = (await self.client.account()).credit
        if credit is not None and credit <= 0:
            raise NoCredit(NO_CREDIT)

    async def find_offers(
        self,
        wanted: Settings,
        torch: TorchNeeds,
        *,
        at_least: int,
        avoid: Container[int | None],
        taken: Container[int | None],
    ) -> list[Offer]:
        return await offers.find_offers(self.client, wanted, torch, at_least, avoid, taken)

    def has_suitable_gpu(self, offer: Offer, wanted: Settings, torch: TorchNeeds) -> bool:
        return not offers.gpu_shortfalls(offer, wanted, torch)

    def shortfalls(self, offer: Offer, wanted: Settings, torch: TorchNeeds) -> list[str]:
        return offers.shortfalls(offer, wanted, torch)

    async def wait_until_it_can_create(self) -> None:
        await self.client.wait_for_turn("create")

    async def create(self, offer: Offer, wanted: Settings, label: str, public_key: str) -> int:
        onstart = watchdog.start_script(self.url, wanted.orphan_timeout, public_key)
        return await self.client.create(
            offer.id, image=wanted.image, disk=wanted.disk, label=label, onstart=onstart, bid=offer.bid
        )

    async def instances(self) -> list[Instance]:
        return [row.instance() for row in await self.client.instances()]

    def read_instance(self, row: dict[str, Any]) -> Instance | None:
        return InstanceRow.model_validate(row).instance() if row else None

    async def attach_key(self, instance_id: int, public_key: str) -> None:
        await self.client.attach_key(instance_id, public_key)

    async def destroy(self, instance_id: int) -> None:
        await self.client.destroy(instance_id)

    async def reset_watchdog(self, run_script: RunScript) -> WatchdogReport:
        return watchdog.read_report(await run_script(watchdog.RESET))

    async def begin_wait(self, run_script: RunScript, ends: float) -> WatchdogReport:
        return watchdog.read_report(await run_script(watchdog.begin_wait(ends - time.time())))

    async def end_wait(self, run_script: RunScript) -> WatchdogReport:
        return watchdog.read_report(await run_script(watchdog.END_WAIT + watchdog.RESET))

    def watchdog_delay(self, orphan_timeout: float) -> float:
        return watchdog.delay(orphan_timeout)
