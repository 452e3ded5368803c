"""Packs a job (a file, a folder or a zip) into one zip whose bytes depend only on its files.

A job takes no project along. It names its data and writes to `output_dir`, so what it needs is known.
"""

import os
import shutil
import stat
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from scheduler_app.errors import BadInput
from scheduler_app.protocol.files import folders_of
from scheduler_app.spec.archive import unzip
from scheduler_app.spec.contents import Contents, Layout, Text
from scheduler_app.spec.data import with_header
from scheduler_app.spec.ignoring import holds_home
from scheduler_app.spec.outline import Outline, read_outline
from scheduler_app.spec.project import absolute
from scheduler_app.spec.recipe import Dependency, Recipe
from scheduler_app.spec.references import Root, imported, surely_imported
from scheduler_app.spec.selection import Selection
from scheduler_app.spec.settings import Settings
from scheduler_app.spec.source import read_source

FOLDER_ENTRY = "job.py"
COPY_BYTES = 1 << 20


@dataclass(frozen=True)
class Bundle:
    name: str
    entry: str
    outline: Outline
    commit: str = ""
    branch: str = ""


class Label(BaseModel):
    """What a server must be told of a bundle that was packed elsewhere. The rest it reads for itself."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field(min_length=1, max_length=255)
    entry: str = Field(max_length=255)  # A command has none.
    commit: str = Field("", max_length=80)
    branch: str = Field("", max_length=255)
    # Only a script has these. Its requirements.txt need not be in the bundle.
    dependencies: list[Dependency] | None = None
    recipe: Recipe = Recipe()
    include: list[Text] = []
    layout: Layout = Layout()
    contents: Contents = Contents()
    # With a base, the zip has only what differs from that earlier snapshot, which also has the `removed`.
    base: str = Field("", pattern="^([0-9a-f]{64})?$")
    removed: list[Text] = []

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        outline = bundle.outline
        own = {name: getattr(bundle, name) for name in ("name", "entry", "commit", "branch")}
        packing = {name: getattr(outline, name) for name in ("recipe", "include", "layout", "contents")}
        return cls(**own, **packing, dependencies=outline.dependencies if outline.is_script else None)


@dataclass(frozen=True)
class Wishes:
    """What the settings and this machine add to the code."""

    data: Mapping[str, str] = field(default_factory=dict)  # Paths by name. They travel apart.
    include: Sequence[str] = ()
    search: Sequence[Path] = ()  # where modules are also looked for

    def data_places(self, outline: Outline, start: Path) -> list[str]:
        """The paths that are data, or that data takes the place of. The header may name more."""
        data = with_header(outline.settings, start, self.data)
        return [*data.values(), *(str(absolute(start / name)) for name in data)]

    def patterns(self, outline: Outline) -> list[str]:
        of_header = Settings.parse({"include": outline.settings.get("include", [])}).include
        return list(dict.fromkeys([*of_header, *self.include]))


def python_path() -> list[Path]:
    paths = (Path(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry)
    return [path for path in paths if path.name not in ("site-packages", "dist-packages")]


def pack(source: Path, target: Path, wishes: Wishes = Wishes()) -> Bundle:
    if source.is_dir():
        return _pack_folder(source, source.resolve().name, target, wishes)
    if not source.is_file():
        raise BadInput(f"{source} is not a file. Give a .py file, or a folder or zip with job.py.", "job")
    if source.suffix.lower() == ".zip":
        with tempfile.TemporaryDirectory() as scratch:
            return _pack_folder(unzip(source, Path(scratch)), source.stem, target, wishes)
    if source.suffix.lower() != ".py":
        raise BadInput(f"{source.name} is not a job. Give a .py file, or a folder or zip with job.py.", "job")
    name = source.parent.resolve().name if source.name == FOLDER_ENTRY else source.stem
    return Bundle(name, source.name, _write_job(source, target, wishes, takes_folder=False))


def _pack_folder(folder: Path, name: str, target: Path, wishes: Wishes) -> Bundle:
    if not (folder / FOLDER_ENTRY).is_file():
        likely = (path for path in sorted(folder.glob("*.py")) if b"make_model" in (read_source(path) or b""))
        main = next((path.name for path in likely), "the main file")
        raise BadInput(f"{name} has no {FOLDER_ENTRY} at its top. Give {main} that name.", "job")
    refuse_home(folder)
    return Bundle(name, FOLDER_ENTRY, _write_job(folder / FOLDER_ENTRY, target, wishes, takes_folder=True))


def _write_job(main: Path, target: Path, wishes: Wishes, *, takes_folder: bool) -> Outline:
    folder = absolute(main.parent)
    outline = outline_of_job(folder, main.name)
    selection = Selection(folder, folder, wishes.data_places(outline, folder), keeps_links=False)
    roots = [Root(path, PurePosixPath()) for path in (folder, *wishes.search)]
    for module in (surely_imported if takes_folder else imported)(main.name, roots):
        selection.add_code(module.name, module.path)
    if takes_folder:
        selection.add_folder(folder)
    include = wishes.patterns(outline)
    selection.add_included(include)
    contents = selection.finish()
    write_bundle(selection.files, selection.links, selection.folders, target)
    worth_telling = contents if contents.left_behind else Contents()
    return outline.model_copy(update={"include": include, "contents": worth_telling})


def outline_of_job(folder: Path, entry: str) -> Outline:
    return read_outline(entry, lambda path: read_source(folder / path))


def refuse_home(folder: Path) -> None:
    if holds_home(folder):
        raise BadInput(
            f"The whole folder would go along, and {folder.resolve()} holds all your files. "
            "Put the project in a folder of its own, and start it there.",
            "job",
        )


def write_bundle(files: Mapping[str, str], links: Mapping[str, str], folders: set[str], target: Path) -> None:
    """Only Python is compressed here. The rest may be large, and is packed at each try but sent only once."""
    implied = {folder for name in (*files, *links, *folders) for folder in folders_of(name)}
    empty = {f"{name}/" for name in folders - implied}
    with zipfile.ZipFile(target, "w") as bundle:
        for name in sorted([*files, *links, *empty], key=lambda name: name.split("/")):
            if os.fsencode(name).decode(errors="ignore") != name:
                raise BadInput(f"The name of {name!a} is not UTF-8. Rename that file.", "job")
            member = zipfile.ZipInfo(name)
            if name in files:
                _write_file(bundle, member, Path(files[name]))
            else:
                member.external_attr = ((stat.S_IFLNK if name in links else stat.S_IFDIR) | 0o755) << 16
                bundle.writestr(member, os.fsencode(links.get(name, "")))


def _write_file(bundle: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> None:
    status = path.stat()
    member.file_size = status.st_size
    if status.st_mode & stat.S_IXUSR:
        member.external_attr = (stat.S_IFREG | 0o755) << 16
    source = None
    if member.filename.lower().endswith(".py"):
        member.compress_type = zipfile.ZIP_DEFLATED
        source = read_source(path)
    with BytesIO(source) if source else path.open("rb") as reader, bundle.open(member, "w") as writer:
        shutil.copyfileobj(reader, writer, COPY_BYTES)


def own_or_example(path: Path, name: str, examples: Mapping[str, Path]) -> Path:
    """The user's code at `path` wins over the example `name`, but a folder of data called mnist does not."""
    return examples[name] if name in examples and not (path.is_file() or any(path.rglob("*.py"))) else path
