"""A real `serve`, and a real Chromium that stays off the network."""

import re
import signal
from contextlib import contextmanager
from dataclasses import dataclass
from subprocess import Popen
from urllib.parse import urlsplit

from tests.support import PATIENCE

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@dataclass
class Server:
    process: Popen
    link: str

    @classmethod
    def of(cls, process):
        """Waits for a `serve` to print its sign-in link."""
        for line in process.stdout:
            if found := re.search(r"http://\S+", line):
                return cls(process, found[0])
        raise AssertionError("serve ended without printing a link")

    @property
    def port(self):
        return urlsplit(self.link).port

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def events_url(self, run, after=0):
        return f"ws://127.0.0.1:{self.port}/ws/runs/{run}/?after={after}"

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(how)
        return self.process.wait(PATIENCE)


@contextmanager
def chromium(path):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)
        try:
            yield browser
        finally:
            browser.close()
