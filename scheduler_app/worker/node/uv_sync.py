"""Has uv install a project as `uv sync` would, but for a torch that the node has already."""

from __future__ import annotations

import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from scheduler_app.worker.node.environment import BuildFailed, Environment
from scheduler_app.worker.node.torch_limits import BUILT_FOR_ONE_TORCH, has_torch, is_met, names_torch
from scheduler_app.worker.resources import installed_version

UV = "uv>=0.8"
NAME = re.compile(r"[A-Za-z\d][\w.-]*")


class Uv:
    def __init__(self, environment: Environment, project: Path) -> None:
        self.environment = environment
        self.project = project
        self.program = ""

    def create_environment(self, tools: Environment, pythons: str) -> None:
        """If the project rules out the node's Python, uv brings another, which inherits nothing."""
        environment = self.environment
        tools.create()
        if not (is_met(UV) or tools.install([UV])):
            raise BuildFailed(f"pip could not install uv. Check the node's network.{tools.last_words}")
        finding = [tools.python, "-c", "import uv; print(uv.find_uv_bin())"]
        self.program = subprocess.check_output(finding, text=True).strip()
        if not pythons or is_met(f"python{pythons}", lambda _: platform.python_version()):
            environment.create()
        else:
            self._run(["venv", "--seed", "--python", pythons, str(environment.folder)])
        environment.variables["UV_PROJECT_ENVIRONMENT"] = str(environment.folder)
        environment.variables["UV_PYTHON"] = environment.python

    def sync(self, pins: list[str], limits: list[str], *, has_lock: bool) -> None:
        if not has_lock:
            self._prefer_a_torch(pins, limits)
        self._run(["lock"])  # As at home, a lock is changed only if pyproject.toml has outrun it.
        spared = [f"--no-install-package={name}" for name in sorted(self._of_the_nodes_torch())]
        self._run(["sync", "--frozen", "--inexact", *spared])
        with suppress(FileExistsError):  # The project may depend on uv.
            (self.environment.bin / "uv").symlink_to(self.program)

    def _prefer_a_torch(self, pins: list[str], limits: list[str]) -> None:
        """uv would take the newest. If the project or its index does not allow ours, it still does."""
        wishes = limits
        if self.environment.inherits and has_torch() and all(map(is_met, [*pins, *limits])):
            wishes = [f"torch=={str(installed_version('torch')).partition('+')[0]}"]
        if wishes:
            self._ask(["lock", *(f"--upgrade-package={wish}" for wish in wishes)])

    def _of_the_nodes_torch(self) -> set[str]:
        """If that is the locked one: it, and the CUDA libraries and all else that only it needs."""
        locked = self._locked()
        pins = list(filter(names_torch, locked))
        if not (self.environment.inherits and pins and all(map(is_met, pins))):
            return set()
        unmet = _names([line for line in locked if not is_met(line)])
        kin = set(BUILT_FOR_ONE_TORCH) - unmet
        return (_names(locked) - _names(self._locked("--prune=torch"))) | kin

    def _locked(self, *options: str) -> list[str]:
        listing = self._ask(["export", "--frozen", "--no-hashes", *options])
        return [line for line in listing.splitlines() if NAME.match(line)]

    def _ask(self, arguments: list[str]) -> str:
        variables = self.environment.variables
        return subprocess.run(
            [self.program, *arguments], cwd=self.project, env=variables, capture_output=True, text=True
        ).stdout

    def _run(self, arguments: list[str]) -> None:
        if self.environment.run([self.program, *arguments], self.project):
            raise BuildFailed(
                "uv could not install the project. Check that `uv sync` works without its hidden and ignored "
                f"files, and the node's network.{self.environment.last_words}",
                job_at_fault=True,
            )


def _names(lines: list[str]) -> set[str]:
    return {found[0] for found in map(NAME.match, lines) if found}
