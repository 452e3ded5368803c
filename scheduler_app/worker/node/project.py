"""Installs the project of a script or a command, so that its package and its console scripts are found."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from scheduler_app.worker.node.environment import BuildFailed, _run

# A project that takes its version from git has no history here to take it from.
VERSION_WITHOUT_GIT = ("SETUPTOOLS_SCM_PRETEND_VERSION=0.0.0", "PDM_BUILD_SCM_VERSION=0.0.0")


def install_project(python: str, folder: Path, target: Path, show: Callable[[str], None]) -> bool:
    """Puts it in `target` without its dependencies, and its scripts in `target/bin`. False if it has none."""
    tables = _tables(folder / "pyproject.toml")
    if "project" not in tables:
        return False
    shutil.rmtree(target, ignore_errors=True)
    pip = [python, "-m", "pip", "install", "--no-input", "--progress-bar", "off", "--no-deps"]
    with tempfile.TemporaryDirectory() as scratch:
        # Builds write beside the source, and what is written in the folder would pass for the run's files.
        copy = shutil.copytree(folder, Path(scratch, "project"), symlinks=True)
        if _run(["env", *VERSION_WITHOUT_GIT, *pip, "--target", str(target), str(copy)], show):
            return True
    if tables.isdisjoint(["build-system", "project.scripts"]):  # as `uv init` writes it for loose files
        show("The project is no package that pip can build, so it runs from its folder.\n")
        return False
    raise BuildFailed(
        "pip could not install the project of pyproject.toml. Check that `pip install .` works without its "
        "hidden and ignored files, and that the node reaches the build's requirements. Its output says more.",
        job_at_fault=True,
    )


def _tables(path: Path) -> set[str]:
    """The headings of a TOML file. Python 3.10 has nothing that reads TOML."""
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    headings = re.findall(r"^[ \t]*\[([^\[\]\n]+)\]", text, re.MULTILINE)
    return {re.sub(r"""[\s"']""", "", heading) for heading in headings}
