"""The server that `roundhouse.Client()` starts for itself when none is chosen.

It listens on loopback, and prints its address and a token of its own. It takes queued runs only once its
client has queued one, so that reading results never starts or rents anything. When its input closes, the
client has gone: the token is revoked, and the server ends as soon as the queue is done.
"""

import asyncio
import json
import os
import re
import sys
from typing import Any

from django.conf import settings

from dashboard import database
from dashboard.accounts.links import first_staff_user
from dashboard.accounts.models import Token, digest_of
from dashboard.asgi import application
from dashboard.server import WebServer
from scheduler_app import consumers
from scheduler_app.database import db
from scheduler_app.engine.tasks import alongside
from scheduler_app.models import ENDED, JobRun

QUEUES_RUNS = re.compile(r"/api/experiments(/[^/]+/resume)?")
LOOK_SECONDS = 2.0


class PrivateServer:
    def __init__(self) -> None:
        database.prepare()
        self.token = Token.issue(first_staff_user(), "Python client")
        self.has_queued = asyncio.Event()
        self.web = WebServer(self._answer, "127.0.0.1", 0)

    def serve(self) -> None:
        self.web.serve(self._greet, self._work)

    def _greet(self, port: int) -> None:
        print(json.dumps({"url": f"http://127.0.0.1:{port}", "token": self.token}), flush=True)
        with (settings.ROUNDHOUSE_HOME / "client.log").open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())

    async def _answer(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        async def send_and_notice(message: dict[str, Any]) -> None:
            if 200 <= message.get("status", 0) < 300:
                self.has_queued.set()
            await send(message)

        may_queue = scope.get("method") == "POST" and QUEUES_RUNS.fullmatch(scope["path"])
        await application(scope, receive, send_and_notice if may_queue else send)

    async def _work(self) -> None:
        await alongside(self._wait_until_unneeded(), self._schedule())
        self.web.stop()

    async def _schedule(self) -> None:
        await self.has_queued.wait()
        await consumers.host(application)

    async def _wait_until_unneeded(self) -> None:
        await _end_of_input()
        await db(Token.objects.filter(digest=digest_of(self.token)).delete)
        unfinished = JobRun.objects.filter(queued=True).exclude(state__in=ENDED)
        while self.has_queued.is_set() and await db(unfinished.exists):
            await asyncio.sleep(LOOK_SECONDS)


async def _end_of_input() -> None:
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    await reader.read()
