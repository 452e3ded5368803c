"""Names for what lies a little above the project, as `../models` and `../data` do.

On a node the project lies `LEVELS` folders deep in folders of its own. A name never has `..` in it, neither
in a snapshot nor among a run's files. Each step up is written as the folder `_outside` instead.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from scheduler_app.protocol.files import Entry, entries

LEVELS = 2
OUTSIDE = "_outside/"
NEST = "job"  # the name of the project's folder on a node, and of those around it
_STEPS_UP = re.compile(rf"(\.\./){{0,{LEVELS}}}")
_STEPS_OUTSIDE = re.compile(rf"({OUTSIDE}){{0,{LEVELS}}}")


def name_for(path: str) -> str:
    """`path` is relative to the project. If it goes up too far, the name still has `..` in it."""
    return _replace_steps(_STEPS_UP, path, "../", OUTSIDE)


def path_for(name: str) -> str:
    return _replace_steps(_STEPS_OUTSIDE, name, OUTSIDE, "../")


def is_in_the_way(name: str) -> bool:
    """Whether it would lead back into the folders that hold the project."""
    return name.startswith(OUTSIDE) and path_for(name).lstrip("./").partition("/")[0] == NEST


def entries_around(project: Path, left_out: Collection[str] = ()) -> Iterator[tuple[str, Entry]]:
    """The files and links of the project, and of the folders around it."""
    yield from entries(project, left_out)
    for level in range(1, LEVELS + 1):
        prefix = OUTSIDE * level
        passed_over = {NEST, *(name.removeprefix(prefix) for name in left_out if name.startswith(prefix))}
        yield from (
            (prefix + name, entry) for name, entry in entries(project.parents[level - 1], passed_over)
        )


def place_of(project: Path, name: str) -> tuple[Path, str]:
    """The folder that a name lies in, and its name from there."""
    path = path_for(name)
    while path.startswith("../"):
        project = project.parent
        path = path.removeprefix("../")
    return project, path


def _replace_steps(steps: re.Pattern[str], text: str, old: str, new: str) -> str:
    return steps.sub(lambda found: found[0].replace(old, new), text, count=1)
