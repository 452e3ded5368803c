"""Reads the dependencies of a script or a command, where its header names none."""

import os
import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from scheduler_app.errors import BadInput, LineError
from scheduler_app.spec.project import PYPROJECT
from scheduler_app.spec.source import MAX_BYTES
from scheduler_app.text import decode

REQUIREMENTS = "requirements.txt"
OWN_PROJECT = re.compile(r"((-e|--editable)[ =]*)?\./?")


def dependencies_in(folders: Sequence[Path], package: Path | None, within: Path | None) -> list[str]:
    """Those of the first requirements.txt in `folders`, or else of the pyproject.toml in `package`.

    No file outside `within` is read, since a zip may have been uploaded.
    """
    own = (lambda: list(_declared(package))) if package else None
    for folder in folders:
        if (folder / REQUIREMENTS).is_file():
            return read_requirements(folder / REQUIREMENTS, within, own=own)
    return own() if own else []


def read_requirements(
    path: Path, within: Path | None, outer: tuple[Path, ...] = (), own: Callable[[], list[str]] | None = None
) -> list[str]:
    """Follows -r. pip's other options would make a node install from wherever the file says.

    Where the project itself gets installed, `own` gives the dependencies that a line `-e .` stands for.
    """
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path.name} is over the limit of 1 MiB. List only what the script needs.", "job")
    found = []
    line = ""
    for number, part in enumerate(decode(path.read_bytes(), path.name).splitlines(), start=1):
        line += re.sub(r"(^|\s)(#.*|--hash[= ]\S+)", "", part).strip()
        if line.endswith("\\"):
            line = f"{line[:-1]} "
            continue
        other = re.fullmatch(r"(?:-r|--requirement)[ =]*(.+)", line)
        named = path.parent / other[1] if other else None
        if named and within and not Path(os.path.normpath(named)).is_relative_to(within):
            raise LineError(path.name, number, "-r names a file outside the zip. Put it inside.", "job")
        if named and named.is_file() and named.resolve() not in outer:
            found += read_requirements(named, within, (*outer, path.resolve()), own)
        elif own and OWN_PROJECT.fullmatch(line):
            found += own()
        elif line.strip():
            try:
                found.append(str(Requirement(line)))
            except InvalidRequirement:
                instead = "" if own else ", or list the dependencies in the script's header instead"
                advice = f"Write lines like peft>=0.10{instead}."
                raise LineError(
                    path.name, number, f"a node cannot install `{line:.80}`. {advice}", "job"
                ) from None
        line = ""
    return found


def _declared(folder: Path) -> Iterator[str]:
    """The dependencies in pyproject.toml."""
    path = folder / PYPROJECT
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{PYPROJECT} is over the limit of 1 MiB. Move data out.", "job")
    try:
        project = tomllib.loads(decode(path.read_bytes(), PYPROJECT)).get("project", {})
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{PYPROJECT} is not TOML: {error}. Mend it.", "job") from None
    lines = project.get("dependencies", []) if isinstance(project, dict) else None
    if not isinstance(lines, list):
        raise BadInput(f'In {PYPROJECT}, write [project] and below it dependencies = ["peft>=0.10"].', "job")
    if isinstance(dynamic := project.get("dynamic"), list) and "dependencies" in dynamic:
        raise BadInput(f"The dependencies of {PYPROJECT} are dynamic. List them in {REQUIREMENTS}.", "job")
    for line in lines:
        try:
            yield str(Requirement(line))
        except (InvalidRequirement, TypeError):
            advice = 'Write each dependency like "peft>=0.10".'
            raise BadInput(f"In {PYPROJECT}, a node cannot install `{line!s:.80}`. {advice}", "job") from None
