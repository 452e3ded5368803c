"""The key that opens a depot's door, and its line in this account's authorized_keys.

The key is made here and for one depot, so it gives no machine a way into any other. Its line allows the door
and nothing else: no other command, no terminal and no forwarding.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from scheduler_app.worker import processes
from scheduler_app.worker.depot import door

MARK = b" roundhouse-depot "  # ends each of our lines, with the depot's folder


def door_command(folder: Path) -> list[str]:
    return [sys.executable, "-I", "-S", door.__file__, str(folder)]


class DoorKey:
    """Its methods raise OSError."""

    def __init__(self, folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            path = Path(scratch, "key")
            making = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", str(path)]
            if subprocess.run(making, stdin=subprocess.DEVNULL, check=False).returncode:
                raise OSError("ssh-keygen made no key")
            self.private = path.read_text()
            public = path.with_suffix(".pub").read_text().strip()
        command = f"exec {shlex.join(door_command(folder))}"
        if not command.isprintable() or "\\" in command:
            raise OSError(f"{folder!r} cannot be named in authorized_keys")
        quoted = command.replace('"', '\\"')
        self._line = os.fsencode(f'restrict,command="{quoted}" {public}') + MARK + bytes(folder) + b"\n"
        self._folder = folder
        self._keys = Path.home() / ".ssh" / "authorized_keys"

    def admit(self) -> None:
        """Also again, since a provider may wipe the file."""
        if not (self._keys.exists() and self._line in self._keys.read_bytes()):
            self._keys.parent.mkdir(mode=0o700, exist_ok=True)
            self._keys.touch(0o600)
            self._change(lambda lines: [self._line, *lines])

    def revoke(self) -> None:
        self._change(lambda lines: [line for line in lines if line != self._line])

    def _change(self, change: Callable[[list[bytes]], list[bytes]]) -> None:
        """The file is replaced whole, so that no crash or full disk locks its owner out."""
        keys = self._keys.resolve()
        with processes.locked(self._folder.parent / "keys"):
            lines = [line for line in keys.read_bytes().splitlines(keepends=True) if not self._is_stale(line)]
            draft = keys.with_name(f"{keys.name}.roundhouse")
            try:
                draft.touch(0o600)
                draft.write_bytes(b"".join(change(lines)))
                shutil.copymode(keys, draft)
                draft.replace(keys)
            finally:
                draft.unlink(missing_ok=True)

    def _is_stale(self, line: bytes) -> bool:
        """Of a depot that was killed."""
        _, mark, named = line.rstrip(b"\n").partition(MARK)
        folder = Path(os.fsdecode(named))
        return bool(mark) and (folder == self._folder or not folder.exists()) and line != self._line
