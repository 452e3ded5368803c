"""Packs a job (a file, a folder or a zip) into one zip whose bytes depend only on its files."""

import ast
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from io import BytesIO
from itertools import chain
from pathlib import Path

from scheduler_app.errors import BadInput
from scheduler_app.spec.archive import check_limits, is_visible, unzip
from scheduler_app.spec.outline import Outline, read_outline
from scheduler_app.spec.source import module_paths, parse, read_source

FOLDER_ENTRY = "job.py"
# Only this much of a folder's modules is checked. A mistake in the rest shows on the worker.
MAX_CHECKED_BYTES = 4 << 20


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
            return _pack_folder(unzip(source, Path(scratch)), source.stem, target)
    if source.suffix.lower() != ".py":
        raise BadInput(f"{source.name} is not a job. Give a .py file, or a folder or zip with job.py.", "job")

    folder = source.parent
    outline = _outline(folder, source.name)
    _write(folder, chain(_imported(folder, source.name), _included(folder, outline.include)), target)
    name = folder.resolve().name if source.name == FOLDER_ENTRY else source.stem
    return Bundle(name, source.name, outline)


def _pack_folder(folder: Path, name: str, target: Path) -> Bundle:
    if not (folder / FOLDER_ENTRY).is_file():
        likely = (path for path in sorted(folder.glob("*.py")) if b"make_model" in (read_source(path) or b""))
        main = next((path.name for path in likely), "the main file")
        raise BadInput(f"{name} has no {FOLDER_ENTRY} at its top. Give {main} that name.", "job")
    outline = _outline(folder, FOLDER_ENTRY)
    _check_syntax(folder)
    _write(folder, chain(_visible_files(folder), _included(folder, outline.include)), target)
    return Bundle(name, FOLDER_ENTRY, outline)


def _outline(folder: Path, entry: str) -> Outline:
    return read_outline(entry, lambda path: read_source(folder / path))


def _visible_files(folder: Path) -> Iterator[Path]:
    """Leaves out hidden files, which often hold secrets, virtual environments, and links that lead back."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if is_visible(name) and _is_content(Path(parent, name))]
        yield from (Path(parent, name) for name in files if is_visible(name))


def _is_content(folder: Path) -> bool:
    leads_back = folder.is_symlink() and any(map(folder.samefile, folder.absolute().parents))
    return not (leads_back or (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists())


def _check_syntax(folder: Path) -> None:
    """A folder may hold scripts for another Python, so only modules that the job surely imports count."""
    total = 0
    for path in _imported(folder, FOLDER_ENTRY, _surely_run):
        if (total := total + path.stat().st_size) > MAX_CHECKED_BYTES:
            break


def _surely_run(path: str, tree: ast.AST) -> Iterator[ast.AST]:
    """The statements that no `if` guards and, outside the main file, that no function holds."""
    skipped = ast.If if path == FOLDER_ENTRY else (ast.If, ast.FunctionDef, ast.AsyncFunctionDef)
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        waiting += (child for child in ast.iter_child_nodes(node) if not isinstance(child, skipped))


def _imported(
    folder: Path,
    entry: str,
    nodes: Callable[[str, ast.AST], Iterator[ast.AST]] = lambda _, tree: ast.walk(tree),
) -> Iterator[Path]:
    """Finds the modules that the job imports. Parsing them on the way refuses any syntax error."""
    seen, waiting = set(), [entry]
    while waiting:
        if (path := waiting.pop()) in seen:
            continue
        seen.add(path)
        if not os.path.isfile(folder / path):  # noqa: PTH113 (Path raises on a name that is too long)
            continue
        yield folder / path
        for node in nodes(path, parse(path, read_source(folder / path) or b"")):
            if isinstance(node, ast.Import | ast.ImportFrom):
                parent, level = getattr(node, "module", None), getattr(node, "level", 0)
                for alias in node.names:
                    waiting += module_paths(path, f"{parent}.{alias.name}" if parent else alias.name, level)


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


def _write(folder: Path, files: Iterable[Path], target: Path) -> None:
    sizes: dict[Path, int] = {}
    total = 0
    for path in files:
        if path not in sizes and path.is_file():
            sizes[path] = path.stat().st_size
            total += sizes[path]
            check_limits(len(sizes), total)
    with zipfile.ZipFile(target, "w") as bundle:
        for path in sorted(sizes):
            member = zipfile.ZipInfo(path.relative_to(folder).as_posix())
            if os.fsencode(member.filename).decode(errors="ignore") != member.filename:
                raise BadInput(f"The name of {member.filename!a} is not UTF-8. Rename that file.", "job")
            member.compress_type, member.file_size = zipfile.ZIP_DEFLATED, sizes[path]
            source = read_source(path) if path.suffix.lower() == ".py" else None
            with BytesIO(source) if source else path.open("rb") as reader, bundle.open(member, "w") as writer:
                shutil.copyfileobj(reader, writer)


def own_or_example(path: Path, name: str, examples: Mapping[str, Path]) -> Path:
    """The user's code at `path` wins over the example `name`, but a folder of data called mnist does not."""
    return examples[name] if name in examples and not (path.is_file() or any(path.rglob("*.py"))) else path
