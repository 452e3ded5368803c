"""Lets a websocket in only from our own pages or a program, and only while its user is signed in."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from channels.db import database_sync_to_async
from django.conf import settings
from django.contrib import auth
from django.contrib.auth.models import User
from django.db import Error
from django.http import HttpRequest, parse_cookie
from django.http.request import split_domain_port, validate_host

from dashboard.accounts.middleware import bearer_secret
from dashboard.accounts.models import Token
from scheduler_app.management.remote.frames import SIGNED_OUT

Application = Callable[[dict[str, Any], Any, Any], Awaitable[None]]

RECHECK_SECONDS = 30.0


def guard(inner: Application) -> Application:
    """`inner` finds the user in `scope["user"]`."""

    async def guarded(scope: dict[str, Any], receive: Any, send: Any) -> None:
        headers = {name.decode("latin1").lower(): value.decode("latin1") for name, value in scope["headers"]}
        user = await _user_of(headers) if _origin_is_ours(headers) else None
        if user is None:
            await receive()
            await send({"type": "websocket.close"})  # before an accept, this is a 403
            return
        watcher = asyncio.create_task(_close_when_signed_out(headers, send), name="websocket/sign-in")
        try:
            await inner(scope | {"user": user}, receive, send)
        finally:
            watcher.cancel()

    return guarded


def _origin_is_ours(headers: dict[str, str]) -> bool:
    origin = headers.get("origin")
    host = headers.get("host", "")
    if origin is None or origin in settings.CSRF_TRUSTED_ORIGINS:  # browsers always send one
        return True
    # The port counts too: cookies ignore it, so any other server on this host would get the session.
    same_origin = origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")
    return same_origin and validate_host(split_domain_port(host)[0], settings.ALLOWED_HOSTS)


@database_sync_to_async
def _user_of(headers: dict[str, str]) -> User | None:
    if (secret := bearer_secret(headers.get("authorization", ""))) is not None:
        token = Token.accept(secret)
        return token.user if token else None
    key = parse_cookie(headers.get("cookie", "")).get(settings.SESSION_COOKIE_NAME)
    request = HttpRequest()
    request.session = import_module(settings.SESSION_ENGINE).SessionStore(key)
    user = auth.get_user(request)
    return user if isinstance(user, User) else None


async def _close_when_signed_out(headers: dict[str, str], send: Any) -> None:
    while True:
        await asyncio.sleep(RECHECK_SECONDS)
        with suppress(Error):  # the watch must outlast a restart of the database
            if not await _user_of(headers):
                return await send({"type": "websocket.close", "code": SIGNED_OUT})
