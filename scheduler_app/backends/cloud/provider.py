"""What Roundhouse needs from a company that rents out machines. Prices are USD."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol, Self

from scheduler_app.backends.cloud.torch_builds import TorchNeeds
from scheduler_app.errors import RoundhouseError
from scheduler_app.spec.settings import Settings

RENTING_BACKEND = "vast"
IMAGE_GB = 5.0  # This is about the default image, whose download is billed as traffic.
RANKING_HOURS = 2.0  # over which that download is spread

Address = tuple[str, int]
RunScript = Callable[[str], Awaitable[str]]  # runs a shell script on an instance, and gives its output


@dataclass(frozen=True)
class Clock:
    """Counts the provider's seconds. A stand-in's are shorter, so that a test need not wait for minutes."""

    pace: float = 1.0  # real seconds in one of the provider's

    def now(self) -> float:
        return time.monotonic() / self.pace

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(self.real(seconds))

    def real(self, seconds: float) -> float:
        """Converts a duration for use with bills and stored times."""
        return seconds * self.pace


@dataclass(frozen=True)
class Offer:
    """A machine that can be rented, priced for one run."""

    id: int
    machine_id: int
    gpu_name: str
    gpu_count: int
    capability: float  # such as 8.9
    speed: float  # the provider's score for all of its GPUs, which follows steps a second; 0 if unknown
    speed_is_guessed: bool
    gpu_memory: float  # GiB
    cuda: float
    country: str
    reliability: float
    down_speed: float  # megabits a second
    up_speed: float
    down_price: float  # per GB
    up_price: float
    hourly: float  # with the disk; what max-price limits
    disk_hourly: float
    all_in: float  # an hour, with the expected traffic
    bid: float | None  # None unless it is interruptible
    cores: float | None = None  # Both are None where the offer does not say.
    memory: float | None = None  # GiB
    host_id: int | None = None  # its owner
    place: str = ""  # within its country

    @classmethod
    def unknown(cls, id: int, gpu_name: str) -> Self:
        """Stands for the offer of a rental that is too old to have kept it."""
        blank: dict[str, Any] = {field.name: 0 for field in fields(cls)}
        return replace(cls(**blank), id=id, gpu_name=gpu_name, gpu_count=1, country="", place="")

    @property
    def gpus(self) -> str:
        return self.gpu_name if self.gpu_count == 1 else f"{self.gpu_count} × {self.gpu_name}"

    @property
    def speed_per_dollar(self) -> float:
        return self.speed / self.all_in if self.all_in else 0.0

    @property
    def image_cost(self) -> float:
        return IMAGE_GB * self.down_price

    def all_in_with(self, gigabytes: float) -> float:
        """Its price for an hour in which it moves so much each way."""
        return self.hourly + gigabytes * (self.up_price + self.down_price) + self.image_cost / RANKING_HOURS

    def with_traffic(self, gigabytes: float) -> Self:
        return replace(self, all_in=self.all_in_with(gigabytes))


@dataclass(frozen=True)
class Instance:
    """A machine of the account, as one listing showed it."""

    id: int
    label: str
    gpu_name: str
    hourly: float | None
    disk_hourly: float | None  # as listed now
    status: str  # Both are in the provider's own words.
    status_message: str
    loading: bool
    running: bool
    bills_gpu: bool
    has_gpu: bool  # A stand-in's instances have none, and train on the CPU.
    image_is_missing: bool
    hopeless: str | None  # why it will not run by itself, or not soon enough to be worth its disk
    user: str
    direct: Address | None
    proxy: Address | None
    row: dict[str, Any]  # what `Rental.listed` stores, and `Provider.read_instance` reads

    @property
    def status_text(self) -> str:
        return ": ".join(filter(None, [self.status, self.status_message]))


@dataclass(frozen=True)
class WatchdogReport:
    is_alive: bool  # It is running, and has the key with which to destroy its instance.
    traffic: tuple[int, int] | None  # bytes down and up since the instance booted


class Provider(Protocol):
    """Every call to the service may raise a ProviderError."""

    name: str  # as users know it
    url: str
    clock: Clock
    create_seconds: float  # Both are for each instance, by the rate limits.
    destroy_seconds: float

    def credentials(self) -> dict[str, str]:
        """The variables that would give another process this account. Raises AccountError."""

    async def account_id(self) -> str: ...

    async def check_credit(self) -> None:
        """Raises NoCredit."""

    async def find_offers(
        self,
        wanted: Settings,
        torch: TorchNeeds,
        *,
        at_least: int,
        avoid: Container[int | None],
        taken: Container[int | None],
    ) -> list[Offer]:
        """The best buy first, without the machines to `avoid` and the offers `taken`. Raises NoOffers."""

    def has_suitable_gpu(self, offer: Offer, wanted: Settings, torch: TorchNeeds) -> bool:
        """Whether its GPUs have the type, memory and precision that a run asks for, and run its torch."""

    def shortfalls(self, offer: Offer, wanted: Settings, torch: TorchNeeds) -> list[str]:
        """The names of all the settings that it does not meet, but for `disk`."""

    async def wait_until_it_can_create(self) -> None:
        """Waits out the rate limit. Unlike `create`, this may be cut short."""

    async def create(self, offer: Offer, wanted: Settings, label: str, public_key: str) -> int:
        """Returns the id of a new instance, which runs a watchdog and admits the key from its first boot.

        After Unanswered, look for `label` in a listing. Asking again could rent a second machine.
        """

    async def instances(self) -> list[Instance]:
        """Every instance of the account, or an error. Never a part of them."""

    def read_instance(self, row: dict[str, Any]) -> Instance | None:
        """None for the empty row of a rental that has never been listed."""

    async def attach_key(self, instance_id: int, public_key: str) -> None: ...

    async def destroy(self, instance_id: int) -> None:
        """Succeeds for an instance that is gone already. Only a listing confirms that it worked."""

    async def reset_watchdog(self, run_script: RunScript) -> WatchdogReport:
        """Raises NodeError, as do the next two."""

    async def begin_wait(self, run_script: RunScript, ends: float) -> WatchdogReport:
        """Has the watchdog destroy the instance at that time, and neither sooner nor later for any reset."""

    async def end_wait(self, run_script: RunScript) -> WatchdogReport:
        """A reset that also lifts the end of a wait. It fails if the watchdog has begun to act on that."""

    def watchdog_delay(self, orphan_timeout: float) -> float:
        """The most real seconds for which an instance outlives the last reset of its watchdog."""


class ProviderError(RoundhouseError):
    """The service refused a request, or could not be asked."""


class AccountError(ProviderError):
    """The key is missing, wrong or too weak. Nothing works until a person acts."""


class NoCredit(ProviderError):
    """The account may not spend more now, on any offer."""


class NoOffers(ProviderError):
    def __init__(self, message: str, setting: str) -> None:
        super().__init__(message)
        self.setting = setting  # the one to loosen


class QuotaExceeded(ProviderError):
    """No more searches are allowed for now."""


class NotFound(ProviderError):
    """The service itself says that it has no such offer or instance."""


class Unavailable(ProviderError):
    """The request had no effect, and may work later."""


class Unanswered(Unavailable):
    """The request may or may not have had its effect."""


class LeftStopped(ProviderError):
    """A create failed, and yet made an instance whose disk is billed."""

    def __init__(self, message: str, instance_id: int) -> None:
        super().__init__(message)
        self.instance_id = instance_id
