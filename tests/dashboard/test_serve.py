import asyncio
import re
import signal
import socket

import httpx
import psutil
import pytest
from channels.testing import HttpCommunicator
from django.db import transaction
from plotly.offline import get_plotlyjs

from dashboard.asgi import application
from dashboard.assets import PLOTLY_SCRIPT
from scheduler_app.models import Coordinator, JobRun
from scheduler_app.models.coordinators import this_host
from tests.reports.stored import store
from tests.support import PATIENCE, eventually, run_command, until


def test_it_serves_pages_and_their_files_on_loopback_and_ends_cleanly(serve, capfd):
    server = serve()
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [listener.laddr for listener in sockets if listener.status == "LISTEN"] == [
        ("127.0.0.1", server.port)
    ]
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


def test_a_strangers_form_is_refused_unparsed(serve):
    """Twisted answers 400 to this one, if it parses forms before Django sees them."""
    url = f"{serve('--no-scheduler').url}/api/experiments"
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    reply = httpx.post(url, content=b"no form", headers=headers, timeout=PATIENCE, trust_env=False)
    assert reply.status_code == 401


@transaction.atomic
def abandoned_run():
    owner = Coordinator.objects.create(host=this_host(), pid=1, process_start="long ago", takes_queue=False)
    return store({"state": "RUNNING", "owner": owner, "queued": False}).runs.get()


def test_a_get_releases_no_run(admin_client):
    run = abandoned_run()
    pages = ["/", f"/runs/{run}/", f"/experiments/{run.experiment}/", f"/compare/?runs={run}", "/nodes/"]
    for path in [*pages, "/api/experiments", "/admin/scheduler_app/jobrun/", "/admin/scheduler_app/node/"]:
        assert admin_client.get(path, follow=True).status_code == 200
    assert JobRun.objects.get().state == "RUNNING"


def test_without_a_scheduler_or_a_request_a_dead_coordinators_run_is_released(serve):
    serve("--no-scheduler")
    abandoned_run()
    until(JobRun.objects.filter(state="FAILED", reason="interrupted").exists)


def test_the_asgi_application_alone_releases_such_a_run(transactional_db):
    async def request_then_wait():
        await HttpCommunicator(application, "GET", "/accounts/login/").get_response(PATIENCE)
        await eventually(JobRun.objects.filter(state="FAILED", reason="interrupted").exists)

    abandoned_run()
    asyncio.run(request_then_wait())


@pytest.mark.django_db(transaction=True)
def test_a_busy_port_is_a_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run_command("serve", "--port", port)
    assert done.returncode == 1 and done.stdout == ""
    assert f"Cannot listen on 127.0.0.1:{port}" in done.stderr and "--port" in done.stderr
    assert "Traceback" not in done.stderr
