"""Daphne, with back-pressure and a task that lives as long as the server."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

# Daphne chooses Twisted's reactor, so it is imported first.
from daphne.server import Server  # isort: split

from twisted.internet import reactor
from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from scheduler_app.errors import RoundhouseError

logger = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 30
Background = Callable[[], Coroutine[Any, Any, None]]


class WebServer(Server):
    def __init__(self, application: Any, host: str, port: int) -> None:
        interface = host.replace(":", r"\:")
        super().__init__(application, [f"tcp:{port}:interface={interface}"], websocket_timeout=-1)
        self.address = f"{host}:{port}"
        self.problem: str | None = None

    def serve(self, on_listening: Callable[[int], None], background: Background | None) -> None:
        """Blocks until SIGINT or SIGTERM, then cancels `background` and lets it clean up."""

        def ready() -> None:
            on_listening(self.listening_addresses[0][1])
            if background:
                self._keep_running(background)

        self.ready_callable = ready
        self.run()
        if self.problem:
            raise RoundhouseError(self.problem)

    def _keep_running(self, background: Background) -> None:
        loop = asyncio.get_event_loop()
        task = loop.create_task(background(), name="scheduler")

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                logger.error("The scheduler crashed", exc_info=error)
                self.problem = f"The scheduler crashed: {error!r}. Start again to continue its runs."
                if reactor.running:  # type: ignore[attr-defined]
                    self.stop()

        def cancel() -> Deferred[Any]:
            task.cancel()
            return Deferred.fromFuture(loop.create_task(asyncio.wait([task], timeout=SHUTDOWN_SECONDS)))

        task.add_done_callback(ended)
        reactor.addSystemEventTrigger("before", "shutdown", cancel)  # type: ignore[attr-defined]

    def listen_error(self, failure: Failure) -> None:
        cause = getattr(getattr(failure.value, "socketError", None), "strerror", failure.getErrorMessage())
        self.problem = f"Cannot listen on {self.address}: {cause}. Choose another --port or --host."
        self.stop()

    async def handle_reply(self, protocol: Any, message: dict[str, Any]) -> None:
        """Waits while the socket is full. Daphne alone would buffer all that a slow client has not read."""
        transport = protocol.transport
        pause = 0.001
        while getattr(transport, "producerPaused", False) and transport.connected:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.25)
        await super().handle_reply(protocol, message)

    def kill_all_applications(self) -> Deferred[Any]:
        # Daphne's own raises KeyError for a kept-alive connection whose request has ended.
        tasks = [each.get("application_instance") for each in self.connections.values()]
        cancelled = [task for task in tasks if task and task.cancel()]
        return Deferred.fromFuture(asyncio.gather(*cancelled, return_exceptions=True))
