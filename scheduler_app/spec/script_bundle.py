"""Packs a script or a command, with the project that it lies in.

Outside a project, a folder, a command and a shell script take their whole folder. A lone Python script may
lie among anything, so it takes only what it imports or names.
"""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from scheduler_app.errors import BadInput
from scheduler_app.spec.archive import is_visible, unzip
from scheduler_app.spec.bundle import Bundle, Wishes, refuse_home, write_bundle
from scheduler_app.spec.contents import Layout
from scheduler_app.spec.environment import read_needs, send_along
from scheduler_app.spec.ignoring import holds_home, ignoring_in
from scheduler_app.spec.needs import Needs
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.packages import is_package
from scheduler_app.spec.project import (
    COMMAND,
    absolute,
    folders_up,
    goes_whole,
    project_of,
    working_folder,
)
from scheduler_app.spec.references import (
    Root,
    hydra_targets,
    imported,
    named_in_arguments,
    named_in_code,
    surely_imported,
)
from scheduler_app.spec.scripts import dependencies_in_header, outline_of_script
from scheduler_app.spec.selection import Selection

SCRIPT_ENTRIES = ("train.py", "main.py", "__main__.py")
GENERIC_NAMES = (COMMAND, "run.sh", "train.sh", "main.sh", *SCRIPT_ENTRIES)
# More than this is data, and is not taken along unasked.
MAX_BYTES_BY_CODE = 100 << 20
MAX_BYTES_BY_ARGUMENT = 1 << 30


@dataclass(frozen=True)
class Place:
    """Where the code lies. The paths are absolute."""

    start: Path
    entry: str  # from the start
    whole: Path | None  # the folder that goes whole
    upload: Path | None = None  # Nothing outside it may be read.

    @property
    def code(self) -> Path:
        return absolute(self.start / self.entry).parent if self.entry else self.start

    @property
    def top(self) -> Path:
        """It is the start if that lies above the project."""
        return self.whole if self.whole and self.start.is_relative_to(self.whole) else self.start

    @property
    def package(self) -> Path | None:
        around = folders_up(self.code, self.whole) if self.whole else []
        return next((folder for folder in around if is_package(folder)), None)

    def name_of(self, folder: Path) -> str:
        return folder.relative_to(self.top).as_posix()

    def needs(self) -> Needs:
        """The nearest list counts, and none above the package's own."""
        around = folders_up(self.code, self.package or self.whole or self.code)
        folders = around if self.package else [self.code, self.start, *around]
        of_header = None if goes_whole(self.entry) else dependencies_in_header(self.start, self.entry)
        return read_needs(of_header, folders, self.package, self.whole or self.top, self.upload)


def pack_script(
    source: Path,
    args: Sequence[str],
    target: Path,
    wishes: Wishes,
    *,
    entry: str | None = None,
    uploaded: bool = False,
) -> Bundle:
    """`source` is a script, a folder or a zip. An `entry` is COMMAND, or a shell script in the last two."""
    suffix = "" if source.is_dir() else source.suffix.lower()
    if suffix == ".zip":
        with tempfile.TemporaryDirectory() as scratch:
            folder = unzip(source, Path(scratch))
            if entry is not None and folder != Path(scratch) and (folder / "__init__.py").exists():
                folder = folder.parent  # A lone package is no wrapping around the project.
            place = Place(folder, _entry_in(folder, source.stem, entry), folder, Path(scratch))
            return _pack(place, source.stem, args, target, wishes)
    if source.is_dir():
        start = absolute(source)
        entry = _entry_in(start, start.name, entry)
    elif entry == COMMAND:
        raise BadInput(f"A command runs in a folder, and {source.name} is none. Give a folder or zip.", "job")
    elif suffix in (".py", ".sh") and source.is_file():
        start = absolute(working_folder(source, is_script=True))
        entry = os.path.relpath(source, start)
    else:
        raise BadInput(f"{source.name} is not a script. Give a .py or .sh file, or a folder or zip.", "job")
    own_folder = None if suffix == ".py" else start
    place = Place(start, entry, own_folder, start if uploaded else None)
    if not uploaded:
        place = replace(place, whole=project_of(place.code, start) or own_folder)
    if not place.code.is_relative_to(place.top):
        place = Place(place.code, Path(entry).name, None if suffix == ".py" else place.code)
    named_after = start if goes_whole(entry) else place.code
    name = named_after.resolve().name if source.is_dir() or source.name in GENERIC_NAMES else source.stem
    return _pack(place, name or source.stem, args, target, wishes)


def outline_of_command(entry: str, dependencies: list[str]) -> Outline:
    """Also of a shell script."""
    return Outline(is_script=True, is_command=entry == COMMAND, dependencies=dependencies)


