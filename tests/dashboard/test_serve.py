import re
import signal
import socket

import httpx
import psutil
import pytest
from plotly.offline import get_plotlyjs

from dashboard.assets import PLOTLY_SCRIPT
from tests.support import PATIENCE, run_command, until


def test_it_serves_pages_and_their_files_on_loopback_and_ends_cleanly(serve, capfd):
    server = serve()
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [each.laddr for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", server.port)]
    with httpx.Client(base_url=server.url, timeout=PATIENCE, trust_env=False) as client:
        until(lambda: client.get("/healthz").json() == {"status": "ok", "scheduler": True})
        assert client.get("/").status_code == 302
        pages = [client.get(path, follow_redirects=True).text for path in (server.link, "/admin/")]
        assert "No experiments yet" in pages[0]
        files = {*re.findall(r'"(/static/[^"]+)"', "".join(pages)), f"/static/{PLOTLY_SCRIPT}"}
        assert "/static/admin/css/base.css" in files
        assert {client.get(path).status_code for path in files} == {200}
        assert client.get(f"/static/{PLOTLY_SCRIPT}").text == get_plotlyjs()
        assert (server.stop(signal.SIGINT), capfd.readouterr().err) == (0, "")


def test_without_a_scheduler_the_health_check_says_so(serve):
    reply = httpx.get(f"{serve('--no-scheduler').url}/healthz", timeout=PATIENCE, trust_env=False)
    assert reply.json() == {"status": "ok", "scheduler": False}


@pytest.mark.django_db(transaction=True)
def test_a_busy_port_is_a_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run_command("serve", "--port", port)
    assert done.returncode == 1 and done.stdout == ""
    assert f"Cannot listen on 127.0.0.1:{port}" in done.stderr and "--port" in done.stderr
    assert "Traceback" not in done.stderr
