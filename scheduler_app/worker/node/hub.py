"""The program of a lane, and the hub that the first one becomes. protocol/stripes.py has the theory."""

from __future__ import annotations

import os
import queue
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from scheduler_app.protocol import stripes
from scheduler_app.protocol.stripes import Record
from scheduler_app.worker import processes
from scheduler_app.worker.node.junction import OFFSET, READER, WRITER

LANE, NO_WRITER = b"l", b"n"  # what others than the holder say first to the hub
LINGER_SECONDS = 600.0  # after the holder has gone, for a coordinator that is slow to read the rest
END = Record.END.packed()


def main(home: str, name: str) -> None:
    folder = Path(home, "sockets")
    folder.mkdir(mode=0o700, exist_ok=True)
    os.chdir(folder)
    if os.read(0, 1) != stripes.GO:
        return
    meeting = socket.socket(socket.AF_UNIX)
    with processes.locked(Path(home, "lanes")):
        is_first = not Path(name).exists()
        if is_first:
            meeting.bind(name)
            meeting.listen()
    if is_first:
        Hub(name).serve(meeting, Lane(0, 1))
    meeting.connect(name)
    socket.send_fds(meeting, [LANE], [0, 1])
    # sshd keeps the channel only while this process lives. `cat` waits for the hub in a tenth of the memory.
    os.dup2(meeting.fileno(), 0)
    os.execvp("cat", ["cat"])


class Lane:
    def __init__(self, reads: int, writes: int) -> None:
        self.input = os.fdopen(reads, "rb")
        self.output = os.fdopen(writes, "wb")
        self._sending = threading.Lock()

    def read(self, size: int) -> bytes:
        data = self.input.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def send(self, record: bytes) -> None:
        with self._sending:
            self.output.write(record)
            self.output.flush()


class Hub:
    """It ends as soon as any lane does, which the holder and the coordinator both take for a cut."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._peers: list[socket.socket] = []  # open until this process ends
        self._outgoing: queue.Queue[bytes] = queue.Queue(1)
        self._has_reader = threading.Event()
        self._turn = threading.Condition()
        self._reader: socket.socket
        self._next_offset: int | None = None  # known once the reader has read all of the main channel
        self._end_offset: int | None = None

    def serve(self, listener: socket.socket, own_lane: Lane) -> NoReturn:
        self._add(own_lane)
        expects_writer = True
        while True:
            peer, _ = listener.accept()
            self._peers.append(peer)
            role, descriptors, _, _ = socket.recv_fds(peer, 1, 2)
            if role == LANE:
                self._add(Lane(*descriptors))
            elif role == READER:
                self._start(partial(self._serve_reader, peer))
            elif role == WRITER:
                expects_writer = False
                self._start(partial(self._serve_writer, peer))
                self._start(partial(self._leave_after, peer.fileno(), LINGER_SECONDS))
            elif role == NO_WRITER and expects_writer:
                expects_writer = False
                self._outgoing.put(END)

    def _add(self, lane: Lane) -> None:
        for work in (self._invite, self._pass_in, self._pass_out):
            self._start(partial(work, lane))
        # Its other threads may all be waiting for their turn.
        self._start(partial(self._leave_after, lane.output.fileno(), 0))

    # Towards the holder.

    def _serve_reader(self, reader: socket.socket) -> None:
        self._reader = reader
        self._has_reader.set()
        with suppress(ConnectionError):
            if start := reader.recv(OFFSET.size, socket.MSG_WAITALL):
                with self._turn:
                    self._move_to(*OFFSET.unpack(start))
                reader.recv(1)
        self._note_exit()  # the coordinator's word of it may be stuck behind data
        self._leave_after(reader.fileno(), LINGER_SECONDS)

    def _invite(self, lane: Lane) -> None:
        self._has_reader.wait()
        lane.send(Record.INVITED.packed())

    def _pass_in(self, lane: Lane) -> None:
        while True:
            kind, offset, length = stripes.HEADER.unpack(lane.read(stripes.HEADER.size))
            if kind == Record.DATA:
                self._deliver(offset, lane.read(length))
            elif kind == Record.END:
                with self._turn:
                    self._end_offset = offset
                    self._end_input_if_due()
            elif kind == Record.EXITED:
                self._note_exit()

    def _deliver(self, offset: int, data: bytes) -> None:
        with self._turn:
            self._turn.wait_for(lambda: self._next_offset == offset)
            with suppress(ConnectionError):  # what the holder wrote before it left must still go out
                self._reader.sendall(data)
            self._move_to(offset + len(data))

    def _move_to(self, offset: int) -> None:
        self._next_offset = offset
        self._turn.notify_all()
        self._end_input_if_due()

    def _end_input_if_due(self) -> None:
        """The socket stays open, which is how the holder tells this from a cut."""
        if self._end_offset is not None and self._next_offset == self._end_offset:
            with suppress(OSError):
                self._reader.shutdown(socket.SHUT_WR)

    # Towards the coordinator.

    def _serve_writer(self, writer: socket.socket) -> None:
        [offset] = OFFSET.unpack(writer.recv(OFFSET.size, socket.MSG_WAITALL))
        while data := writer.recv(stripes.MOST_BYTES):
            self._outgoing.put(Record.DATA.packed(offset, data))
            offset += len(data)
        self._outgoing.put(END)

    def _pass_out(self, lane: Lane) -> None:
        while (record := self._outgoing.get()) is not END:
            lane.send(record)
        self._outgoing.put(END)  # for the next lane
        lane.send(END)

    def _note_exit(self) -> None:
        """It goes through the listener, to come after a writer that is still waiting there."""
        with socket.socket(socket.AF_UNIX) as messenger:
            messenger.connect(self._name)
            messenger.sendall(NO_WRITER)

    # Ending.

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except (EOFError, OSError):
                self._leave()

        threading.Thread(target=run, daemon=True).start()

    def _leave_after(self, descriptor: int, seconds: float) -> None:
        """So long after the other end of `descriptor` has been closed."""
        watch = select.poll()
        watch.register(descriptor, 0)
        watch.poll()
        time.sleep(seconds)
        self._leave()

    def _leave(self) -> NoReturn:
        with suppress(OSError):
            Path(self._name).unlink()
        os._exit(0)
