"""The stand-in's routes, keys and rate limits."""

import json
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

from scheduler_app.backends.cloud.vast.standin.faults import Fault
from scheduler_app.backends.cloud.vast.standin.service import Reply, Service, refusal
from scheduler_app.backends.ssh.loopback import find_sshd

ROUTES = {
    r"GET /api/v0/users/current/?": "account",
    r"GET /api/v0/gpu_names/unique/": "gpu_names",
    r"GET /api/v0/charges/": "charges",
    r"POST /api/v0/bundles/": "search",
    r"PUT /api/v0/asks/(\d+)/": "create",
    r"GET /api/v0/instances/": "retired_list",
    r"GET /api/v0/instances/filters/": "list_filters",
    r"GET /api/v1/instances/": "listing",
    r"GET /api/v0/instances/(\d+)/": "show",
    r"POST /api/v0/instances/(\d+)/ssh/": "attach",
    r"PUT /api/v0/instances/(\d+)/": "manage",
    r"PUT /api/v0/instances/bid_price/(\d+)/": "bid",
    r"DELETE /api/v0/instances/(\d+)/": "destroy",
}
KEYLESS = ("gpu_names", "search")
# So many calls in so many seconds, for each caller.
LIMITS = {
    "create": (1, 4.5),
    "destroy": (1, 3.0),
    "show": (1, 2.0),
    "listing": (1, 1.0),
    "manage": (1, 1.0),
    "bid": (1, 5.5),
    "search": (10, 60.0),
}
PENALTIES = {"create": 12.0}  # seconds for which a caller who came too soon is refused
TWO_FACTOR_ROUTES = ("listing", "create", "destroy")
TOO_FREQUENT = (
    Reply("API requests too frequent", 429),
    Reply({"detail": "API requests too frequent"}, 429, {"Retry-After": "1"}),
    refusal(429, "too_many_requests", "API requests too frequent"),
)


@dataclass
class Request:
    route: str
    method: str
    path: str
    given: Any  # the JSON body, or the query of a GET
    status: int | None = None


class StandIn(Service):
    """`pace` scales its rate limits and delays, as ROUNDHOUSE_VAST_PACE does a client's."""

    def __init__(
        self,
        folder: Path,
        *,
        port: int = 0,
        pace: float = 1.0,
        boot_seconds: float = 0.0,
        price_factor: float = 1.0,
    ) -> None:
        find_sshd()
        super().__init__(folder, pace=pace, boot_seconds=boot_seconds, price_factor=price_factor)
        self.requests: deque[Request] = deque(maxlen=100_000)
        # Called before and after each request takes effect, so that a test can hold it there.
        self.before: Callable[[Request], object] = lambda request: None
        self.after: Callable[[Request], object] = lambda request: None
        self._calls: dict[tuple[str, str], deque[float]] = {}
        self._barred_until: dict[tuple[str, str], float] = {}
        self._server = ThreadingHTTPServer(
            ("127.0.0.1", port), type("Handler", (Handler,), {"standin": self})
        )
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        for instance in self.instances:
            instance.destroy("shutdown")

    def answer(self, method: str, target: str, key: str, content: bytes) -> Reply:
        url = urlsplit(target)
        found = ((name, re.fullmatch(route, f"{method} {url.path}")) for route, name in ROUTES.items())
        route, match = next(((name, match) for name, match in found if match), ("", None))
        if match is None:
            return Reply("Not Found", 404)
        try:
            given = dict(parse_qsl(url.query)) if method == "GET" else json.loads(content or "{}")
            self.requests.append(request := Request(route, method, url.path, given))
            ids = [int(number) for number in match.groups()]
            reply = self._refuse_caller(route, key, ids) or self._limit(route, key)
            if reply is None:
                self.before(request)
                reply = self._perform(route, given, ids, key)
                self.after(request)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            return refusal(400, "invalid_request", f"Bad request: {error!r}")
        request.status = reply.status
        return reply

    def _refuse_caller(self, route: str, key: str, ids: list[int]) -> Reply | None:
        own = self.find(ids[0]) if route in ("manage", "destroy") else None
        if key == self.key and route in TWO_FACTOR_ROUTES and self.faults.strikes(Fault.TWO_FACTOR):
            return refusal(401, "auth_error", "This action requires a login with Two Factor Authentication")
        if key == self.key or (own and key == own.key) or (not key and route in KEYLESS):
            return None
        return refusal(404, "auth_error", "Invalid user key") if key else refusal(403, "auth_error", "No key")

    def _limit(self, route: str, key: str) -> Reply | None:
        count, seconds = LIMITS.get(route, (1, 0.0))
        calls = self._calls.setdefault((route, key), deque(maxlen=count))
        now = time.monotonic()
        if is_early := len(calls) == count and now - calls[0] < seconds * self.pace:
            self._barred_until[route, key] = now + PENALTIES.get(route, 0) * self.pace
        if (
            is_early
            or now < self._barred_until.get((route, key), 0)
            or self.faults.strikes(Fault.RATE_LIMITED)
        ):
            return TOO_FREQUENT[len(self.requests) % len(TOO_FREQUENT)]
        calls.append(now)
        return None

    def _perform(self, route: str, given: Any, ids: list[int], key: str) -> Reply:
        if route not in ("attach", "manage", "bid", "destroy"):
            return getattr(self, route)(given, *ids)
        if not (instance := self.find(ids[0])):
            return refusal(404, ("no_such_instance", "not_found")[ids[0] % 2], f"Instance {ids[0]} not found")
        if route == "destroy":
            return self.destroy(instance, "account" if key == self.key else "itself")
        return getattr(self, route)(given, instance)


class Handler(BaseHTTPRequestHandler):
    standin: StandIn

    def respond(self) -> None:
        content = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        key = self.headers.get("Authorization", "").removeprefix("Bearer ")
        reply = self.standin.answer(self.command, self.path, key, content)
        if reply.body is None:
            return
        text = reply.body if isinstance(reply.body, str) else json.dumps(reply.body)
        kind = "text/html" if isinstance(reply.body, str) else "application/json"  # with no charset
        with suppress(ConnectionError):  # an instance that destroyed itself is not there to hear
            self.send_response(reply.status)
            for name, value in {"Content-Type": kind, "Content-Length": len(text), **reply.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(text.encode())

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, format: str, *args: Any) -> None:
        pass
