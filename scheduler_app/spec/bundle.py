"""Packs a job (a file, a folder or a zip) into one zip whose bytes depend only on its files."""

import ast
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from scheduler_app.errors import BadInput
from scheduler_app.spec.outline import Outline, module_paths, parse, read_outline

MAX_BYTES = 2 << 30
MAX_FILES = 20_000
FOLDER_ENTRY = "job.py"
CLUTTER = {"__pycache__", "__MACOSX", "node_modules"}


@dataclass(frozen=True)
class Bundle:
    name: str
    entry: str
    outline: Outline


def pack(source: Path, target: Path) -> Bundle:
    if source.is_dir():
        return _pack_folder(source, source.resolve().name, target)
    if not source.is_file():
        raise BadInput(f"{source} is not a file. Give a .py file, or a folder or zip with job.py.", "job")
    if source.suffix.lower() == ".zip":
        with tempfile.TemporaryDirectory() as scratch:
            return _pack_folder(_unzip(source, Path(scratch)), source.stem, target)
    if source.suffix.lower() != ".py":
        raise BadInput(f"{source.name} is not a job. Give a .py file, or a folder or zip with job.py.", "job")

    folder = source.parent
    outline = _outline(folder, source.name)
    _write(folder, [*_imported(folder, source.name), *_included(folder, outline.include)], target)
    name = folder.resolve().name if source.name == FOLDER_ENTRY else source.stem
    return Bundle(name, source.name, outline)


def _pack_folder(folder: Path, name: str, target: Path) -> Bundle:
    if not (folder / FOLDER_ENTRY).is_file():
        raise BadInput(f"{name} has no {FOLDER_ENTRY} at its top. Give the main file that name.", "job")
    outline = _outline(folder, FOLDER_ENTRY)
    _write(folder, _visible_files(folder), target, also=_included(folder, outline.include))
    return Bundle(name, FOLDER_ENTRY, outline)


def _outline(folder: Path, entry: str) -> Outline:
    return read_outline(
        entry, lambda path: (folder / path).read_bytes() if (folder / path).is_file() else None
    )


def _visible_files(folder: Path) -> Iterator[Path]:
    """Leaves out hidden files, which often hold secrets, and virtual environments."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [
            name for name in folders if _is_visible(name) and not Path(parent, name, "pyvenv.cfg").exists()
        ]
        yield from (Path(parent, name) for name in files if _is_visible(name))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in CLUTTER


def _imported(folder: Path, entry: str) -> list[Path]:
    found, waiting = set(), [entry]
    while waiting:
        path = waiting.pop()
        if path in found or not (folder / path).is_file():
            continue
        found.add(path)
        for node in ast.walk(parse(path, (folder / path).read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                parent, level = getattr(node, "module", None), getattr(node, "level", 0)
                for alias in node.names:
                    waiting += module_paths(path, f"{parent}.{alias.name}" if parent else alias.name, level)
    return [folder / path for path in found]


def _included(folder: Path, globs: list[str]) -> Iterator[Path]:
    for glob in globs:
        if not glob.strip("./") or Path(glob).is_absolute() or ".." in Path(glob).parts:
            raise BadInput(f"include cannot be {glob!r}. Name files inside the job's folder.", "job")
        try:
            matches = list(folder.glob(glob))
        except ValueError as error:
            raise BadInput(f"include cannot be {glob!r}. {error}.", "job") from None
        if not matches:
            raise BadInput(
                f"include names {glob}, but no such file is beside the job. To upload both, zip them.", "job"
            )
        for match in matches:
            yield from _visible_files(match) if match.is_dir() else [match]


def _write(folder: Path, files: Iterable[Path], target: Path, also: Iterable[Path] = ()) -> None:
    sizes: dict[Path, int] = {}
    total = 0
    for group in (files, also):
        for path in group:
            if path not in sizes and path.is_file():
                sizes[path] = path.stat().st_size
                total += sizes[path]
                _check_limits(len(sizes), total)
    with zipfile.ZipFile(target, "w") as bundle:
        for path in sorted(sizes):
            member = zipfile.ZipInfo(path.relative_to(folder).as_posix())
            member.compress_type, member.file_size = zipfile.ZIP_DEFLATED, sizes[path]
            with path.open("rb") as reader, bundle.open(member, "w") as writer:
                shutil.copyfileobj(reader, writer)


def _check_limits(files: int, size: int) -> None:
    if files > MAX_FILES or size > MAX_BYTES:
        limit = f"{MAX_FILES:,} files" if files > MAX_FILES else "2 GiB"
        raise BadInput(f"The job is over the limit of {limit}. Let prepare() download large data.", "job")


def _unzip(source: Path, scratch: Path) -> Path:
    try:
        with zipfile.ZipFile(source) as archive:
            members = archive.infolist()
            _check_limits(len(members), sum(member.file_size for member in members))
            for member in members:
                member.filename = member.filename.replace("\\", "/")
                path = PurePosixPath(member.filename)
                if path.is_absolute() or ".." in path.parts:
                    raise BadInput(
                        f"{source.name} would unpack {path} outside its folder. Zip it anew.", "job"
                    )
                archive.extract(member, scratch)
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError, ValueError) as error:
        raise BadInput(f"{source.name} cannot be unpacked ({error}). Zip it anew.", "job") from None
    top = [path for path in scratch.iterdir() if _is_visible(path.name)]
    return top[0] if len(top) == 1 and top[0].is_dir() else scratch
