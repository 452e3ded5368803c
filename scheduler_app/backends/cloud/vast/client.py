"""The six calls that renting needs, within the service's rate limits."""

import asyncio
import json
import logging
import os
import re
import ssl
import threading
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx
from pydantic import ValidationError

from scheduler_app.backends.cloud.provider import (
    AccountError,
    Clock,
    LeftStopped,
    NoCredit,
    NotFound,
    ProviderError,
    QuotaExceeded,
    Unanswered,
    Unavailable,
)
from scheduler_app.backends.cloud.vast.rows import Account, InstanceRow, OfferRow
from scheduler_app.http_failures import in_words
from scheduler_app.text import decode_leniently

# A call of a kind waits so many seconds after the one before, or after the last so many in BURSTS.
GAPS = {"create": 6.0, "destroy": 3.1, "list": 1.1, "attach": 1.1, "account": 0.0, "search": 61.0}
BURSTS = {"search": 10}
CREATE_PENALTY = 13.0  # The service bars a caller for 12 s whose creates come within 4.5 s.
TRIES = 5  # of a request that was refused as too frequent
TIMEOUT = httpx.Timeout(30.0, connect=10.0)
PAGE = 25
RUNTYPE = "ssh_direc ssh_proxy"  # the official client's spelling
NO_CREDIT = "The vast.ai account has too little credit. Add some under Billing in its console."
SPEND_LIMIT = (
    "The vast.ai account is at its spend rate limit, which is very low while an account is new. "
    "Verify its e-mail address and wait a few hours for the limit to rise, or rent fewer or cheaper machines."
)
TWO_FACTOR = (
    "vast.ai wants two-factor authentication for the key in {source}. Sign in to its console with your "
    "second factor, make a new key there under Keys, and use that. `vastai tfa login` does not help, as its "
    "key could expire while machines are billing."
)
NO_QUOTA = (
    "Today's vast.ai search quota is used up. It is renewed at midnight UTC; "
    "machines that are already rented go on."
)

logger = logging.getLogger(__name__)
_accounts: dict[tuple[str, str], str] = {}
_calls: dict[tuple[str, str], deque["_Call"]] = {}
_calls_lock = threading.Lock()


@dataclass
class _Call:
    at: float  # The service counts from its arrival, so this moves on from its start to its end.


@cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()


