"""Requests to one server. Whatever goes wrong comes out as one of errors.py, in one line."""

import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from typing import Any, TypeVar

import httpx

from roundhouse.client import errors
from roundhouse.client.servers import LOCAL, Server
from roundhouse.client.ssh import Tunnel
from scheduler_app import __version__
from scheduler_app.http_failures import in_words

T = TypeVar("T")

RETRY_PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0, 15.0)
# The server answers a download only once it has exported the model, which may take minutes.
TIMEOUT = httpx.Timeout(600, connect=15)
GREETING_SECONDS = 30
REFUSALS = {400: errors.BadInput, 403: errors.Forbidden, 404: errors.NotFound, 413: errors.BadInput}
PROXY_FAILURES = (502, 503, 504)


class Connection:
    def __init__(self, server: Server) -> None:
        """Meets the server at once, so that a wrong address, version or token shows before any work."""
        if not server.token:
            raise errors.Unauthorized(f"There is no token for the server {server}. {self._advice(server)}")
        self.server = server
        self.tunnel: Tunnel | None = None
        self._opening = threading.Lock()  # an upload has several threads
        self.headers = {"Authorization": f"Bearer {server.token}"}
        try:
            about = self._greet()
        except BaseException:
            self.close()
            raise
        self.user = str(about["user"])
        self.role = str(about["role"])

    @property
    def url(self) -> str:
        """Opens the tunnel anew if it has ended, as it does when a laptop sleeps."""
        with self._opening:
            if self.server.ssh and not (self.tunnel and self.tunnel.is_open):
                self._close_tunnel()
                self.tunnel = Tunnel(self.server)
            return self.tunnel.url if self.tunnel else self.server.url

    @property
    def may_use_proxy(self) -> bool:
        return httpx.URL(self.server.url).host not in ("127.0.0.1", "localhost", "::1")

    @property
    def token_refusal(self) -> str:
        advice = self._advice(self.server)
        return f"The server {self.server} refuses the token, which is unknown or revoked. {advice}"

    def json(self, method: str, path: str, *, repeatable: bool = True, **options: Any) -> Any:
        return self.request(method, path, _document, repeatable=repeatable, **options)

    def request(
        self, method: str, path: str, read: Callable[[httpx.Response], T], *, repeatable: bool, **options: Any
    ) -> T:
        """One that may safely arrive twice is tried again for half a minute, while the link is down."""
        for pause in RETRY_PAUSES if repeatable else ():
            try:
                return self._request_once(method, path, read, options)
            except errors.Unreachable:
                time.sleep(pause)
        return self._request_once(method, path, read, options)

    def close(self) -> None:
        self._http.close()
        self._close_tunnel()

    @cached_property
    def _http(self) -> httpx.Client:
        return httpx.Client(headers=self.headers, timeout=TIMEOUT, trust_env=self.may_use_proxy)

    def _close_tunnel(self) -> None:
        if self.tunnel:
            self.tunnel.close()

    def _greet(self) -> dict[str, Any]:
        try:
            about = self.json("GET", "server", repeatable=False, timeout=GREETING_SECONDS)
        except errors.NotFound:
            about = {"version": "an older version"}
        if not isinstance(about, dict) or "version" not in about:
            raise errors.Unreachable(f"{self.server} does not answer as Roundhouse does. Check the URL.")
        if about["version"] != __version__:
            fix = f'Run `server install "{self.server.ssh}"`' if self.server.ssh else "Upgrade the older one"
            raise errors.WrongVersion(
                f"The server {self.server} runs {about['version']!s:.40} of Roundhouse, "
                f"and this is {__version__}. {fix}."
            )
        return about

    def _request_once(
        self, method: str, path: str, read: Callable[[httpx.Response], T], options: dict[str, Any]
    ) -> T:
        try:
            request = self._http.build_request(method, f"{self.url}/api/{path}", **options)
            with closing(self._http.send(request, stream=True)) as response:
                if not response.is_success:
                    raise self._refusal(response)
                return read(response)
        except httpx.TransportError as error:
            if self.server.ssh:
                cause = "its machine answers, but the server does not. `server install` starts it again"
            elif self.server.name == LOCAL:
                cause = "it has ended. See client.log in the data folder, and make a new Client"
            else:
                cause = f"{in_words(error)}. Check the URL, and that it is running"
            raise errors.Unreachable(f"Cannot reach the server {self.server}: {cause}.") from None

    def _refusal(self, response: httpx.Response) -> errors.RoundhouseError:
        status = response.status_code
        body = _document(response)
        detail = body.get("detail") if isinstance(body, dict) else None
        answer = f"{status} {response.reason_phrase}".strip()
        if status == 401:
            return errors.Unauthorized(self.token_refusal)
        if detail and status in REFUSALS:
            return REFUSALS[status](str(detail), body.get("field"))
        if status in PROXY_FAILURES:
            return errors.Unreachable(f"Cannot reach the server {self.server}: its proxy answers {answer}.")
        if status >= 500:
            return errors.ServerError(detail or f"The server {self.server} failed ({answer}). See its log.")
        moved = f", and points to {response.headers['Location']}" if response.has_redirect_location else ""
        return errors.ServerError(f"{self.server} answers {answer}{moved}. Check the URL, and any proxy.")

    @staticmethod
    def _advice(server: Server) -> str:
        if server.ssh:
            return "Unset ROUNDHOUSE_TOKEN, or run `server install` again for a new one."
        return f"Make one at {server.url}/accounts/tokens/, then give it to `server use` or ROUNDHOUSE_TOKEN."


def _document(response: httpx.Response) -> Any:
    response.read()
    try:
        return response.json()
    except ValueError:
        return None
