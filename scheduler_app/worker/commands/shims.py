"""Puts the worker's Python, and the console scripts that it can see, first on a command's PATH.

Each is a line of sh. It runs the script in the worker's Python, which may have packages that the script's own
lacks. And it puts our startup folder back on PYTHONPATH, which shell scripts often overwrite.
"""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

STARTUP = Path(__file__).with_name("startup")


def write_shims(folder: Path) -> None:
    commands = {
        name: [sys.executable] for name in ("python", "python3", "python{}.{}".format(*sys.version_info))
    }
    for script in _console_scripts():
        commands.setdefault(script.name, [sys.executable, str(script)])
    folder.mkdir(exist_ok=True)
    path = f'{shlex.quote(str(STARTUP))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    for name, command in commands.items():
        (folder / name).write_text(f'#!/bin/sh\nPYTHONPATH={path} exec {shlex.join(command)} "$@"\n')
        (folder / name).chmod(0o755)


def _console_scripts() -> Iterator[Path]:
    """Those beside each folder of packages, in the order of the imports."""
    packages = [Path(entry) for entry in sys.path if entry.endswith("-packages")]
    prefixes = [folder.parents[2] for folder in packages if len(folder.parents) > 3]
    for prefix in prefixes:
        if prefix != Path("/usr"):  # the system's own tools need the system's Python
            yield from filter(is_python, sorted(prefix.glob("bin/*")))


def is_python(script: Path) -> bool:
    with suppress(OSError), script.open("rb") as file:
        start = file.read(400)
        first_line = start.partition(b"\n")[0]
        # pip writes the second form where the path is too long for a first line.
        return first_line.startswith(b"#!") and (b"python" in first_line or b"'''exec'" in start)
    return False
