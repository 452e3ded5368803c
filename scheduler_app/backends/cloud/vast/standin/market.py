"""Made-up offers, and the search over them."""

import operator
from collections.abc import Callable
from typing import Any

ROW_CAP = 64
# The name as vast.ai spells it, MB, compute capability, USD an hour, DLPerf and fp32 TFLOPS.
GPUS = (
    ("RTX 3060", 12288, 860, 0.06, 12.0, 12.7),
    ("RTX 3090", 24576, 860, 0.16, 44.0, 35.6),
    ("RTX 4090", 24564, 890, 0.28, 97.0, 82.6),
    ("RTX 5090", 32607, 1200, 0.42, 130.0, 104.8),
    ("A100 SXM4", 81920, 800, 0.85, 120.0, 19.5),
    ("H100 SXM", 81559, 900, 1.60, 330.0, 67.0),
    ("A100 PCIE", 40960, 800, 0.60, 95.0, 19.5),
    ("H100 PCIE", 81559, 900, 1.50, 240.0, 51.0),
    ("A10", 23028, 860, 0.34, 30.0, 31.2),
    ("RTX A6000", 49140, 860, 0.40, 50.0, 38.7),
    ("RTX 6000Ada", 49140, 890, 0.55, 110.0, 91.1),
    ("Tesla V100", 16384, 700, 0.13, 26.0, 15.7),
    ("Tesla T4", 15360, 750, 0.12, 8.0, 8.1),
)
DRIVERS = {12.4: "550.144.03", 12.8: "570.133.20", 13.0: "580.65.06"}  # by the newest CUDA that they run
PLACES = ("Washington, US", "Quebec, CA", "Sweden, SE", ", US", "Taiwan, TW", None, "Poland, PL")
OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": operator.eq,
    "neq": operator.ne,
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
    "in": lambda value, among: value in among,
    "notin": lambda value, among: value not in among,
}


def make_offers(price_factor: float = 1.0) -> dict[int, dict[str, Any]]:
    offers = {}
    for model, (name, memory, capability, hourly, score, teraflops) in enumerate(GPUS):
        for host in range(16):
            number = model * 16 + host
            count = 1 if host < 12 else 2
            base = round(hourly * count * (1 + host * 0.03) * price_factor, 4)
            cuda = {7: 12.4, 4: 13.0, 8: 13.0, 14: 13.0}.get(host, 12.8)
            offers[7000 + number] = {
                "id": 7000 + number,
                "machine_id": 300 + number,
                "host_id": 40 + host,
                "gpu_name": name,
                "num_gpus": count,
                "gpu_ram": memory,
                "gpu_total_ram": memory * count,
                "compute_cap": capability,
                "cuda_max_good": cuda,
                "driver_version": DRIVERS[cuda],
                "dlperf": None if host == 11 else score * count,
                "total_flops": teraflops * count,
                "cpu_cores": 32,
                "cpu_cores_effective": 8.0 * count,
                "cpu_ram": 64000,
                "disk_space": 200.0,
                "dph_base": base,
                "min_bid": round(base * 0.55, 4),
                "storage_cost": 0.15 * price_factor,
                "inet_up": 60.0 if host == 9 else 400.0 + 50 * host,
                "inet_down": 500.0 + 60 * host,
                # The lowest hourly price comes with the dearest traffic.
                "inet_up_cost": 0.02 if host == 0 else 0.002,
                "inet_down_cost": 0.02 if host == 0 else 0.002,
                **dict.fromkeys(("reliability", "reliability2"), 0.93 if host == 5 else 0.998 - host / 1000),
                "direct_port_count": 12,
                "duration": 30 * 86400.0,
                "geolocation": PLACES[number % len(PLACES)],
                "verification": "verified",
                "hosting_type": 0,
                "external": False,
                "rentable": True,
                "rented": False,
                "score": 100.0 - host,
            }
    return offers


def disk_hourly(offer: dict[str, Any], gigabytes: float) -> float:
    return float(gigabytes * offer["storage_cost"] / 720)


def search(offers: list[dict[str, Any]], body: dict[str, Any]) -> list[dict[str, Any]]:
    """Raises KeyError, TypeError or ValueError for a bad body."""
    filters = dict(body)
    price = {"on-demand": "dph_base", "ondemand": "dph_base", "reserved": "dph_base", "bid": "min_bid"}[
        filters.pop("type", "on-demand")
    ]
    storage = float(filters.pop("allocated_storage", 8))
    limit = int(filters.pop("limit", ROW_CAP))
    order = filters.pop("order", [])
    rows = [offer | {"dph_total": offer[price] + disk_hourly(offer, storage)} for offer in offers]
    rows = [row | {"dlperf_per_dphtotal": (row["dlperf"] or 0) / row["dph_total"]} for row in rows]
    rows = [row for row in rows if matches(_searchable(row), filters)]
    for field, direction in reversed(order):
        rows.sort(key=operator.itemgetter(field), reverse=direction == "desc")
    return rows[: min(limit, ROW_CAP)]


def matches(row: dict[str, Any], filters: dict[str, Any]) -> bool:
    return all(
        OPERATORS[name](row[field], _like(row[field], given))
        for field, tests in filters.items()
        for name, given in dict(tests).items()
    )


def _searchable(row: dict[str, Any]) -> dict[str, Any]:
    return row | {
        "verified": row["verification"] == "verified",
        "datacenter": row["hosting_type"] == 1,
        "geolocation": (row["geolocation"] or "")[-2:],
    }


def _like(value: Any, given: Any) -> Any:
    """The official client sends most numbers as text."""
    if isinstance(given, list):
        return [_like(value, choice) for choice in given]
    return float(given) if type(value) in (int, float) else given
