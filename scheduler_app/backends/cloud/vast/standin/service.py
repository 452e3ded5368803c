"""What the stand-in answers, with the quirks that the real service is reported to have."""

import itertools
import json
import secrets
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scheduler_app.backends.cloud.vast.standin import market
from scheduler_app.backends.cloud.vast.standin.faults import Fault, Faults
from scheduler_app.backends.cloud.vast.standin.instance import Instance

PAGE = 25
FILTERABLE = {"id", "label", "actual_status"}
INSTANCE_FAULTS = list(Fault)[list(Fault).index(Fault.NEVER_BOOTS) : list(Fault).index(Fault.DESTROY_FAILS)]


@dataclass(frozen=True)
class Reply:
    body: dict[str, Any] | str | None  # None drops the connection
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


def refusal(status: int, code: str, message: str, **more: Any) -> Reply:
    return Reply({"success": False, "error": code, "msg": message, **more}, status)


class Service:
    def __init__(self, folder: Path, *, pace: float, boot_seconds: float, price_factor: float) -> None:
        self.key = secrets.token_hex(32)
        self.account_id = secrets.randbelow(10**9)
        self.credit = 100.0
        self.faults = Faults()
        self.offers = market.make_offers(price_factor)
        self.history: list[Instance] = []  # destroyed ones too
        self.pace = pace
        self.boot_seconds = boot_seconds
        self._folder = folder
        self._ids = itertools.count(28_000_001)
        self._market_lock = threading.Lock()

    @property
    def instances(self) -> list[Instance]:
        return [instance for instance in self.history if not instance.destroyed_by]

    def spent(self) -> float:
        return sum(sum(instance.charges().values()) for instance in self.history)

    def rent_by_hand(self, label: str | None) -> Instance:
        """A free, stopped instance, as if made in the console."""
        offer = next(iter(self.offers.values())) | {"id": 0, "dph_base": 0.0, "storage_cost": 0.0}
        instance = self._make(offer, {"image": "ubuntu", "label": label}, set())
        instance.stop()
        return instance

    def run_out_of_credit(self) -> None:
        self.credit = 0.0
        for instance in self.instances:
            instance.stop()

    def account(self, _: Any) -> Reply:
        credit = max(0.0, self.credit - self.spent())
        return Reply({"id": self.account_id, "username": "stand-in", "credit": credit, "api_key": self.key})

    def gpu_names(self, _: Any) -> Reply:
        return Reply({"gpu_names": [name for name, *_ in market.GPUS]})

    def search(self, body: dict[str, Any]) -> Reply:
        if self.faults.strikes(Fault.SEARCH_QUOTA):
            reset = {"X-RateLimit-Reset": str((int(time.time()) // 86400 + 1) * 86400)}
            return Reply({"error": "search_quota_exceeded", "msg": "Daily search quota exceeded"}, 429, reset)
        return Reply({"offers": market.search(self._free_offers(), body)})

    def create(self, body: dict[str, Any], offer_id: int) -> Reply:
        strikes = self.faults.strikes
        if strikes(Fault.CREATE_LOST):
            return Reply(None)
        if refused := self._refuse_create(body):
            return refused
        with self._market_lock:
            gone = f"error 404/3603: no_such_ask Instance type by id {offer_id} is not available."
            offer = next((offer for offer in self._free_offers() if offer["id"] == offer_id), None)
            for fault, reply in (
                (Fault.OFFER_GONE, refusal(400, "invalid_args", gone, ask_id=offer_id)),
                (Fault.OFFER_GONE_404, refusal(404, "invalid_args", gone, ask_id=offer_id)),
                (Fault.OFFER_GONE_410, refusal(410, "no_such_ask", "Offer no longer available")),
            ):
                if offer is None or strikes(fault):
                    return reply
            assert offer
            instance = self._make(offer, body, set(filter(strikes, INSTANCE_FAULTS)))
        if body.get("price") and (body["price"] < offer["min_bid"] or strikes(Fault.BID_TOO_LOW)):
            instance.stop()
            return Reply({"success": False, "new_contract": instance.id})
        if self.boot_seconds:
            instance.later(self.boot_seconds, instance.boot)
        else:
            instance.boot()
        if strikes(Fault.CREATE_REPLY_LOST):
            return Reply(None)
        if strikes(Fault.CREATE_502):
            return Reply("<html><h1>502 Bad Gateway</h1></html>", 502)
        return Reply({"success": True, "new_contract": instance.id, "instance_api_key": instance.key})

    def retired_list(self, _: Any) -> Reply:
        return refusal(410, "deprecated_endpoint", "Use /api/v1/instances/")

    def list_filters(self, _: Any) -> Reply:
        return Reply({"filters": []})

    def listing(self, query: dict[str, str]) -> Reply:
        if self.faults.strikes(Fault.LIST_FAILS):
            return Reply("<html><h1>503 Service Unavailable</h1></html>", 503)
        filters = json.loads(query.get("select_filters", "{}"))
        if filters.keys() - FILTERABLE:
            return refusal(400, "invalid_args", "That field cannot be filtered")
        rows = [
            row
            for instance in self.instances
            if instance.listed and market.matches(row := instance.row(), filters)
        ]
        rest = [row for row in rows if row["id"] > int(query.get("after_token", "0"), 16)]
        page = rest[: min(int(query.get("limit", PAGE)), PAGE)]
        token = f"{page[-1]['id']:x}" if len(page) < len(rest) else None
        if page and self.faults.strikes(Fault.LIST_PARTIAL):
            page = page[:-1]
            token = None
        counts = {"instances_found": len(page), "total_instances": len(rows)}
        labels = Counter(row["label"] or "" for row in rows)
        return Reply(
            {"success": True, "instances": page, **counts, "label_counts": labels, "next_token": token}
        )

    def charges(self, _: Any) -> Reply:
        return Reply(
            {"results": [{"instance_id": instance.id, **instance.charges()} for instance in self.history]}
        )

    def show(self, _: Any, instance_id: int) -> Reply:
        instance = self.find(instance_id)
        return Reply({"instances": instance and instance.row()})

    def attach(self, body: dict[str, Any], instance: Instance) -> Reply:
        if self.faults.strikes(Fault.ATTACH_FAILS):
            return refusal(400, "invalid_args", "Error adding SSH key to instance")
        instance.attach(body["ssh_key"].strip())
        return Reply({"success": True, "msg": "SSH key added to instance."})

    def manage(self, body: dict[str, Any], instance: Instance) -> Reply:
        if body["state"] == "running" and instance.status == "exited":
            return Reply(
                {"success": False, "msg": "Required resources are unavailable, state change queued."}
            )
        {"running": instance.boot, "stopped": instance.stop}[body["state"]]()
        return Reply({"success": True})

    def bid(self, body: dict[str, Any], instance: Instance) -> Reply:
        instance.charges()
        instance.gpu_hourly = float(body["price"])
        return Reply({"success": True})

    def destroy(self, instance: Instance, by: str) -> Reply:
        if self.faults.strikes(Fault.DESTROY_FAILS):
            return Reply({"message": "Internal error"}, 500)
        if not self.faults.strikes(Fault.DESTROY_IGNORED):
            instance.destroy(by)
        return Reply({"success": True})

    def find(self, instance_id: int) -> Instance | None:
        return next((instance for instance in self.instances if instance.id == instance_id), None)

    def _free_offers(self) -> list[dict[str, Any]]:
        taken = {instance.offer["id"] for instance in self.instances}
        return [offer for offer in self.offers.values() if offer["id"] not in taken]

    def _refuse_create(self, body: dict[str, Any]) -> Reply | None:
        if self.credit <= self.spent() or self.faults.strikes(Fault.NO_CREDIT):
            return refusal(400, "insufficient_credit", "Your account lacks credit; see the billing page.")
        if self.faults.strikes(Fault.SPEND_LIMIT):
            return refusal(400, "spend_rate_limit", "Spend rate limit reached")
        if body.get("price") is not None and not 0.001 <= body["price"] <= 128:
            return refusal(400, "invalid_price", "price must be between 0.001 and 128")
        valid = (
            body.get("image")
            and body.get("disk", 8) >= 8
            and len(body.get("label") or "") <= 256
            and len(body.get("onstart") or "") < 4048
            and isinstance(body.get("env", {}), dict)
        )
        if not valid or self.faults.strikes(Fault.BAD_INPUT):
            return refusal(400, "invalid_args", "Invalid arguments")
        return None

    def _make(self, offer: dict[str, Any], request: dict[str, Any], faults: set[Fault]) -> Instance:
        id = next(self._ids)
        self.history.append(
            instance := Instance(id, offer, request, faults, self._folder / str(id), self.pace)
        )
        return instance
