import re
from dataclasses import dataclass, field

import pytest
from playwright.sync_api import expect

from tests.serving import chromium
from tests.support import PATIENCE, need

expect.set_options(timeout=PATIENCE * 1000)
CONNECTION = re.compile("net::ERR_|WebSocket connection")


@dataclass
class Seen:
    errors: list[str] = field(default_factory=list)
    requests: list[str] = field(default_factory=list)
    frames: list[str] = field(default_factory=list)
    outage: bool = False  # the test takes the server away, so failed connections are no fault


@pytest.fixture
def seen():
    """What the page logged as errors, asked for, and received over websockets."""
    return Seen()


@pytest.fixture(scope="module")
def browser(django_db_setup):
    """Not one for the session, since no async test can run while it is open."""
    with pytest.MonkeyPatch.context() as patch, chromium(need("chromium")) as browser:
        # Playwright's blocking API runs inside an event loop, which Django mistakes for async code.
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "true")
        yield browser


@pytest.fixture
def page(spawn, browser, seen):
    """A test fails if its page logs an error or asks for anything beyond this machine.

    It asks for `spawn` so as to close before the servers do, whose end it would log as an error.
    """

    def follow(socket):
        seen.requests.append(socket.url)
        socket.on("framereceived", lambda frame: seen.frames.append(frame))

    with browser.new_context(viewport={"width": 1280, "height": 1100}) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.on("console", lambda message: message.type == "error" and seen.errors.append(message.text))
        page.on("pageerror", lambda error: seen.errors.append(str(error)))
        page.on("request", lambda request: seen.requests.append(request.url))
        page.on("websocket", follow)
        yield page
    assert [error for error in seen.errors if not (seen.outage and CONNECTION.search(error))] == []
    ours = ("http://127.0.0.1:", "ws://127.0.0.1:", "file:", "data:", "blob:")
    assert [url for url in seen.requests if not url.startswith(ours)] == []


@pytest.fixture
def sign_in(serve, page):
    """Starts a server, and follows the link that it prints."""

    def start(*arguments):
        server = serve(*arguments)
        page.goto(server.link)
        expect(page.get_by_role("link", name="Experiments", exact=True)).to_be_visible()
        return server

    return start
