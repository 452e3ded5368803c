"""A virtual environment on a node, and the programs that are run to fill it."""

from __future__ import annotations

import importlib.util
import os
import shlex
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

INHERITED = "~inherited.pth"  # Python reads these files by name, and what is inherited must come last.
LAST_LINES = 4
LONGEST_LINE = 400


class BuildFailed(Exception):
    def __init__(self, message: str, *, job_at_fault: bool = False) -> None:
        super().__init__(message)
        self.job_at_fault = job_at_fault


class Environment:
    def __init__(self, folder: Path, variables: dict[str, str], show: Callable[[str], None]) -> None:
        self.folder = folder
        self.bin = folder / "bin"
        self.python = str(self.bin / "python")
        self.show = show
        self.variables = (
            os.environ | {"PYTHONUNBUFFERED": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"} | variables
        )
        self.variables["VIRTUAL_ENV"] = str(folder)
        self.variables["PATH"] = os.pathsep.join([str(self.bin), self.variables.get("PATH", os.defpath)])
        self._last_lines: deque[str] = deque(maxlen=LAST_LINES)

    @property
    def site_packages(self) -> Path:
        return next(self.folder.glob("lib/*/site-packages"))

    @property
    def inherits(self) -> bool:
        return (self.site_packages / INHERITED).exists()

    @property
    def last_words(self) -> str:
        """Of the last program that was run."""
        return "".join(["\n", *self._last_lines]).rstrip()

    def create(self) -> None:
        """The node's own packages stay visible, so a torch that suits its GPU is not downloaded again."""
        shares_pip = importlib.util.find_spec("pip") is not None
        inherited = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
        self.create_over(sys.executable, inherited, with_pip=not shares_pip)

    def create_over(self, python: str, inherited: list[str], *, with_pip: bool = False) -> None:
        options = [] if with_pip else ["--without-pip"]
        if self.run([python, "-S", "-m", "venv", *options, str(self.folder)]):
            raise BuildFailed(f"{python} cannot make a virtual environment. Install python3-venv there.")
        lines = [f"import site; site.addsitedir({path!r})\n" for path in inherited]
        (self.site_packages / INHERITED).write_text("".join(lines))
        for name in ("pip", "pip3"):  # or the node's own would be found, and install into the node's Python
            self.write_command(name, ["-m", "pip"])

    def write_command(self, name: str, arguments: list[str]) -> None:
        """A program that runs this Python with those arguments."""
        (self.bin / name).write_text(f'#!/bin/sh\nexec {shlex.join([self.python, *arguments])} "$@"\n')
        (self.bin / name).chmod(0o755)

    def own_packages(self) -> Iterator[metadata.Distribution]:
        """Those that are not inherited."""
        return map(metadata.PathDistribution, sorted(self.site_packages.glob("*.dist-info")))

    def own_version(self, name: str) -> str | None:
        records = self.site_packages.glob(f"{name}-*.dist-info")
        return next((metadata.PathDistribution(record).version for record in records), None)

    def install(self, arguments: list[str], folder: Path | None = None) -> bool:
        pip = [self.python, "-m", "pip", "install", "--no-input", "--progress-bar", "off"]
        return self.run([*pip, *arguments], folder) == 0

    def run(self, command: list[str], folder: Path | None = None) -> int:
        self._last_lines.clear()
        with subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=self.variables | {"PWD": str(folder or Path.cwd())},
        ) as process:
            for line in process.stdout or ():
                if line.startswith("Requirement already satisfied"):  # pip says so of dozens
                    continue
                self.show(line)
                # A line is not cut, since half of a secret would not be masked.
                if line.strip() and len(line) <= LONGEST_LINE:
                    self._last_lines.append(line)
        return process.returncode
