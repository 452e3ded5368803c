"""A process on the server that runs one command for one user, with frames on its standard streams.

scheduler_app/management/remote explains the whole.
"""

import io
import json
import logging
import os
import queue
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.core.management import get_commands, load_command_class

from dashboard.accounts import rules
from scheduler_app.disk import noticing_full_disk
from scheduler_app.errors import BadInput, RoundhouseError
from scheduler_app.management.base import BAD_INPUT, INTERRUPTED, NOT_FINISHED, RoundhouseCommand
from scheduler_app.management.caller import Caller, Needs, explained
from scheduler_app.management.remote import frames
from scheduler_app.management.remote.frames import Kind, frame, json_frame
from scheduler_app.models import Experiment

GRACE_SECONDS = 10  # for which a command that prints nothing may go on after its caller has left
logger = logging.getLogger(__name__)


def main(user_id: str, scratch: str) -> int:
    """The server removes `scratch` afterwards, however this process ends."""
    link = Link()
    start = frames.Start.model_validate_json(link.first[1:])
    for name in frames.TERMINAL_VARIABLES:
        os.environ.pop(name, None)
        if (value := start.variables.get(name)) is not None:
            os.environ[name] = value[:100]
    sys.stdin, sys.stdout, sys.stderr = (
        _stream(link, kind, is_terminal)
        for kind, is_terminal in zip((Kind.IN, Kind.OUT, Kind.ERR), start.terminals, strict=True)
    )
    sys.argv = start.argv
    os.chdir(Path.home())  # as after `ssh`, for the paths in a node's ssh line
    return _run(RemoteCaller(User.objects.get(pk=user_id), link, Path(scratch)), start.argv)


