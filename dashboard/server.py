"""Daphne, with back-pressure, a task that lives as long as the server, and an orderly end."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

# Daphne chooses Twisted's reactor, so it is imported first.
from daphne.server import Server  # isort: split

from autobahn.exception import Disconnected
from twisted.internet.defer import Deferred
from twisted.internet.error import ReactorNotRunning
from twisted.python.failure import Failure

from scheduler_app.errors import RoundhouseError

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS, HANG_UP_SECONDS = 30, 5
LARGEST_MESSAGE = 16 << 20  # Daphne's limit of 1 MiB also holds for what we send
BODY_PIECE_BYTES = 1 << 20  # Daphne hands an upload to Django in pieces of 8 KiB otherwise


class WebServer(Server):
    def __init__(self, application: Any, host: str, port: int) -> None:
        interface = host.replace(":", r"\:")
        super().__init__(
            application,
            [f"tcp:{port}:interface={interface}"],
            websocket_timeout=-1,
            websocket_max_message_size=LARGEST_MESSAGE,
            request_buffer_size=BODY_PIECE_BYTES,
        )
        self.address = f"{host}:{port}"
        self.problem: str | None = None
        self.scheduling: asyncio.Task[None] | None = None

    def serve(self, on_listening: Callable[[int], None], background: Callable[[], Awaitable[None]]) -> None:
        """Blocks until SIGINT or SIGTERM, then cancels `background` and lets it clean up."""

        async def start() -> None:
            # Announced from inside the loop, since only then does a signal end the server in good order.
            on_listening(self.listener.getHost().port)
            await background()

        def ready() -> None:
            self.scheduling = asyncio.get_event_loop().create_task(start(), name="scheduler")
            self.scheduling.add_done_callback(self._stop_if_crashed)

        self.ready_callable = ready
        self.run()
        if self.problem:
            raise RoundhouseError(self.problem)

    def listen_success(self, listener: Any) -> None:
        self.listener = listener

    def listen_error(self, failure: Failure) -> None:
        cause = getattr(getattr(failure.value, "socketError", None), "strerror", failure.getErrorMessage())
        self.problem = f"Cannot listen on {self.address}: {cause}. Choose another --port or --host."
        self.stop()

    def protocol_connected(self, protocol: Any) -> None:
        # Django parses forms. Twisted would do it first, as an e-mail in memory, while all else waits.
        protocol._parsePOSTFormSubmission = False  # Daphne has no way to pass the option of that name
        super().protocol_connected(protocol)

    def create_application(self, protocol: Any, scope: dict[str, Any]) -> Any:
        # A request that waited on its connection starts inside the one before, and would take its thread.
        return contextvars.Context().run(super().create_application, protocol, scope)

    async def handle_reply(self, protocol: Any, message: dict[str, Any]) -> None:
        """Waits while the socket is full. Daphne alone would buffer all that a slow client has not read."""
        transport = protocol.transport
        pause = 0.001
        while getattr(transport, "producerPaused", False) and transport.connected:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.25)
        with suppress(Disconnected):  # the client has just hung up, and the consumer is about to hear of it
            await super().handle_reply(protocol, message)

    def kill_all_applications(self) -> Deferred[None]:
        """Daphne calls this at shutdown. Its own cancels requests mid-way, which logs errors."""
        return Deferred.fromFuture(asyncio.get_event_loop().create_task(self._shut_down()))

    async def _shut_down(self) -> None:
        if self.scheduling and self.scheduling.cancel():
            await asyncio.wait([self.scheduling], timeout=CHECKPOINT_SECONDS)
        self.listener.stopListening()
        # Browsers keep asking over connections that are already open, so this looks again until none does.
        with suppress(TimeoutError):
            async with asyncio.timeout(HANG_UP_SECONDS):
                while answering := self._answering():
                    for protocol in (protocol for protocol in answering if protocol.transport):
                        protocol.transport.abortConnection()
                    await asyncio.sleep(0.05)

    def _answering(self) -> list[Any]:
        tasks = {
            protocol: details.get("application_instance") for protocol, details in self.connections.items()
        }
        return [protocol for protocol, task in tasks.items() if task and not task.done()]

    def _stop_if_crashed(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            logger.error("The scheduler crashed", exc_info=error)
            self.problem = f"The scheduler crashed: {error!r}. Start again to continue its runs."
            with suppress(ReactorNotRunning):
                self.stop()
