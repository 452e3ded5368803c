"""What `python -c` runs on a node for the `shell` command.

Arguments: a marker that sets our bytes off from a login's, the worker's process id, TERM, and the terminal's
columns and lines, which are 0 without one.

After the marker, both ways carry frames: a kind, a length, and that many bytes. So a new size and the shell's
exit status travel the same on every kind of machine. backends/terminal.py is the other end.
"""

import fcntl
import os
import select
import signal
import struct
import subprocess
import sys
import termios
import threading
from contextlib import suppress
from pathlib import Path

HEAD = struct.Struct("<cI")
TEXT = b"t"  # empty at the end of the input
RESIZE = b"r"  # the columns and lines, in digits
EXIT = b"x"  # the status, in digits


def frame(kind: bytes, payload: bytes) -> bytes:
    return HEAD.pack(kind, len(payload)) + payload


class Shell:
    def __init__(self, columns: int, lines: int) -> None:
        self.has_terminal = columns > 0
        if self.has_terminal:
            self.keys, its_input = os.openpty()
            self.screen, its_output = self.keys, its_input
            self.resize(columns, lines)
        else:
            its_input, self.keys = os.pipe()
            self.screen, its_output = os.pipe()
        self.process = subprocess.Popen(
            [os.environ.get("SHELL", "/bin/sh")],
            stdin=its_input,
            stdout=its_output,
            stderr=its_output,
            start_new_session=True,
            preexec_fn=_take_terminal if self.has_terminal else None,
        )
        for descriptor in {its_input, its_output}:
            os.close(descriptor)

    def resize(self, columns: int, lines: int) -> None:
        fcntl.ioctl(self.keys, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def type(self, text: bytes) -> None:
        if not text and not self.has_terminal:
            os.close(self.keys)
            return
        left = text or b"\nexit\n"
        while left:
            left = left[os.write(self.keys, left) :]

    def read(self) -> bytes:
        """Empty once the shell has ended, even if a program that it left behind still holds its output."""
        while True:
            has_ended = self.process.poll() is not None
            if select.select([self.screen], [], [], 0 if has_ended else 0.1)[0]:
                with suppress(OSError):  # how Linux says that a terminal has closed
                    return os.read(self.screen, 1 << 16)
                return b""
            if has_ended:
                return b""

    def wait(self) -> int:
        status = self.process.wait()
        return status if status >= 0 else 128 - status


def _take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def pass_input(shell: Shell) -> None:
    """The shell is hung up on once the other end has gone."""
    with suppress(OSError), open(0, "rb", closefd=False) as incoming:
        while len(head := incoming.read(HEAD.size)) == HEAD.size:
            kind, length = HEAD.unpack(head)
            payload = incoming.read(length)
            with suppress(OSError):  # It has stopped reading.
                if kind == RESIZE:
                    shell.resize(*map(int, payload.split()))
                else:
                    shell.type(payload)
    with suppress(ProcessLookupError):
        os.killpg(shell.process.pid, signal.SIGHUP)


def main() -> None:
    marker, pid, os.environ["TERM"], columns, lines = sys.argv[1:]
    folder = Path("/proc", pid, "cwd")
    os.chdir(folder if folder.is_dir() else Path.home())
    shell = Shell(int(columns), int(lines))
    threading.Thread(target=pass_input, args=[shell], daemon=True).start()
    with open(1, "wb", closefd=False) as outgoing:
        outgoing.write(marker.encode() + b"+")
        outgoing.flush()
        while shown := shell.read():
            outgoing.write(frame(TEXT, shown))
            outgoing.flush()
        outgoing.write(frame(EXIT, b"%d" % shell.wait()))
    os._exit(0)  # The other thread is still reading.


if __name__ == "__main__":
    main()
