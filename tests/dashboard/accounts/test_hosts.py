import sys

import httpx
import psutil
import pytest

from tests.support import PATIENCE


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has all of 127.0.0.0/8")
def test_the_link_works_on_the_address_that_serve_was_given(serve):
    server = serve("--host", "127.0.0.2", "--no-scheduler")
    assert httpx.get(server.link, timeout=PATIENCE, trust_env=False).headers["Location"] == "/"


def test_a_public_https_address_is_allowed_and_gets_secure_cookies(spawn):
    env = {"ROUNDHOUSE_URL": "https://train.example.org", "ROUNDHOUSE_BEHIND_PROXY": "true"}
    process = spawn("serve", "--port", 0, "--no-scheduler", env=env)
    link = next(line.strip() for line in process.stdout if "/accounts/link/" in line)
    assert link.startswith("https://train.example.org/")
    (port,) = (
        connection.laddr.port
        for connection in psutil.Process(process.pid).net_connections()
        if connection.status == "LISTEN"
    )

    proxied = {"Host": "train.example.org", "X-Forwarded-Proto": "https"}
    url = link.replace("https://train.example.org", f"http://127.0.0.1:{port}")
    reply = httpx.get(url, headers=proxied, timeout=PATIENCE, trust_env=False)
    session = next(
        cookie for cookie in reply.headers.get_list("Set-Cookie") if cookie.startswith("sessionid")
    )
    assert "Secure" in session and "HttpOnly" in session
