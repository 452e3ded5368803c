"""Finds the offers that meet a run's settings, and ranks them by speed for all that they will cost."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Container, Sequence
from statistics import median
from typing import Any

from scheduler_app.backends.cloud.provider import NoOffers, Offer, QuotaExceeded
from scheduler_app.backends.cloud.torch_builds import ANY_TORCH, TorchNeeds
from scheduler_app.backends.cloud.vast.client import NO_QUOTA, Client
from scheduler_app.backends.cloud.vast.gpu_names import listed_names
from scheduler_app.backends.cloud.vast.rows import HOURS_IN_MONTH, OfferRow
from scheduler_app.errors import suggestion
from scheduler_app.spec.settings import Settings

logger = logging.getLogger(__name__)

CACHE_SECONDS = 60.0
LIMIT = 256
BID_MARGIN = 1.1  # the least bid is outbid by the next one
LEAST_DURATION = 86400
OLDEST_GPU = 700  # compute capability 7.0, the oldest in the default image's torch
OLDEST_FOR_BF16 = 800  # Older ones emulate it, more slowly than they do fp32.
FILTERS = (
    "max_price",
    "gpu_type",
    "gpu_memory",
    "precision",
    "country",
    "min_reliability",
    "min_bandwidth",
    "min_cuda",
    "disk",
    "torch",
)

_cache: dict[str, tuple[float, list[OfferRow]]] = {}
_quota_ends: dict[str, float] = {}


async def find_offers(
    client: Client,
    wanted: Settings,
    torch: TorchNeeds,
    at_least: int,
    avoid: Container[int | None],
    taken: Container[int | None],
) -> list[Offer]:
    async def search(query: dict[str, Any]) -> list[OfferRow]:
        rows = await _search(client, query)
        return [row for row in rows if row.machine_id not in avoid and row.id not in taken]

    # The service's filters are checked again, because what it ignored would be paid for.
    rows = await search(query_for(wanted, torch))
    matching = [price(row, wanted, rows) for row in rows if not _failed(row, wanted, torch)]
    logger.debug("%s offers match, and %s are needed.", len(matching), at_least)
    if len(matching) < at_least:
        problem = (
            f"Only {len(matching)} of {at_least} machines are on offer." if matching else "No offer matches."
        )
        try:
            setting, advice = await _what_to_loosen(search, wanted, torch, len(matching), at_least)
        except QuotaExceeded:
            setting, advice = "max_price", "Raise max-price or loosen another filter."
        raise NoOffers(f"{problem} {advice}", setting)
    matching.sort(key=lambda offer: (offer.all_in, -offer.reliability))
    return matching if wanted.gpus == 0 else sorted(matching, key=lambda offer: -offer.speed_per_dollar)


def price(offer: OfferRow, wanted: Settings, others: Sequence[OfferRow] = ()) -> Offer:
    disk = wanted.disk * offer.storage_cost / HOURS_IN_MONTH
    hourly, bid = offer.dph_total, None
    if wanted.interruptible:
        least = max(offer.min_bid or offer.dph_total - disk, 0.001)
        most = (wanted.max_price or math.inf) - disk
        bid = max(least, math.floor(min(least * BID_MARGIN, most) * 1e4) / 1e4)
        hourly = bid + disk
    return Offer(
        id=offer.id,
        machine_id=offer.machine_id,
        gpu_name=offer.gpu_name,
        gpu_count=offer.num_gpus,
        capability=(offer.compute_cap or 0) / 100,
        speed=offer.dlperf or _guess_speed(offer, others),
        speed_is_guessed=not offer.dlperf,
        gpu_memory=offer.gpu_ram / 1024,
        cuda=offer.cuda_max_good,
        country=offer.country,
        reliability=offer.reliability,
        down_speed=offer.inet_down,
        up_speed=offer.inet_up,
        down_price=offer.inet_down_cost,
        up_price=offer.inet_up_cost,
        hourly=hourly,
        disk_hourly=disk,
        all_in=hourly,
        bid=bid,
        cores=offer.cpu_cores_effective,
        memory=offer.cpu_ram and offer.cpu_ram / 1024,
        host_id=offer.host_id,
        place=offer.place,
    ).with_traffic(wanted.traffic)


def _guess_speed(offer: OfferRow, others: Sequence[OfferRow]) -> float:
    """As others with its GPU score. TFLOPS are on about the same scale, but undersell tensor cores."""
    alike = [other.dlperf for other in others if other.dlperf and other.gpu_name == offer.gpu_name]
    return median(alike) if alike else offer.total_flops or 0.0


def gpu_names(wanted: Settings) -> list[str]:
    written = filter(str.strip, (wanted.gpu_type or "").split(","))
    return list(dict.fromkeys(name for typed in written for name in listed_names(typed)))


def query_for(wanted: Settings, torch: TorchNeeds = ANY_TORCH) -> dict[str, Any]:
    oldest = max(OLDEST_FOR_BF16 if _needs_bf16(wanted) else OLDEST_GPU, round(torch.oldest_gpu * 100))
    newest = {"lte": round(torch.newest_gpu * 100)} if torch.newest_gpu < math.inf else {}
    filters = {
        "gpu_name": {"in": gpu_names(wanted)} if wanted.gpu_type else None,
        "gpu_ram": {"gte": _megabytes(wanted.gpu_memory)} if wanted.gpu_memory else None,
        "dph_total": {"lte": wanted.max_price} if wanted.max_price else None,
        "geolocation": {"in": wanted.country.split(",")} if wanted.country else None,
        "cpu_cores_effective": {"gte": wanted.cpus * wanted.workers_per_machine} if wanted.cpus else None,
        "cpu_ram": {"gte": wanted.mem * 1024 * wanted.workers_per_machine} if wanted.mem else None,
        "compute_cap": {"gte": oldest} | newest,
        "reliability": {"gte": wanted.min_reliability},
        "inet_up": {"gte": wanted.min_bandwidth},
        "inet_down": {"gte": wanted.min_bandwidth},
        "cuda_max_good": {"gte": max(wanted.min_cuda, torch.least_cuda)},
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
        # The service cuts the list short, so its order decides which offers are seen at all.
        "order": [["dph_total", "asc"] if wanted.gpus == 0 else ["dlperf_per_dphtotal", "desc"]],
        "limit": LIMIT,
    }


def _megabytes(gigabytes: float) -> float:
    return gigabytes * 1000  # not 1024: a 24 GB card reads 24564


def _failed(offer: OfferRow, wanted: Settings, torch: TorchNeeds) -> list[str]:
    """The settings that it does not meet."""
    lacks_disk = offer.disk_space < wanted.disk
    return shortfalls(price(offer, wanted), wanted, torch) + ["disk"] * lacks_disk


def shortfalls(offer: Offer, wanted: Settings, torch: TorchNeeds) -> list[str]:
    met = {
        "gpu_count": offer.gpu_count == wanted.gpus_per_machine,
        "max_price": offer.hourly <= (wanted.max_price or math.inf) + 1e-9,
        "country": not wanted.country or offer.country in wanted.country.split(","),
        "min_reliability": offer.reliability >= wanted.min_reliability,
        "min_bandwidth": min(offer.up_speed, offer.down_speed) >= wanted.min_bandwidth,
        "min_cuda": offer.cuda >= wanted.min_cuda,
        "cpus": (offer.cores or math.inf) >= (wanted.cpus or 0) * wanted.workers_per_machine,
        "mem": (offer.memory or math.inf) >= (wanted.mem or 0) * wanted.workers_per_machine,
    }
    return [name for name, holds in met.items() if not holds] + gpu_shortfalls(offer, wanted, torch)


def gpu_shortfalls(offer: Offer, wanted: Settings, torch: TorchNeeds) -> list[str]:
    met = {
        "gpu_type": not wanted.gpu_type or offer.gpu_name in gpu_names(wanted),
        "gpu_memory": offer.gpu_memory * 1024 >= _megabytes(wanted.gpu_memory or 0),
        "precision": not _needs_bf16(wanted) or offer.capability * 100 >= OLDEST_FOR_BF16,
        "torch": torch.runs_on(offer.capability, offer.cuda),
    }
    return [name for name, holds in met.items() if not holds]


def _needs_bf16(wanted: Settings) -> bool:
    return wanted.precision == "bf16" and wanted.gpus != 0


async def _search(client: Client, query: dict[str, Any]) -> list[OfferRow]:
    """Cached, as searches have a daily quota. Once that is used up, an old answer has to do."""
    name = f"{client.url} {query}"
    now = time.time()
    searched_at, offers = _cache.get(name, (-math.inf, []))
    if now - searched_at < client.clock.real(CACHE_SECONDS):
        return offers
    try:
        if now < _quota_ends.get(client.url, 0):
            raise QuotaExceeded(NO_QUOTA)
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
    search: Callable[[dict[str, Any]], Awaitable[list[OfferRow]]],
    wanted: Settings,
    torch: TorchNeeds,
    found: int,
    needed: int,
) -> tuple[str, str]:
    """Looks at the market without the filters, to find the setting that is in the way."""
    names = gpu_names(wanted)
    market = await search(_any_offer(wanted) | ({"gpu_name": {"in": names}} if names else {}))
    if market and not names and wanted.max_price:  # The best buys may all be dearer than the cheapest.
        cheapest = await search(_any_offer(wanted) | {"order": [["dph_total", "asc"]]})
        market = list({offer.id: offer for offer in market + cheapest}.values())
    if not market:
        others = await search(_any_offer(wanted)) if names else []
        if not (known := list(dict.fromkeys(other.gpu_name for other in others))):
            return "gpu_count", f"Change gpu-count: no machine with {wanted.gpus_per_machine} is free."
        hint = suggestion(names[0], known) or f" Others are {', '.join(known[:8])}."
        return (
            "gpu_type",
            f"Change gpu-type: no free machine has {wanted.gpus_per_machine} × {' or '.join(names)}.{hint}",
        )

    faults = [(offer, _failed(offer, wanted, torch)) for offer in market]
    for name in FILTERS:
        freed = sorted(price(offer, wanted).hourly for offer, failed in faults if failed == [name])
        if len(freed) >= needed - found:
            if name == "max_price":
                return name, f"Raise max-price to {math.ceil(freed[needed - found - 1] * 100) / 100:.2f}."
            if name == "torch":
                return "gpu_type", f"The others cannot run it: {torch}. Change that version, or gpu-type."
            if name == "precision":
                return name, "Those GPUs only emulate bf16. Choose a newer gpu-type, or precision fp32."
            return name, f"Loosen {_flag(name)}: {len(freed)} more would match without it."
    nearest = min((failed for _, failed in faults if failed and "torch" not in failed), key=len, default=[])
    fixes = [f"lower nodes to {found * wanted.workers_per_machine}"] if found else []
    fixes += [f"loosen {' and '.join(map(_flag, nearest))}"] if nearest else []
    fixes += [f"change torch, as {torch}"] if any("torch" in failed for _, failed in faults) else []
    fixes += ["ask for less cpus or mem"] if wanted.cpus or wanted.mem else []
    return "nodes" if found or not nearest else nearest[0], f"To go on, {' or '.join(fixes) or 'try later'}."


def _flag(name: str) -> str:
    return name.replace("_", "-")
