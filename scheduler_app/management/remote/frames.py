"""What passes between a command on the server and the laptop that it was typed on.

A frame is one byte for its kind, and a payload. It is one message of the websocket.

    laptop: START, and then at any time INTERRUPT and RESIZE
    server: OUT and ERR at any time; last, EXIT
    server: READ                     laptop: IN
    server: ASK                      laptop: ANSWER

Files follow an ASK to write them, and precede the ANSWER to an ASK to read them: for each a FILE and its
DATA, and then one END.
"""

import json
import os
from collections.abc import Callable, Iterator
from enum import IntEnum, auto
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from roundhouse.client.files import Destination, replacing
from scheduler_app.errors import BadInput, RoundhouseError
from scheduler_app.protocol.files import (
    Entry,
    entry_at,
    stays_inside,
)
from scheduler_app.spec.archive import is_visible

PATH = "/ws/command/"
CHUNK = 256 << 10
SIGNED_OUT = 4401  # the code that closes any websocket whose token or session has ended
BROKEN = b"broken"  # the payload of an END that comes too early
TERMINAL_VARIABLES = ("TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "COLUMNS", "LINES")


class Kind(IntEnum):
    START = auto()
    INTERRUPT = auto()
    OUT = auto()
    ERR = auto()
    EXIT = auto()
    READ = auto()
    IN = auto()  # empty at the end of the input
    ASK = auto()
    ANSWER = auto()
    FILE = auto()
    DATA = auto()
    END = auto()
    RESIZE = auto()  # the terminal's columns and lines


Send = Callable[[bytes], None]
Receive = Callable[[], bytes]


class Start(BaseModel):
    argv: list[str] = Field(min_length=2)
    terminals: tuple[bool, bool, bool]  # whether stdin, stdout and stderr are
    variables: dict[str, str]


def frame(kind: Kind, payload: bytes = b"") -> bytes:
    return bytes([kind]) + payload


def json_frame(kind: Kind, value: Any) -> bytes:
    return frame(kind, json.dumps(value).encode())


def send_files(send: Send, root: Path, *, most_bytes: int | None = None, private: bool = False) -> None:
    """Sends a file, or all in a folder. With `private`, hidden files and links stay."""
    sent = 0
    try:
        for path in _files_in(root, private) if root.is_dir() else [root]:
            name = path.relative_to(root).as_posix()
            if path != root and (entry := entry_at(path)) and entry.link:
                if stays_inside(name, entry.link):
                    send(json_frame(Kind.FILE, [name, vars(entry)]))
                continue
            with path.open("rb") as file:
                entry = Entry.of(os.fstat(file.fileno()))
                send(json_frame(Kind.FILE, [name, vars(entry)]))
                while chunk := file.read(CHUNK):
                    sent += len(chunk)
                    if most_bytes and sent > most_bytes:
                        raise BadInput(f"{root} is over the limit of {most_bytes >> 20:,} MiB for a server.")
                    send(frame(Kind.DATA, chunk))
    except (OSError, BadInput):
        send(frame(Kind.END, BROKEN))
        raise
    send(frame(Kind.END))


def receive_files(receive: Receive, root: Path) -> None:
    """Reads up to the END, even after a failure, so that the next frame is in step."""
    incoming = _Incoming(receive)
    destination = Destination(root)
    try:
        while incoming.kind == Kind.FILE:
            name, fields = json.loads(incoming.payload)
            incoming.advance()
            destination.save(name, Entry(**fields), incoming.write_data_at)
        destination.finish()
    except OSError:
        while incoming.kind != Kind.END:
            incoming.advance()
        raise


class _Incoming:
    """The first frame that is not dealt with yet."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self.advance()

    def advance(self) -> None:
        received = self._receive()
        self.kind = received[0]
        self.payload = received[1:]

    def write_data_at(self, path: Path) -> None:
        with replacing(path) as file:
            while self.kind == Kind.DATA:
                file.write(self.payload)
                self.advance()
            if self.kind == Kind.END and self.payload == BROKEN:
                raise RoundhouseError(f"{path} was not sent whole.")


def _files_in(folder: Path, private: bool) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if private and (path.is_symlink() or not is_visible(path.name)):
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir():
            yield from _files_in(path, private)
