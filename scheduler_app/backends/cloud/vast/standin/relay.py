import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress


class Relay:
    """A public port of an instance. It counts what passes, as the provider's meter does."""

    def __init__(
        self, target: int, count: Callable[[str, int], None], on_connect: Callable[[], None]
    ) -> None:
        self._target = target
        self._count = count
        self._on_connect = on_connect
        self.bytes_a_second = float("inf")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        self.connections = 0
        self.dead = False  # hangs up at once
        self._closed = False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", self.port)).close()  # wakes `accept`

    def _accept(self) -> None:
        with self._listener:
            while True:
                outside, _ = self._listener.accept()
                if self._closed:
                    return outside.close()
                threading.Thread(target=self._join, args=[outside], daemon=True).start()

    def _join(self, outside: socket.socket) -> None:
        with outside, suppress(OSError):
            if self.dead:
                return
            self._on_connect()
            with socket.create_connection(("127.0.0.1", self._target)) as inside:
                self.connections += 1
                back = threading.Thread(target=self._copy, args=[inside, outside, "up"], daemon=True)
                back.start()
                self._copy(outside, inside, "down")
                back.join()

    def _copy(self, source: socket.socket, sink: socket.socket, direction: str) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                self._count(direction, len(data))
                time.sleep(len(data) / self.bytes_a_second)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