def _run(caller: "RemoteCaller", argv: list[str]) -> int:
    """Not by Django's own entry, which would obey --settings and --pythonpath."""
    app = get_commands().get(argv[1])
    command = load_command_class(app, argv[1]) if app else None
    if not isinstance(command, RoundhouseCommand) or not command.needs:
        print("Error: That command is only for the server's own machine.", file=sys.stderr)
        return BAD_INPUT
    command.caller = caller
    try:
        caller.link.listen(caller.scratch)
        with noticing_full_disk():
            command.run_from_argv(argv)
    except RoundhouseError as error:
        print(f"Error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:
        logger.exception("`%s` failed for %s.", argv[1], caller.user)
        print("Error: A fault in Roundhouse. The server's log has more.", file=sys.stderr)
    else:
        return 0
    return NOT_FINISHED


class RemoteCaller(Caller):
    """No name that they give is ever opened here."""

    user: User

    def __init__(self, user: User, link: "Link", scratch: Path) -> None:
        self.user = user
        self.link = link
        self.scratch = scratch

    def check(self, needs: Needs, id: str | None) -> None:
        try:
            if needs == Needs.OWNER:
                rules.check_change(self.user, Experiment.find(id or ""))
            elif needs == Needs.OWNER_WITH_BACKEND:
                rules.check_resume(self.user, Experiment.find(id or ""))
            elif needs == Needs.RENTER:
                rules.check_rent(self.user)
            elif needs != Needs.VIEWER and not self.user.is_staff:
                raise PermissionDenied("Only staff can do that.")
        except PermissionDenied as error:
            raise BadInput(str(error)) from None

    def is_file(self, path: Path) -> bool:
        self._ask("is_file", path)
        return bool(self._answer())

    def writable(self, name: str) -> Path:
        self._ask("writable", name)
        return Path(self._answer())

    @contextmanager
    def reading(self, source: Path, most_bytes: int) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            self._ask("read", source, most_bytes=most_bytes)
            copy = Path(folder, "copy")
            with suppress(RoundhouseError):  # The answer says why.
                frames.receive_files(self.link.replies.get, copy)
            # The last names in its path may carry facts, as those of benchmark logs do.
            names = [part for part in Path(self._answer()).parts[-2:] if part.strip("/.")]
            if not copy.exists():  # It is an empty folder.
                copy.mkdir()
            (named := Path(folder, "named", *names)).parent.mkdir(parents=True, exist_ok=True)
            yield copy.rename(named)

    @contextmanager
    def writing(self, target: Path) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            yield (draft := Path(folder, "draft"))
            if draft.exists():
                self.copy_folder(draft, target)

    def copy_folder(self, source: Path, target: Path) -> None:
        with explained(target):
            self._ask("write", target)
            frames.send_files(self.link.send, source)
            self._answer()

    def _ask(self, to: str, name: str | Path, **more: int) -> None:
        self.link.send(json_frame(Kind.ASK, {"to": to, "name": str(name), **more}))

    def _answer(self) -> Any:
        answer = json.loads(self.link.replies.get()[1:])
        if "refusal" in answer:
            raise BadInput(answer["refusal"])
        if "os_error" in answer:
            raise OSError(None, answer["os_error"])  # With its number, it would pass for our own full disk.
        return answer.get("value")


class Link:
    """Frames to and from the server, each after four bytes of length."""

    def __init__(self) -> None:
        self.incoming = os.fdopen(os.dup(0), "rb")
        self.outgoing = os.fdopen(os.dup(1), "wb")
        # Nothing that this process starts may take part in the frames.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.sending = threading.Lock()
        self.replies: queue.Queue[bytes] = queue.Queue(16)
        self.input: queue.Queue[bytes] = queue.Queue(16)
        self.first = self._read()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A server in the background ignores it.

    def listen(self, scratch: Path) -> None:
        threading.Thread(target=self._listen, args=[scratch], name="link", daemon=True).start()

    def send(self, message: bytes) -> None:
        # Ctrl-C waits for the end of a frame, since half of one would spoil all that follow.
        held = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            with self.sending, suppress(BrokenPipeError):  # The command may finish without its caller.
                self.outgoing.write(len(message).to_bytes(4) + message)
                self.outgoing.flush()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, held)

    def _read(self) -> bytes:
        return self.incoming.read(int.from_bytes(self.incoming.read(4)))

    def _listen(self, scratch: Path) -> None:
        while message := self._read():
            if message[0] == Kind.INTERRUPT:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            elif message[0] == Kind.RESIZE:
                os.environ["COLUMNS"], os.environ["LINES"] = map(str, json.loads(message[1:]))
                signal.raise_signal(signal.SIGWINCH)
            else:
                (self.input if message[0] == Kind.IN else self.replies).put(message)
        time.sleep(GRACE_SECONDS)
        shutil.rmtree(scratch, ignore_errors=True)  # The server may be what has gone.
        os._exit(NOT_FINISHED)


class _RemoteFile(io.RawIOBase):
    def __init__(self, link: Link, kind: Kind, is_terminal: bool) -> None:
        self.link = link
        self.kind = kind
        self.is_terminal = is_terminal
        self.unread = b""

    def isatty(self) -> bool:
        return self.is_terminal

    def readable(self) -> bool:
        return self.kind == Kind.IN

    def writable(self) -> bool:
        return self.kind != Kind.IN

    def readinto(self, buffer: Any) -> int:
        if not self.unread:
            self.link.send(frame(Kind.READ))
            self.unread = self.link.input.get()[1:]
        taken = self.unread[: len(buffer)]
        self.unread = self.unread[len(buffer) :]
        buffer[: len(taken)] = taken
        return len(taken)

    def write(self, data: Any) -> int:
        self.link.send(frame(self.kind, chunk := bytes(data[: frames.CHUNK])))
        return len(chunk)


def _stream(link: Link, kind: Kind, is_terminal: bool) -> io.TextIOWrapper:
    file = _RemoteFile(link, kind, is_terminal)
    buffered = io.BufferedReader(file) if kind == Kind.IN else io.BufferedWriter(file)
    return io.TextIOWrapper(buffered, "utf-8", errors="replace", line_buffering=True)
