"""The files of docs/deploy.md, with loopback ports and scratch paths in the place of the real ones."""

import io
import os
import re
import ssl
import subprocess
import sys
import zipfile

import httpx
import pytest
from websockets.sync.client import connect

from dashboard.accounts.links import sign_in_path
from tests.dashboard.test_event_stream import add_notes, read
from tests.reports.stored import store_run
from tests.services import free_port
from tests.support import PATIENCE, need, run_command, until
from tests.team.conftest import documented


def replaced(text, changes):
    assert all(old in text for old in changes)
    return re.sub("|".join(map(re.escape, changes)), lambda old: str(changes[old[0]]), text)


def environment(origin):
    variables = dict(re.findall(r"(\w+)=(.*)", documented("/etc/roundhouse.env")))
    ours = {name: os.environ[name] for name in ("ROUNDHOUSE_HOME", "DATABASE_URL", "REDIS_URL")}
    assert {*ours, "ROUNDHOUSE_URL"} <= variables.keys()
    return variables | ours | {"ROUNDHOUSE_URL": origin}


def test_djangos_deployment_checks_find_nothing():
    env = environment("https://train.example.org")
    done = run_command("check", "--deploy", "--fail-level=WARNING", env=env)
    assert (done.returncode, done.stderr) == (0, "")


def test_systemd_accepts_the_units(tmp_path):
    for name in ("roundhouse-web@.service", "roundhouse-scheduler@.service"):
        unit = documented(f"/etc/systemd/system/{name}")
        (tmp_path / name).write_text(replaced(unit, {"/opt/roundhouse/bin/roundhouse": sys.executable}))
        done = subprocess.run(
            [need("systemd-analyze"), "verify", tmp_path / name], capture_output=True, text=True
        )
        assert done.returncode == 0 and "roundhouse" not in done.stderr, done.stderr


@pytest.fixture
def start_nginx(tmp_path):
    """Returns a TLS context that trusts its certificate."""
    running = []

    def start(plain_port, tls_port, web_ports):
        request = "req -x509 -newkey ed25519 -nodes -keyout privkey.pem -out fullchain.pem -subj /CN=test"
        names = ["-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(
            [need("openssl"), *request.split(), *names], cwd=tmp_path, capture_output=True, check=True
        )
        changes = {
            "/etc/letsencrypt/live/train.example.org": tmp_path,
            "https://train.example.org": f"https://127.0.0.1:{tls_port}",
            "listen 80": f"listen 127.0.0.1:{plain_port}",
            "listen 443": f"listen 127.0.0.1:{tls_port}",
            ":8001": f":{web_ports[0]}",
            ":8002": f":{web_ports[1]}",
        }
        site = replaced(documented("/etc/nginx/conf.d/roundhouse.conf"), changes)
        scratch = "".join(
            f"{use}_temp_path {use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        alone = "daemon off; master_process off; pid pid; events {}"
        (tmp_path / "nginx.conf").write_text(f"{alone} http {{ access_log off; {scratch}\n{site} }}")
        running.append(subprocess.Popen([need("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]))
        until(lambda: (tmp_path / "pid").exists() or running[0].poll() is not None)
        trust = ssl.create_default_context(cafile=tmp_path / "fullchain.pem")
        # With TLS 1.3 on loopback, websockets' threaded client hangs in about one handshake of a thousand.
        trust.maximum_version = ssl.TLSVersion.TLSv1_2
        return trust

    yield start
    for process in running:
        process.terminate()
        process.wait()


def test_behind_nginx_one_signs_in_uploads_and_follows_a_run_past_the_loss_of_a_web_process(
    spawn, start_nginx, write_job
):
    plain_port, tls_port = free_port(), free_port()
    origin = f"https://127.0.0.1:{tls_port}"
    ports = free_port(), free_port()
    webs = [spawn("serve", "--no-scheduler", "--port", port, env=environment(origin)) for port in ports]
    assert all("listening" in web.stdout.readline() for web in webs)
    trust, run = start_nginx(plain_port, tls_port, ports), store_run()

    with httpx.Client(base_url=origin, verify=trust, timeout=PATIENCE, trust_env=False) as client:
        for port in (plain_port, ports[0]):
            assert client.get(f"http://127.0.0.1:{port}/nodes/").headers["Location"] == f"{origin}/nodes/"
        assert client.get(f"http://127.0.0.1:{ports[0]}/healthz").status_code == 200
        assert client.get(sign_in_path(), follow_redirects=True).url.path == "/"
        assert client.get("/submit/").headers["Strict-Transport-Security"] == "max-age=31536000"
        assert [cookie.secure for cookie in client.cookies.jar] == [True, True]
        with zipfile.ZipFile(job := io.BytesIO(), "w") as archive:
            archive.write(write_job(), "job.py")
            archive.writestr("data.bin", bytes(2 << 20))  # over nginx's default
        form = {"X-CSRFToken": client.cookies["csrftoken"], "Origin": origin}
        client.post("/api/experiments", files={"job": ("large.zip", job)}, headers=form).raise_for_status()

        def follow(after):
            session = {"Cookie": f"sessionid={client.cookies['sessionid']}"}
            address = f"wss://127.0.0.1:{tls_port}/ws/runs/{run}/?after={after}"
            return connect(address, ssl=trust, origin=origin, additional_headers=session, proxy=None)

        with follow(0) as stream:
            add_notes(run, 5)
            assert read(stream, 5) == [1, 2, 3, 4, 5]
        webs[0].kill()
        webs[0].wait()
        add_notes(run, 2)
        for _ in webs:  # nginx takes them in turn
            with follow(5) as stream:
                assert read(stream, 7) == [6, 7]
