"""Chooses what describes the environment of a script or a command, and sends along what that names."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from scheduler_app.errors import BadInput
from scheduler_app.spec.bundle import refuse_home
from scheduler_app.spec.ignoring import ignoring_in
from scheduler_app.spec.needs import Needs
from scheduler_app.spec.packages import build_inputs, note_own_package, read_package
from scheduler_app.spec.recipe import Recipe
from scheduler_app.spec.requirements import REQUIREMENTS, read_requirements
from scheduler_app.spec.selection import Selection
from scheduler_app.spec.uv_project import LOCK, read_uv_project, root_of

MAX_BYTES = 1 << 30


def read_needs(
    of_header: list[str] | None, folders: Sequence[Path], package: Path | None, top: Path, within: Path | None
) -> Needs:
    """The header counts, or else the first of `folders` with a requirements.txt, or else the package.

    A lock wins over the requirements.txt beside it, which is usually made from it.
    """
    needs = Needs(within)
    if package:
        note_own_package(package, needs)
    if of_header is not None:
        needs.dependencies = of_header
        return needs
    listing = next((folder for folder in folders if (folder / REQUIREMENTS).is_file()), None)
    root = root_of(package, top) if package else None
    is_locked = root is not None and (root / LOCK).is_file()
    if listing and not (listing == package and is_locked):
        read_requirements(listing / REQUIREMENTS, needs)
    elif package and root:
        read_uv_project(package, root, needs)
    elif package:
        read_package(package, needs)
    return needs


def send_along(needs: Needs, selection: Selection) -> Recipe:
    """A file that the environment needs goes even if git ignores it."""
    for package in needs.packages:
        if package == selection.top and not _has_own_build_file(selection):
            refuse_home(package)
            selection.add_folder(package, ignoring_in(package))
        elif not _goes(package, selection):
            selection.add_package(package)
    for path in needs.files:
        selection.add_named(path, MAX_BYTES)
    for path in (*needs.packages, *needs.files):
        if not _goes(path, selection):
            raise BadInput(
                f"The environment needs {path.name}, which would stay behind. "
                "Put it in the project, and name it with --include if it is hidden.",
                "job",
            )
    inputs = [*needs.files, *(path for package in needs.packages for path in build_inputs(package))]
    names = {
        "file": selection.name_of(needs.file) if needs.file else "",
        "inputs": sorted({selection.name_of(path) for path in inputs if _goes(path, selection)}),
    }
    try:
        return Recipe.model_validate(needs.recipe.model_dump() | names)
    except ValidationError:
        text = "The dependencies are too many, or one is too long. List only what the code needs."
        raise BadInput(text, "job") from None


def _has_own_build_file(selection: Selection) -> bool:
    """A lone script does not take its folder, unless `-e .` asks for that."""
    return "pyproject.toml" in selection.files or "setup.py" in selection.files


def _goes(path: Path, selection: Selection) -> bool:
    name = selection.name_of(path)
    return (
        name == "." or name in selection.files or name in selection.folders or selection.is_behind_link(name)
    )
