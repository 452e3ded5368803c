"""What passes between a command on the server and the laptop that it was typed on.

A frame is one byte for its kind, and a payload. It is one message of the websocket.

    laptop: START, and then at any time INTERRUPT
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

from roundhouse.client.files import replacing
from scheduler_app.errors import BadInput, RoundhouseError
from scheduler_app.protocol.files import (
    Entry,
    entry_at,
    make_way,
    stamp,
    stamp_folders,
    stays_inside,
    write_link,
)
from scheduler_app.spec.archive import is_visible

PATH = "/ws/command/"
CHUNK = 256 << 10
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
                send(json_frame(Kind.FILE, [name, vars(Entry.of(os.fstat(file.fileno())))]))
                while chunk := file.read(CHUNK):
                    if most_bytes and (sent := sent + len(chunk)) > most_bytes:
                        raise BadInput(f"{root} is over the limit of {most_bytes >> 20:,} MiB for a server.")
                    send(frame(Kind.DATA, chunk))
    except (OSError, BadInput):
        send(frame(Kind.END, b"broken"))
        raise
    send(frame(Kind.END))


def receive_files(receive: Receive, root: Path) -> None:
    """Reads up to the END, even after a failure, so that the next frame is in step."""
    latest, received = receive(), {}
    try:
        while latest[0] == Kind.FILE:
            name, fields = json.loads(latest[1:])
            entry = received[name] = Entry(**fields)
            is_root = name == "." and not entry.link
            if not (is_root or stays_inside(name, entry.link)):
                raise RoundhouseError(f"A file was sent that lies outside {root}.")
            if entry.link:
                write_link(root, name, entry)
                latest = receive()
                continue
            (path := make_way(root, name)).parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                while (latest := receive())[0] == Kind.DATA:
                    file.write(latest[1:])
                if latest == frame(Kind.END, b"broken"):
                    raise RoundhouseError(f"{path} was not sent whole.")
            stamp(path.resolve(), entry)
        stamp_folders(root, received)
    except OSError:
        while latest[0] != Kind.END:
            latest = receive()
        raise


def _files_in(folder: Path, private: bool) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_symlink():
            yield from [] if private else [path]
        elif is_visible(path.name) or not private:
            yield from _files_in(path, private) if path.is_dir() else [path] * path.is_file()
