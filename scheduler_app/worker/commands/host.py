"""Passes frames between the supervisor and the Python processes that this one has started."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from scheduler_app.protocol import frames
from scheduler_app.protocol import messages as m
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.commands.shims import STARTUP
from scheduler_app.worker.host_socket import ADDRESS, short_address


class Host:
    def __init__(
        self, channel: Channel, setup: m.Setup, workspace: m.Workspace, has_joined_itself: Callable[[], bool]
    ) -> None:
        self.channel = channel
        self.setup = setup
        self.workspace = workspace
        self.has_joined_itself = has_joined_itself
        self.has_guest_joined = False
        self.is_guest_training = False
        self.is_past_training = False
        self.has_guest_failed = False
        self._listeners: list[threading.Thread] = []

    def open(self) -> None:
        """From now on, each Python that this process starts can be a guest."""
        address = Path(self.workspace.rendezvous).with_name(f"host-{self.workspace.index}")
        listener = socket.socket(socket.AF_UNIX)
        address.unlink(missing_ok=True)
        with short_address(address) as name:
            listener.bind(name)
        listener.listen()
        os.environ[ADDRESS] = str(address)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
        threading.Thread(target=self._accept, args=[listener], name="host", daemon=True).start()

    def wait_for_last_words(self) -> None:
        """Of guests that have ended. One that lives on, as a daemon may, is not waited for."""
        for listener in self._listeners:
            listener.join(0.5)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            connection, _ = listener.accept()
            thread = threading.Thread(target=self._serve, args=[connection], name="guest", daemon=True)
            self._listeners = [*filter(threading.Thread.is_alive, self._listeners), thread]
            thread.start()

    def _serve(self, connection: socket.socket) -> None:
        guest = Channel(connection.fileno(), connection.fileno())
        has_joined = False
        with suppress(EOFError, OSError):
            guest.send(self.setup)
            guest.send(replace(self.workspace, is_taken=self.has_guest_joined or self.has_joined_itself()))
            while True:
                kind, body = guest.read_frame()
                if kind == frames.MESSAGE and m.is_a(m.Ready, body) and not self.has_guest_joined:
                    has_joined = self.has_guest_joined = self.is_guest_training = True
                    threading.Thread(target=self._pass_down, args=[connection, guest], daemon=True).start()
                self.has_guest_failed |= kind == frames.MESSAGE and m.is_a(m.Error, body)
                self.channel.forward(kind, body)
        if has_joined:
            self.is_guest_training = False
        else:
            connection.close()

    def _pass_down(self, connection: socket.socket, guest: Channel) -> None:
        """It holds the connection, whose descriptor must not become another file's."""
        with connection, suppress(EOFError):
            while True:
                kind, body = self.channel.read_frame()
                self.is_past_training |= kind == frames.MESSAGE and m.is_a(m.Final, body)
                with suppress(OSError):
                    guest.forward(kind, body)