class Client:
    def __init__(self, url: str, clock: Clock) -> None:
        """Raises AccountError without a key, so nothing is ever sent for a user who has none."""
        self.url = url
        self.clock = clock
        self._key, self._key_source = account_key()

    async def account(self) -> Account:
        try:
            return Account.model_validate(await self._call("account", "GET", "/api/v0/users/current/"))
        except ValidationError:
            raise Unavailable("vast.ai did not say whose account this is.") from None

    async def account_id(self) -> str:
        if (self.url, self._key) not in _accounts:
            _accounts[self.url, self._key] = str((await self.account()).id)
        return _accounts[self.url, self._key]

    async def search(self, query: dict[str, Any]) -> list[OfferRow]:
        rows = (await self._call("search", "POST", "/api/v0/bundles/", json=query)).get("offers")
        if not isinstance(rows, list):
            raise Unavailable("vast.ai answered a search without a list of offers.")
        offers = []
        for row in rows:
            with suppress(ValidationError):  # An offer whose cost is not known is not worth renting.
                offers.append(OfferRow.model_validate(row))
        return offers

    async def create(
        self, offer_id: int, *, image: str, disk: float, label: str, onstart: str, bid: float | None
    ) -> int:
        """The new instance's id. After Unanswered, look for `label` in a listing: never ask again."""
        body = {"client_id": "me", "image": image, "disk": disk, "label": label, "onstart": onstart}
        terms: dict[str, Any] = {"env": {}, "runtype": RUNTYPE, "price": bid, "cancel_unavail": True}
        reply = await self._call("create", "PUT", f"/api/v0/asks/{offer_id}/", json=body | terms)
        if not isinstance(instance_id := reply.get("new_contract"), int):
            raise Unanswered("vast.ai did not say which instance it made.")
        return instance_id

    async def instances(self) -> list[InstanceRow]:
        """Every instance of the account, or an error. Never a part of them."""
        found: dict[int, InstanceRow] = {}
        query = {"select_filters": "{}", "order_by": json.dumps([{"col": "id", "dir": "asc"}]), "limit": PAGE}
        totals = []
        tokens = set()
        while True:
            page = await self._call("list", "GET", "/api/v1/instances/", params=query)
            try:
                if not isinstance(rows := page["instances"], list):
                    raise TypeError
                found |= {instance.id: instance for instance in map(InstanceRow.model_validate, rows)}
                totals.append(int(page.get("total_instances") or 0))
                token = page.get("next_token")
            except (KeyError, TypeError, ValueError):
                raise Unavailable("vast.ai's list of instances could not be read.") from None
            if not token or token in tokens:
                break
            tokens.add(token)
            query["after_token"] = token
        if token or len(found) < min(totals):
            raise Unavailable(f"vast.ai listed only {len(found)} of {min(totals)} instances.")
        return list(found.values())

    async def attach_key(self, instance_id: int, public_key: str) -> None:
        await self._call(
            "attach", "POST", f"/api/v0/instances/{instance_id}/ssh/", json={"ssh_key": public_key}
        )

    async def destroy(self, instance_id: int) -> None:
        """Only a listing confirms it."""
        with suppress(NotFound):
            await self._call("destroy", "DELETE", f"/api/v0/instances/{instance_id}/", json={})

    async def _call(self, kind: str, method: str, path: str, **request: Any) -> dict[str, Any]:
        for attempt in range(TRIES):
            async with self._within_rate_limit(kind):
                response = await self._send(method, path, request)
            logger.debug("%s %s: HTTP %s", method, path, response.status_code)
            body = self._body(response)
            if response.status_code != 429:
                break
            if body.get("error") == "search_quota_exceeded":
                raise QuotaExceeded(NO_QUOTA)
            if attempt < TRIES - 1:
                penalty = CREATE_PENALTY if kind == "create" else 0
                await self.clock.sleep(max(penalty, self._pause(response, attempt)))
        if response.is_success and body and body.get("success") is not False:
            return body
        raise self._explain(response.status_code, body)

    async def wait_for_turn(self, kind: str) -> None:
        """Until the rate limit allows such a call."""
        while (wait := self._seconds_until_turn(kind)) > 0:
            await asyncio.sleep(wait)

    def _seconds_until_turn(self, kind: str) -> float:
        calls = _calls.setdefault((self.url, kind), deque(maxlen=BURSTS.get(kind, 1)))
        if len(calls) != calls.maxlen:
            return 0.0
        return calls[0].at + self.clock.real(GAPS[kind]) - time.monotonic()

    @asynccontextmanager
    async def _within_rate_limit(self, kind: str) -> AsyncIterator[None]:
        while True:
            await self.wait_for_turn(kind)
            with _calls_lock:
                if self._seconds_until_turn(kind) <= 0:
                    _calls[self.url, kind].append(call := _Call(time.monotonic()))
                    break
        try:
            yield
        finally:
            call.at = time.monotonic()

    def _pause(self, response: httpx.Response, attempt: int) -> float:
        asked = response.headers.get("Retry-After", "")
        return min(int(asked), 60) if asked.isdecimal() else 2 ** (attempt + 1)

    async def _send(self, method: str, path: str, request: dict[str, Any]) -> httpx.Response:
        try:
            async with httpx.AsyncClient(
                headers={"Authorization": f"Bearer {self._key}", "User-Agent": "roundhouse"},
                timeout=TIMEOUT,
                verify=await asyncio.to_thread(_certificates),
                trust_env=urlsplit(self.url).scheme == "https",  # a proxy could read the key otherwise
            ) as http:
                return await http.request(method, self.url + path, **request)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, ValueError):
            raise AccountError(f"VAST_URL is {self.url}, which is not an http or https address.") from None
        except httpx.HTTPError as error:
            cause = in_words(error)
            if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                raise Unavailable(f"Cannot reach vast.ai at {self.url}: {cause}.") from None
            raise Unanswered(f"vast.ai did not answer: {cause}.") from None

    def _body(self, response: httpx.Response) -> dict[str, Any]:
        try:
            body = json.loads(self._masked(response.text))
        except ValueError:
            return {}
        return body if isinstance(body, dict) else {}

    def _masked(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= 16 else text

    def _explain(self, status: int, body: dict[str, Any]) -> ProviderError:
        code = str(body.get("error") or "")
        text = " ".join(str(body.get("msg") or body.get("message") or body.get("detail") or code).split())[
            :300
        ]
        said = f"{text.rstrip('.')} (HTTP {status})" if text else f"HTTP {status}"
        if isinstance(body.get("new_contract"), int):
            return LeftStopped(f"vast.ai could not start it: {said}", body["new_contract"])
        if "spend_rate_limit" in code + text:  # Its status is not documented, and may be 403.
            return NoCredit(SPEND_LIMIT)
        if re.search(r"two.factor|session expired", text, re.IGNORECASE):
            return AccountError(TWO_FACTOR.format(source=self._key_source))
        if status in (401, 403) or code == "auth_error":
            return AccountError(
                f"vast.ai refused the key in {self._key_source}: {said}. Check it under Keys in vast.ai's "
                "console; a scoped key needs misc, user_read, instance_read and instance_write."
            )
        if code == "insufficient_credit":
            return NoCredit(NO_CREDIT)
        # A bare 404 proves nothing: a bad key gives one too.
        if code == "not_found" or any(name in code + text for name in ("no_such_ask", "no_such_instance")):
            return NotFound(f"vast.ai no longer has it: {said}.")
        if status == 429:
            return Unavailable("vast.ai says that requests are too frequent.")
        if status >= 500 or status == 408 or (status < 300 and not body):
            return Unanswered(f"vast.ai failed: {said}.")
        return ProviderError(f"vast.ai refused the request: {said}.")


def account_key() -> tuple[str, str]:
    """The key and where it was found, looked for where the official client keeps it."""
    key, source = _find_key()
    if not re.fullmatch(r"[!-~]+", key):
        raise AccountError(f"The vast.ai key in {source} is not one word of plain characters. Copy it again.")
    return key, source


def _find_key() -> tuple[str, str]:
    if key := os.environ.get("VAST_API_KEY", "").strip():
        return key, "VAST_API_KEY"
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    for path in (config / "vastai" / "vast_api_key", Path.home() / ".vast_api_key"):
        with suppress(OSError):
            if key := decode_leniently(path.read_bytes()).strip():
                return key, str(path)
    raise AccountError(
        "There is no vast.ai key. Make one under Keys in vast.ai's console, then export it as VAST_API_KEY "
        "or save it in ~/.config/vastai/vast_api_key. To rehearse without one, run the `standin` command."
    )
