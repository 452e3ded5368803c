"""Lets a worker on a remote node outlive its link.

The supervisor's stream is then a row of bytes that several SSH connections carry in turn. Each side keeps
what it has written until the other's heartbeat says that it has arrived. After a cut the coordinator starts a
new process on the node, which hands its standard input and output to the supervisor over a Unix socket. Both
sides say how much they have read, and send the rest again. Nothing above this layer notices.

A coordinator that has lost its place in that row, as a new one has, sends a Setup instead. If that is for the
same work and no older attempt, the row starts anew, and the trainer gets ready again with all that it holds.
A script does not notice: the supervisor tells the new coordinator its story (story.py).

The socket lies in a folder that only the node's own account can enter, and no port is opened.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from scheduler_app.protocol import frames
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.backlog import Backlog
from scheduler_app.protocol.frames import Bytes
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.node.junction import Junction, Position, position_of

MOST_UNSENT = 64 << 20  # while nobody is attached; past that the job waits to print
ANSWER_SECONDS = 10.0
HANG_UP_SECONDS = 0.25
POLL_SECONDS = 0.1
TAKEN, REFUSED = b"+", b"-"


class Superseded(Exception):
    """Another coordinator has attached, so the frame that was being read, or the answer, is void."""


def enter_socket_folder(home: Path) -> None:
    """A socket's address may be only about 100 bytes long, so it is given relative to this."""
    (folder := home / "sockets").mkdir(mode=0o700, exist_ok=True)
    folder.chmod(0o700)
    os.chdir(folder)


def hand_over(name: str, request: m.ToWorker, stream: Channel) -> bool:
    """Offers the stream to the supervisor at `name`. If it takes it, returns only once it is done with it."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.settimeout(ANSWER_SECONDS)
            connection.connect(name)
            socket.send_fds(connection, [b"\0"], [stream.reads, stream.writes])
            position = json.dumps(vars(position_of(stream))).encode()
            connection.sendall(request.frame() + frames.HEADER.pack(frames.DATA, len(position)) + position)
            if connection.recv(1) != TAKEN:
                return False
        except OSError:
            return False
        connection.settimeout(None)
        with suppress(OSError):
            connection.recv(1)
    return True


def work_of(setup: m.Setup) -> str:
    """Equal for two Setups if a worker that began with one may serve the other."""
    training = {name: value for name, value in setup.training.items() if name not in ("lr", "nodes")}
    passing = (
        "attempt",
        "takes_over",
        "attaches",
        "start",
        "cursors",
        "measures",
        "traced_round",
        "logs",
        "place",
    )
    lasting = {name: value for name, value in vars(setup).items() if name not in passing}
    return hashlib.sha256(repr(lasting | {"training": training}).encode()).hexdigest()


class Connection:
    """One SSH channel's two descriptors, or its lanes'. They are closed once no thread uses them."""

    def __init__(self, reads: int, writes: int, relay: socket.socket | None = None) -> None:
        self.reads, self.writes, self.relay = reads, writes, relay
        self.junction = Junction(reads, writes)
        os.set_blocking(writes, False)
        # A larger pipe from sshd saves a sixth of the link's CPU time.
        with suppress(OSError, AttributeError):
            fcntl.fcntl(reads, fcntl.F_SETPIPE_SZ, frames.CHUNK)

    def __del__(self) -> None:
        os.close(self.reads)
        os.close(self.writes)
        if self.relay:
            self.relay.close()

    def was_cut(self) -> bool:
        """Asked at the end of its input. A coordinator that ends the worker still listens."""
        return self.junction.is_hung_up(HANG_UP_SECONDS)


class LastingChannel(Channel):
    """Reading raises EOFError once the coordinator has ended the worker, or after `patience` without one."""

    def __init__(self, first: Channel) -> None:
        super().__init__(first.reads, first.writes)
        self.received = first.received
        self._connection: Connection | None = Connection(first.reads, first.writes)
        self._connection.junction.position = position_of(first)
        self._changed = threading.Condition()
        self._backlog = Backlog()  # of whole frames
        self._unsent: deque[memoryview] = deque()
        self._awaits_ready = False
        self._row = self._reading_row = 0  # counts the coordinators

    def send(self, message: m.Message, data: Iterable[Bytes] = ()) -> None:
        # Without this the coordinator would hold all the data between two heartbeats.
        if isinstance(message, m.NeedData):
            super().send(m.Alive(self.received))
        super().send(message, data)

    def writer(self) -> Callable[[bytes], None]:
        return partial(self.write, row=self._row)

    def write(self, *parts: Bytes, row: int | None = None) -> None:
        with self._writing:
            with self._changed:
                if row not in (None, self._row):
                    raise Superseded
                if self._awaits_ready and not self._is_news(parts) and row is None:
                    return
                self._backlog.add(*parts)
                self._unsent.extend(memoryview(part) for part in parts if len(part))
            self._flush()

    def confirm(self, received: int) -> None:
        with self._changed:
            self._backlog.confirm(received)

    def resume(self, connection: Connection, received: int) -> None:
        """The next heartbeat sends what is due, if nothing does sooner."""
        with self._changed:
            greeting = memoryview(m.Attached(self.received).frame())
            self._unsent = deque([greeting, *self._backlog.after(received)])
            self._connection = connection
            self._changed.notify_all()

    def start_anew(
        self, connection: Connection, received: int, story: list[bytes], *, awaits_ready: bool
    ) -> None:
        """Of all that has not arrived, only what the job printed matters. A script's `story` follows."""
        with self._changed:
            printed = [parts for parts in self._backlog.writes if _kind_of(parts) is m.Printed]
            self._backlog = Backlog()
            for parts in printed:
                self._backlog.add(*parts)
            for frame in story:
                self._backlog.add(frame)
            self._unsent = deque(self._backlog.after(0))
            self._awaits_ready = awaits_ready
            self._connection = connection
            self.received = received
            self._row += 1
            self._changed.notify_all()

    def read_frame(self) -> tuple[int, bytearray]:
        while True:
            self._reading_row = self._row
            with suppress(Superseded):
                return super().read_frame()

    def _is_news(self, parts: tuple[Bytes, ...]) -> bool:
        """Until the trainer is ready again, it is still talking to the coordinator before."""
        kind = _kind_of(parts)
        self._awaits_ready = kind is not m.Ready
        return kind is not None

    def _flush(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._connection or len(self._backlog) < MOST_UNSENT)
                if not ((connection := self._connection) and self._unsent):
                    return
                try:
                    count = os.write(connection.writes, self._unsent[0])
                except BlockingIOError:
                    count = 0
                except OSError:
                    self._connection = None
                    continue
                connection.junction.note_written(count)
                self._unsent[0] = self._unsent[0][count:]
                if not self._unsent[0]:
                    self._unsent.popleft()
                    continue
            select.select([], [connection.writes], [], POLL_SECONDS)

    def _fill(self, target: memoryview) -> None:
        heard_at = time.monotonic()
        while target:
            with self._changed:
                connection = self._changed.wait_for(lambda: self._connection, POLL_SECONDS)
            if self.patience and time.monotonic() - heard_at > self.patience:
                raise EOFError
            if not (connection and select.select([connection.reads], [], [], POLL_SECONDS)[0]):
                continue
            with self._changed:
                if self._row != self._reading_row:
                    raise Superseded
                if connection is not self._connection:
                    continue
                try:
                    count = connection.junction.read_into(target)
                except BlockingIOError:
                    continue
                except OSError:
                    count = 0
                if count is None:
                    continue
                self.received += count
            if count:
                target, heard_at = target[count:], time.monotonic()
                continue
            was_cut = connection.was_cut()
            with self._changed:
                if connection is self._connection and not was_cut:
                    raise EOFError
                self._connection = None if connection is self._connection else self._connection


