"""Finds the offers that meet a run's settings, cheapest first by all that they will cost."""

import math
import re
import time
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from scheduler_app.backends.cloud.vast.errors import NoOffers, QuotaExceeded
from scheduler_app.backends.cloud.vast.rows import HOURS_IN_MONTH, Offer
from scheduler_app.errors import suggestion
from scheduler_app.spec.settings import Settings

if TYPE_CHECKING:
    from scheduler_app.backends.cloud.vast.client import Client

CACHE_SECONDS = 60.0
LIMIT = 256
IMAGE_GB = 5.0  # about the default image; its download is billed as traffic
RANKING_HOURS = 2.0  # over which that download is spread
BID_MARGIN = 1.1  # the least bid is outbid by the next one
LEAST_DURATION = 86400
OLDEST_GPU = 700  # compute capability 7.0, the oldest in current builds of torch
FILTERS = (
    "max_price",
    "gpu_type",
    "gpu_memory",
    "country",
    "min_reliability",
    "min_bandwidth",
    "min_cuda",
    "disk",
)

_cache: dict[str, tuple[float, list[Offer]]] = {}
_quota_ends: dict[str, float] = {}


@dataclass(frozen=True)
class Priced:
    """An offer with its prices for one run, in USD."""

    offer: Offer
    hourly: float  # with the disk; what max-price limits
    disk_hourly: float
    bid: float | None
    all_in: float  # an hour, with the expected traffic

    @property
    def image_cost(self) -> float:
        return IMAGE_GB * self.offer.inet_down_cost


async def find_offers(
    client: "Client",
    wanted: Settings,
    *,
    at_least: int = 1,
    avoid: Container[int | None] = (),
    taken: Container[int | None] = (),
) -> list[Priced]:
    """Without the machines to `avoid` and the offers already `taken`. Raises NoOffers if too few."""

    async def search(query: dict[str, Any]) -> list[Priced]:
        offers = await _search(client, query)
        return [
            price(each, wanted) for each in offers if each.machine_id not in avoid and each.id not in taken
        ]

    # The service's filters are checked again: what it ignored would be paid for.
    matching = [each for each in await search(query_for(wanted)) if not _failed(each, wanted)]
    if len(matching) < at_least:
        problem = (
            f"Only {len(matching)} of {at_least} machines are on offer." if matching else "No offer matches."
        )
        try:
            setting, advice = await _what_to_loosen(search, wanted, len(matching), at_least)
        except QuotaExceeded:
            setting, advice = "max_price", "Raise max-price or loosen another filter."
        raise NoOffers(f"{problem} {advice}", setting)
    return sorted(matching, key=lambda each: (each.all_in, -each.offer.reliability))


def price(offer: Offer, wanted: Settings) -> Priced:
    disk = wanted.disk * offer.storage_cost / HOURS_IN_MONTH
    hourly, bid = offer.dph_total, None
    if wanted.interruptible:
        least = max(offer.min_bid or offer.dph_total - disk, 0.001)
        most = (wanted.max_price or math.inf) - disk
        bid = max(least, math.floor(min(least * BID_MARGIN, most) * 1e4) / 1e4)
        hourly = bid + disk
    traffic = wanted.traffic * (offer.inet_up_cost + offer.inet_down_cost)
    return Priced(
        offer, hourly, disk, bid, hourly + traffic + IMAGE_GB * offer.inet_down_cost / RANKING_HOURS
    )


def gpu_names(wanted: Settings) -> list[str]:
    return [_as_listed(name) for name in (wanted.gpu_type or "").split(",") if name.strip()]


def _as_listed(name: str) -> str:
    """rtx_4090, RTX4090 and 4090 are all RTX 4090. A word with capitals is taken as written."""
    name = re.sub(r"[\s_-]+", " ", name).strip()
    name = re.sub(r"^(nvidia )?(geforce )?", "", name, flags=re.I)
    name = re.sub(r"^rtx ?|^(?=[2-5]0[5-9]0)", "RTX ", name, flags=re.I)
    words = re.sub(r" ?ti\b", " Ti", name, flags=re.I).replace("tesla", "Tesla").split()
    return " ".join(word.upper() if word.islower() else word for word in words)


def query_for(wanted: Settings) -> dict[str, Any]:
    filters = {
        "gpu_name": {"in": gpu_names(wanted)} if wanted.gpu_type else None,
        "gpu_ram": {"gte": _megabytes(wanted.gpu_memory)} if wanted.gpu_memory else None,
        "dph_total": {"lte": wanted.max_price} if wanted.max_price else None,
        "geolocation": {"in": wanted.country.split(",")} if wanted.country else None,
        "cpu_cores_effective": {"gte": wanted.cpus * wanted.workers_per_machine} if wanted.cpus else None,
        "cpu_ram": {"gte": wanted.mem * 1024 * wanted.workers_per_machine} if wanted.mem else None,
        "reliability": {"gte": wanted.min_reliability},
        "inet_up": {"gte": wanted.min_bandwidth},
        "inet_down": {"gte": wanted.min_bandwidth},
        "cuda_max_good": {"gte": wanted.min_cuda},
        "disk_space": {"gte": wanted.disk},
    }
    return _any_offer(wanted) | {field: test for field, test in filters.items() if test}


