"""What libraries and other programs say reaches the user as the cause, in plain words."""

import socket
import sys
import threading
from types import SimpleNamespace

import httpx
import pytest
from websockets.sync.server import serve

from roundhouse.client import Unauthorized, Unreachable
from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.errors import BadInput
from scheduler_app.http_failures import in_words
from scheduler_app.management.remote.forwarding import Forwarder
from scheduler_app.management.remote.frames import SIGNED_OUT
from scheduler_app.management.terminal.screen import Screen
from scheduler_app.reports.formats import gist
from scheduler_app.spec.settings import Settings

HINT = "\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n"
MISSING_KEY = "omegaconf.errors.ConfigAttributeError: Key 'x' is not in struct"


@pytest.mark.parametrize(
    ("printed", "cause"),
    [
        (f"Traceback (most recent call last):\n  File\nValueError: no data\n{HINT}", "ValueError: no data"),
        (f"{MISSING_KEY}\n" + "    full_key: x\n" * 6 + HINT, MISSING_KEY),
        ("OSError: survived\n" + "step\n" * 30 + "Giving up.", "Giving up."),
    ],
)
def test_a_scripts_failure_is_headed_by_its_exception_and_not_a_hint_after_it(printed, cause):
    failure = WorkerFailure("job_error", "The script exited with status 1.")
    failure.add_output(printed)
    assert failure.headline == gist(str(failure)) == f"{cause} (exit status 1)"


@pytest.mark.parametrize(
    ("given", "refusal"),
    [
        ({"nodes": "two"}, "nodes cannot be two: it must be a valid integer."),
        ({"nodes": 1.5}, "nodes cannot be 1.5: it must be a whole number."),
        ({"lr": "fast"}, "lr cannot be fast: it must be a valid number."),
        ({"profile": "maybe"}, "profile cannot be maybe: it must be true or false."),
        ({"args": 'a "b'}, 'args cannot be a "b: a quote is not closed.'),
    ],
)
def test_a_refused_setting_has_no_words_of_a_parser(given, refusal):
    with pytest.raises(BadInput) as refused:
        Settings.parse(given)
    assert str(refused.value) == refusal


def test_a_request_that_fails_is_explained():
    def cause(url):
        with pytest.raises(httpx.HTTPError) as failed:
            httpx.get(url, timeout=httpx.Timeout(60, read=0.01), trust_env=False, verify=False)
        return in_words(failed.value)

    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert cause(url) == "Connection refused"
        silent.listen()
        assert cause(url) == "the time for a reply ran out"
    assert cause("no-scheme") == "its address is not an http or https URL"


@pytest.mark.parametrize(("code", "error"), [(SIGNED_OUT, Unauthorized), (1001, Unreachable)])
def test_a_token_that_is_revoked_during_a_command_is_no_lost_link(code, error):
    with serve(lambda link: (link.recv(), link.close(code)), "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.socket.getsockname()[1]}"
        connection = SimpleNamespace(url=url, server="lab", headers={}, may_use_proxy=False, token_refusal="")
        with pytest.raises(error):
            Forwarder(Screen(sys.stdout), Screen(sys.stderr), [], []).run(connection, ["roundhouse", "logs"])