def _entry_in(folder: Path, name: str, given: str | None) -> str:
    if given is not None:
        if given != COMMAND and not os.path.isfile(folder / given):  # noqa: PTH113 (it never raises)
            raise BadInput(f"The folder lacks the script {given}. Put it there.", "job")
        return given
    scripts = [path.name for path in folder.glob("*.py") if is_visible(path.name)]
    entries = scripts if len(scripts) == 1 else [entry for entry in SCRIPT_ENTRIES if entry in scripts]
    if not entries:
        raise BadInput(f"{name} has no train.py or main.py at its top. Give the script that name.", "job")
    return entries[0]


def _pack(place: Place, name: str, args: Sequence[str], target: Path, wishes: Wishes) -> Bundle:
    start, entry, whole = place.start, place.entry, place.whole
    if not place.code.is_relative_to(place.top):
        raise BadInput(f"The folder lacks the script {entry}. Put it there.", "job")
    if whole:
        refuse_home(whole)
    is_python = not goes_whole(entry)
    outline = outline_of_script(start, entry) if is_python else Outline()
    needs = place.needs()
    layout = _layout(place, wishes.search)
    include = wishes.patterns(outline)

    selection = Selection(place.top, start, wishes.data_places(outline, start), keeps_links=True)
    if whole:
        # Whoever made a zip has chosen its files.
        selection.add_folder(whole, None if place.upload else ignoring_in(whole))
    if entry:
        selection.add_code(layout.from_top(entry), start / entry)
    for path in named_in_arguments(args, dict.fromkeys([start, place.code]), by_keys=not whole):
        if not place.upload or path.is_relative_to(start):
            selection.add_named(path, MAX_BYTES_BY_ARGUMENT)
    if is_python:
        (_add_from_python_path if whole else _add_what_it_needs)(selection, place, wishes.search)
    selection.add_included(include)
    recipe = send_along(needs, selection)
    if whole != place.top:
        selection.leave_the_rest()
    if start != place.top:
        selection.folders.add(layout.start)
    contents = selection.finish((name if place.upload else whole.name) if whole else "")
    write_bundle(selection.files, selection.links, selection.folders, target)

    if not is_python:
        outline = outline_of_command(entry, needs.dependencies)
    environment = {"dependencies": needs.dependencies, "recipe": recipe}
    packing = {"include": include, "layout": layout, "contents": contents}
    return Bundle(name, entry, outline.model_copy(update=environment | packing))


def _layout(place: Place, search: Sequence[Path]) -> Layout:
    if not place.name_of(place.code).isprintable() or not place.name_of(place.start).isprintable():
        raise BadInput(f"The folder {str(place.code)!a} has no plain name. Rename it.", "job")
    inside = [
        folder for folder in map(absolute, search) if place.whole and folder.is_relative_to(place.whole)
    ]
    return Layout(
        start=place.name_of(place.start),
        package=place.name_of(place.package) if place.package else None,
        python_path=list(map(place.name_of, inside)),
    )


def _roots(place: Place, search: Sequence[Path]) -> list[Root]:
    """Modules from folders that do not go along are put beside the script."""
    beside = PurePosixPath(place.name_of(place.code))
    roots = [Root(place.code, beside), Root(place.start, PurePosixPath(place.name_of(place.start)))]
    for folder in map(absolute, search):
        goes_along = place.whole and folder.is_relative_to(place.whole)
        roots.append(Root(folder, PurePosixPath(place.name_of(folder)) if goes_along else beside))
    return roots


def _add_from_python_path(selection: Selection, place: Place, search: Sequence[Path]) -> None:
    """Following the imports also refuses a syntax error, before anything is rented."""
    assert place.whole
    has_others = not all(absolute(folder).is_relative_to(place.whole) for folder in search)
    for module in (imported if has_others else surely_imported)(
        Path(place.entry).name, _roots(place, search)
    ):
        if not module.path.is_relative_to(place.whole):
            selection.add_code(module.name, module.path)


def _add_what_it_needs(selection: Selection, place: Place, search: Sequence[Path]) -> None:
    script = Path(place.entry).name
    roots = _roots(place, search)
    for path in named_in_code(imported(script, roots), dict.fromkeys([place.start, place.code])):
        # Any word in the code might be the name of a folder such as Documents.
        is_personal = path.is_dir() and holds_home(path.parent)
        if path.is_relative_to(place.top) and not is_personal:
            selection.add_named(path, MAX_BYTES_BY_CODE)
    for module in imported(script, roots, hydra_targets(selection.files.values())):
        selection.add_code(module.name, module.path)
