"""Finds the project that a script or a command lies in, and the folder that it starts in.

The project is the nearest folder around that has `.git` or `pyproject.toml`, short of the home folder.
"""

import os
from pathlib import Path

from scheduler_app.bundled import BASE_DIR
from scheduler_app.spec.ignoring import holds_home, is_ignored

COMMAND = ""  # the entry of a command's bundle
PYPROJECT = "pyproject.toml"
MARKS = (".git", PYPROJECT)


def goes_whole(entry: str) -> bool:
    """Nobody can tell what a command or a shell script reads, so outside a project it takes its folder."""
    return entry == COMMAND or entry.lower().endswith(".sh")


def whole_entry(entry: str) -> str | None:
    """What to pack new code with, for it to take the place of a bundle with this entry."""
    return entry if goes_whole(entry) else None


def absolute(path: Path) -> Path:
    """Links are not resolved, so that they keep their names."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def working_folder(source: Path, *, is_script: bool) -> Path:
    """A script runs from the folder that it was named from, if it lies within that or the same project."""
    if os.path.isdir(source):  # noqa: PTH112 (Path raises on a name that is too long)
        return source
    if not is_script or source.is_absolute() or source.suffix.lower() == ".zip":
        return source.parent
    if ".." not in source.parts:
        return Path()
    project = _marked_around(Path.cwd())
    return Path() if project and absolute(source).is_relative_to(project) else source.parent


def project_of(code: Path, start: Path) -> Path | None:
    """`code` is the script's folder, or where a command starts. What a project ignores is no part of it."""
    if code.is_relative_to(BASE_DIR):  # Our own examples need nothing that a node's worker lacks.
        return None
    for project in filter(None, (_marked_around(start), _marked_around(code))):
        if code.is_relative_to(project) and not is_ignored(code, project):
            return project
    return None


def folders_up(folder: Path, top: Path) -> list[Path]:
    """From `folder` outwards, as far as `top`."""
    return [around for around in (folder, *folder.parents) if around.is_relative_to(top)]


def _marked_around(folder: Path) -> Path | None:
    for around in (folder, *folder.parents):
        if holds_home(around):
            break
        if any(os.path.exists(around / mark) for mark in MARKS):  # noqa: PTH110 (it never raises)
            return around
    return None
