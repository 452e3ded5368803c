"""A real mail server and a real webhook, on loopback."""

import email
import email.policy
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from aiosmtpd.controller import Controller

from tests.support import PATIENCE


class MailServer:
    def __init__(self):
        self.mails, self.refused = [], set()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def start(self):
        self.controller = Controller(
            self, "127.0.0.1", self.port, ready_timeout=PATIENCE, server_hostname="test"
        )
        self.controller.start()

    def stop(self):
        self.controller.stop()

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.refused:
            return "550 No such mailbox"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"


@pytest.fixture
def mail_server(settings):
    server = MailServer()
    settings.EMAIL_BACKEND = "django.core.mail.backends.smtp.EmailBackend"
    settings.EMAIL_HOST, settings.EMAIL_PORT, settings.EMAIL_TIMEOUT = "127.0.0.1", server.port, PATIENCE
    settings.ROUNDHOUSE_NOTIFY_EMAIL = ["ops@example.org"]
    server.start()
    yield server
    server.stop()


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.calls.append(json.loads(body) | {"raw": body, "headers": self.headers})
        self.server.may_answer.wait(PATIENCE)
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hook(settings):
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        server.calls, server.status, server.may_answer = [], 204, threading.Event()
        server.may_answer.set()
        server.url = settings.ROUNDHOUSE_NOTIFY_WEBHOOK = f"http://127.0.0.1:{server.server_port}/secret-path"
        settings.ROUNDHOUSE_NOTIFY_TIMEOUT = PATIENCE
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.may_answer.set()
        server.shutdown()