def _any_offer(wanted: Settings) -> dict[str, Any]:
    return {
        "verified": {"eq": True},
        "external": {"eq": False},
        "rentable": {"eq": True},
        "rented": {"eq": False},
        "num_gpus": {"eq": wanted.gpus_per_machine},
        "compute_cap": {"gte": OLDEST_GPU},
        "direct_port_count": {"gte": 1},
        "duration": {"gte": LEAST_DURATION},
        "type": "bid" if wanted.interruptible else "on-demand",
        "allocated_storage": wanted.disk,
        "order": [["dph_total", "asc"]],
        "limit": LIMIT,
    }


def _megabytes(gigabytes: float) -> float:
    return gigabytes * 1000  # not 1024: a 24 GB card reads 24564


def _failed(priced: Priced, wanted: Settings) -> list[str]:
    """The settings that it does not meet."""
    offer = priced.offer
    met = {
        "gpu_count": offer.num_gpus == wanted.gpus_per_machine,
        "max_price": priced.hourly <= (wanted.max_price or math.inf) + 1e-9,
        "gpu_type": not wanted.gpu_type or offer.gpu_name in gpu_names(wanted),
        "gpu_memory": offer.gpu_ram >= _megabytes(wanted.gpu_memory or 0),
        "country": not wanted.country or offer.country in wanted.country.split(","),
        "min_reliability": offer.reliability >= wanted.min_reliability,
        "min_bandwidth": min(offer.inet_up, offer.inet_down) >= wanted.min_bandwidth,
        "min_cuda": offer.cuda_max_good >= wanted.min_cuda,
        "disk": offer.disk_space >= wanted.disk,
        "cpus": (offer.cpu_cores_effective or math.inf) >= (wanted.cpus or 0) * wanted.workers_per_machine,
        "mem": (offer.cpu_ram or math.inf) >= (wanted.mem or 0) * 1024 * wanted.workers_per_machine,
    }
    return [name for name, holds in met.items() if not holds]


async def _search(client: "Client", query: dict[str, Any]) -> list[Offer]:
    """Cached, as searches have a daily quota. Once that is used up, an old answer has to do."""
    name, now = f"{client.url} {query}", time.time()
    searched_at, offers = _cache.get(name, (-math.inf, []))
    if now - searched_at < CACHE_SECONDS * client.pace:
        return offers
    try:
        if now < _quota_ends.get(client.url, 0):
            raise QuotaExceeded
        offers = await client.search(query)
    except QuotaExceeded:
        _quota_ends[client.url] = (now // 86400 + 1) * 86400
        if offers:
            return offers
        raise
    _cache.pop(name, None)
    _cache[name] = now, offers
    for oldest in list(_cache)[:-64]:
        _cache.pop(oldest, None)
    return offers


async def _what_to_loosen(
    search: Callable[[dict[str, Any]], Awaitable[list[Priced]]], wanted: Settings, found: int, needed: int
) -> tuple[str, str]:
    """Looks at the market without the filters, to find the setting that is in the way."""
    names = gpu_names(wanted)
    market = await search(_any_offer(wanted) | ({"gpu_name": {"in": names}} if names else {}))
    if not market:
        others = await search(_any_offer(wanted)) if names else []
        if not (known := list(dict.fromkeys(each.offer.gpu_name for each in others))):
            return "gpu_count", f"Change gpu-count: no machine with {wanted.gpus_per_machine} is free."
        hint = suggestion(names[0], known) or f" Others are {', '.join(known[:8])}."
        return (
            "gpu_type",
            f"Change gpu-type: no free machine has {wanted.gpus_per_machine} × {' or '.join(names)}.{hint}",
        )

    faults = [(each, _failed(each, wanted)) for each in market]
    for name in FILTERS:
        freed = sorted(each.hourly for each, failed in faults if failed == [name])
        if len(freed) >= needed - found:
            if name == "max_price":
                return name, f"Raise max-price to {math.ceil(freed[needed - found - 1] * 100) / 100:.2f}."
            return name, f"Loosen {_flag(name)}: {len(freed)} more would match without it."
    nearest = min((failed for _, failed in faults if failed), key=len, default=[])
    fixes = [f"lower nodes to {found * wanted.workers_per_machine}"] if found else []
    fixes += [f"loosen {' and '.join(map(_flag, nearest))}"] if nearest else []
    fixes += ["ask for less cpus or mem"] if wanted.cpus or wanted.mem else []
    return "nodes" if found or not nearest else nearest[0], f"To go on, {' or '.join(fixes) or 'try later'}."


def _flag(name: str) -> str:
    return name.replace("_", "-")
