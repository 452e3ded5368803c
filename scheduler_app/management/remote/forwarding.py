"""The laptop's side: sends a command line to the server, and is that command's terminal and disk."""

import codecs
import json
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection, connect

from roundhouse.client.connection import Connection
from roundhouse.client.errors import Unauthorized, Unreachable
from scheduler_app.errors import BadInput, RoundhouseError
from scheduler_app.management.caller import Caller
from scheduler_app.management.remote import frames
from scheduler_app.management.remote.frames import Kind, frame, json_frame
from scheduler_app.management.terminal.screen import Screen

RUN_IN_NAME = re.compile(r"-\d+\.\d+(?=(\.[^./]*)?$)")  # as in model-7.2.safetensors


@dataclass
class Forwarder:
    """The server may touch only the files that the command line named. Input is read only when it asks."""

    screen: Screen
    aside: Screen
    reads: list[str]
    writes: list[str]
    reading_input: Callable[[], AbstractContextManager[None]] = nullcontext

    def run(self, connection: Connection, argv: list[str]) -> int:
        """Gives the command's exit status."""
        self.streams = {
            kind: (screen, codecs.getincrementaldecoder("utf-8")("replace"))
            for kind, screen in ((Kind.OUT, self.screen), (Kind.ERR, self.aside))
        }
        has_asked = False
        try:
            with _connect(connection) as self.socket, self._passing_on_interrupt(), ExitStack() as stack:
                self.socket.send(json_frame(Kind.START, self._start(argv).model_dump()))
                stack.enter_context(self._passing_on_resizes())
                while True:
                    received = self._receive()
                    kind, payload = received[0], received[1:]
                    if kind == Kind.EXIT:
                        return int(payload)
                    if kind == Kind.READ:
                        if not has_asked:
                            has_asked = True
                            stack.enter_context(self.reading_input())
                        # A thread waits, so that output and Ctrl-C still pass.
                        threading.Thread(target=self._send_input, daemon=True).start()
                    elif kind == Kind.ASK:
                        answer = self._answer(**json.loads(payload))
                        self.socket.send(json_frame(Kind.ANSWER, answer))
        except (ConnectionClosed, KeyboardInterrupt) as error:
            self.screen.console.show_cursor()  # A progress bar had hidden it.
            if isinstance(error, KeyboardInterrupt):
                raise
            if error.rcvd and error.rcvd.code == frames.SIGNED_OUT:
                raise Unauthorized(f"{connection.token_refusal} Its runs go on.") from None
            raise Unreachable(f"Lost the link to the server {connection.server}. Its runs go on.") from None

    def _start(self, argv: list[str]) -> frames.Start:
        console = self.screen.console if self.screen.width else self.aside.console
        variables = {name: os.environ[name] for name in frames.TERMINAL_VARIABLES if name in os.environ}
        is_typed = bool(sys.stdin and sys.stdin.isatty())
        return frames.Start(
            argv=argv,
            terminals=(is_typed, bool(self.screen.width), bool(self.aside.width)),
            variables=variables | {"COLUMNS": str(console.width), "LINES": str(console.height)},
        )

    def _receive(self) -> bytes:
        """The next frame that is not output, which is shown on the way."""
        while (received := self.socket.recv(decode=False))[0] in self.streams:
            screen, decoder = self.streams[Kind(received[0])]
            screen.write(decoder.decode(received[1:]))
        return received

    @contextmanager
    def _passing_on_interrupt(self) -> Iterator[None]:
        """The first Ctrl-C is the command's. A second leaves without waiting for it."""

        def pass_on(*_: object) -> None:
            signal.signal(signal.SIGINT, before)
            # This thread may be in the middle of a send.
            threading.Thread(target=self._send_if_open, args=[frame(Kind.INTERRUPT)], daemon=True).start()

        before = signal.signal(signal.SIGINT, pass_on)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    @contextmanager
    def _passing_on_resizes(self) -> Iterator[None]:
        measuring = threading.Lock()

        def send_size() -> None:
            terminals = (descriptor for descriptor in range(3) if os.isatty(descriptor))
            with measuring:  # Of several sizes, the latest must arrive last.
                if (terminal := next(terminals, None)) is not None:
                    self._send_if_open(json_frame(Kind.RESIZE, list(os.get_terminal_size(terminal))))

        before = signal.signal(signal.SIGWINCH, lambda *_: threading.Thread(target=send_size).start())
        try:
            yield
        finally:
            signal.signal(signal.SIGWINCH, before)

    def _send_input(self) -> None:
        data = b""
        with suppress(OSError, ValueError, AttributeError):  # There is no input, or it is closed.
            data = os.read(sys.stdin.fileno(), frames.CHUNK)
        self._send_if_open(frame(Kind.IN, data))

    def _send_if_open(self, message: bytes) -> None:
        with suppress(ConnectionClosed):
            self.socket.send(message)

    def _answer(self, to: str, name: str, most_bytes: int | None = None) -> dict[str, Any]:
        path = Path(name)
        if not (_is_among(name, self.reads) if to == "read" else self._may_write(name)):
            raise RoundhouseError(f"The server asked for {name}, which the command does not name.")
        try:
            if to == "writable":
                return {"value": str(Caller().writable(name))}
            if to == "is_file":
                return {"value": Caller().is_file(path)}
            if to == "read":
                frames.send_files(self.socket.send, path, most_bytes=most_bytes, private=True)
                return {"value": os.path.realpath(path)}
            frames.receive_files(self._receive, path)
        except BadInput as error:
            return {"refusal": str(error)}
        except OSError as error:
            return {"os_error": error.strerror or str(error)}
        return {}

    def _may_write(self, name: str) -> bool:
        return _is_among(name, self.writes) or _is_among(RUN_IN_NAME.sub("", name), self.writes)


def _is_among(name: str, names: Iterable[str]) -> bool:
    def place(text: str) -> Path:
        return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for an unknown user)

    return place(name) in map(place, names)


def _connect(connection: Connection) -> ClientConnection:
    try:
        return connect(
            f"ws{connection.url.removeprefix('http')}{frames.PATH}",
            additional_headers=connection.headers,
            proxy=True if connection.may_use_proxy else None,
            open_timeout=30,
            ping_timeout=60,
            max_queue=None,  # Or a pager that waits for its reader would leave the server's pings unanswered.
        )
    except (OSError, WebSocketException):
        connection.json("GET", "server", repeatable=False)  # It says so if the token or the link is at fault.
        raise Unreachable(
            f"The server {connection.server} answers, but no websocket opens to it. Any proxy must pass them."
        ) from None