def _kind_of(parts: tuple[Bytes, ...]) -> type[m.Message] | None:
    """Of a frame that any coordinator would want."""
    body = parts[1] if len(parts) > 1 else memoryview(parts[0])[frames.HEADER.size :]
    kinds = (
        (m.Ready, m.Printed, m.Alive, m.Progressing, m.Error, m.Exited)
        if parts[0][0] == frames.MESSAGE
        else ()
    )
    return next((kind for kind in kinds if m.is_a(kind, body)), None)


def listen(name: str, answer: Callable[[m.ToWorker, int, Connection], bool]) -> None:
    """Gives `answer` each request with its size and its stream, and tells the sender whether it was taken."""
    with socket.socket(socket.AF_UNIX) as listener:
        Path(name).unlink(missing_ok=True)
        listener.bind(name)
        listener.listen()
        while True:
            _take(listener.accept()[0], answer)


def _take(relay: socket.socket, answer: Callable[[m.ToWorker, int, Connection], bool]) -> None:
    # A request of another version of the protocol cannot be read, and its sender starts a worker of its own.
    with suppress(OSError, EOFError, ValueError, TypeError, KeyError):
        reads, writes = socket.recv_fds(relay, 1, 2)[1]
        connection = Connection(reads, writes, relay)
        sender = Channel(relay.fileno(), -1)
        _, body = sender.read_frame()
        _, position = sender.read_frame()
        connection.junction.position = Position(**json.loads(position))
        is_taken = answer(m.read_trusted(body), frames.HEADER.size + len(body), connection)
        if not is_taken:
            os.set_blocking(writes, True)  # its sender shares that flag, and goes on using it
        relay.sendall(TAKEN if is_taken else REFUSED)
