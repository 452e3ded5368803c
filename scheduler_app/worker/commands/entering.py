"""Puts the worker's process where the user's shell was: in the same folder, with the same imports."""

from __future__ import annotations

import os
from pathlib import Path

from scheduler_app.protocol import messages as m
from scheduler_app.worker.commands.watching import BRIEF


def enter_project(setup: m.Setup, workspace: m.Workspace) -> list[str]:
    """Returns the folders that imports must search. The Pythons that this process starts get them too."""
    os.chdir(Path(workspace.folder, setup.start_folder))
    searched = [str(Path(workspace.folder, folder)) for folder in setup.python_path]
    if searched:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*searched, os.environ.get("PYTHONPATH")]))
    os.environ.setdefault("HYDRA_FULL_ERROR", "1")  # or Hydra swallows the exception, and prints a hint
    os.environ[BRIEF] = workspace.watching
    return searched
