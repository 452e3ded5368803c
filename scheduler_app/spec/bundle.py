"""Packs a job (a file, a folder or a zip) into one zip whose bytes depend only on its files."""

import ast
import glob
import os
import re
import shutil
import stat
import tempfile
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import chain, filterfalse, islice, product
from pathlib import Path, PurePosixPath
from typing import Annotated, Self

from packaging.requirements import Requirement
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from scheduler_app.errors import BadInput
from scheduler_app.spec.archive import check_limits, is_visible, unzip
from scheduler_app.spec.data import is_under, with_header
from scheduler_app.spec.outline import Outline, read_outline
from scheduler_app.spec.scripts import PLACEHOLDER, outline_of_script
from scheduler_app.spec.source import module_paths, parse, read_source

FOLDER_ENTRY = "job.py"
SCRIPT_ENTRIES = ("train.py", "main.py", "__main__.py")
OURS = ("roundhouse", "scheduler_app")  # a node gets these with its worker
HYDRA_TARGET = re.compile(rb"""_target_: *["']?([\w.]+)""")
MAX_NAMED_BYTES = 100 << 20  # A larger file is data, and is not taken along unasked.
MAX_SEARCHED_FILES = 2000
# Only this much of a folder's modules is checked. A mistake in the rest shows on the worker.
MAX_CHECKED_BYTES = 4 << 20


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
    dependencies: list[Annotated[str, AfterValidator(lambda line: str(Requirement(line)))]] | None = None

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        own = {name: getattr(bundle, name) for name in ("name", "entry", "commit", "branch")}
        return cls(**own, dependencies=bundle.outline.dependencies if bundle.outline.is_script else None)


def repack(source: Path, label: Label, target: Path) -> Bundle:
    """Checks a bundle that was packed elsewhere, and gives it the bytes that packing it here would."""
    with tempfile.TemporaryDirectory() as scratch:
        unzip(source, folder := Path(scratch))
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        if (entry := unicodedata.normalize("NFC", label.entry)) not in files:  # as `unzip` names them
            raise BadInput(f"The bundle lacks its entry {label.entry!r}. Pack it anew.", "job")
        if label.dependencies is None:
            outline = _outline(folder, entry)
        else:
            outline = outline_of_script(folder, entry, label.dependencies)
        write_bundle(files, folder, (), target, lambda path: False)
    return Bundle(label.name, entry, outline, label.commit, label.branch)


def python_path() -> list[Path]:
    paths = (Path(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry)
    return [path for path in paths if path.name not in ("site-packages", "dist-packages")]


def pack(source: Path, target: Path, data: Mapping[str, str] = {}, search: Sequence[Path] = ()) -> Bundle:
    """`data` has the paths of that setting by name. They travel apart, as do those of the header.

    Modules that the job imports are also looked for in the folders of `search`.
    """
    if source.is_dir():
        return _pack_folder(source, source.resolve().name, target, data, search)
    if not source.is_file():
        raise BadInput(f"{source} is not a file. Give a .py file, or a folder or zip with job.py.", "job")
    if source.suffix.lower() == ".zip":
        with tempfile.TemporaryDirectory() as scratch:
            return _pack_folder(unzip(source, Path(scratch)), source.stem, target, data, search)
    if source.suffix.lower() != ".py":
        raise BadInput(f"{source.name} is not a job. Give a .py file, or a folder or zip with job.py.", "job")

    folder = source.parent
    outline = _outline(folder, source.name)
    is_data = data_test(folder, outline, data)
    modules = dict(_imported(folder, source.name, search))
    write_bundle(modules, folder, _included(folder, outline.include), target, is_data)
    name = folder.resolve().name if source.name == FOLDER_ENTRY else source.stem
    return Bundle(name, source.name, outline)


def pack_script(
    source: Path, args: Sequence[str], target: Path, data: Mapping[str, str] = {}, search: Sequence[Path] = ()
) -> Bundle:
    if source.suffix.lower() == ".zip" and source.is_file():
        with tempfile.TemporaryDirectory() as scratch:
            folder = unzip(source, Path(scratch))
            return _pack_script_folder(folder, source.stem, target, data, search, Path(scratch))
    if source.is_dir():
        return _pack_script_folder(source, source.resolve().name, target, data, search)
    if source.suffix.lower() != ".py" or not source.is_file():
        raise BadInput(f"{source.name} is not a script. Give a .py or .sh file, or a folder or zip.", "job")
    folder = working_folder(source, is_script=True)
    entry = source.relative_to(folder).as_posix()
    outline = outline_of_script(folder, entry)
    modules = dict(_imported(folder, entry, search))
    is_data = data_test(folder, outline, data)
    named = [path for path in _named(folder, source.parent, modules.values(), args) if not is_data(path)]
    configs = (read_source(path) or b"" for path in named if path.suffix in (".yaml", ".yml"))
    targets = (dotted.decode() for config in configs for dotted in HYDRA_TARGET.findall(config))
    by_name = [path for dotted in targets for path in module_paths("", dotted, 0)]
    modules = dict(_imported(folder, entry, search, by_name=by_name))
    write_bundle(modules, folder, chain(named, _included(folder, outline.include)), target, is_data)
    is_generic = source.name in SCRIPT_ENTRIES
    return Bundle(source.resolve().parent.name or source.stem if is_generic else source.stem, entry, outline)


def working_folder(source: Path, *, is_script: bool) -> Path:
    """A script runs from the folder that it was named from, if it lies within that, and else from its own."""
    if os.path.isdir(source):  # noqa: PTH112 (Path raises on a name that is too long)
        return source
    is_within = not (source.is_absolute() or ".." in source.parts or source.suffix.lower() == ".zip")
    return Path() if is_script and is_within else source.parent


def data_test(folder: Path, outline: Outline, given: Mapping[str, str]) -> Callable[[Path], bool]:
    """Tells the paths that are data, or that data takes the place of."""
    data = with_header(outline.settings, folder, given)
    places = [*data.values(), *(os.path.abspath(folder / name) for name in data)]  # noqa: PTH100
    return lambda path: any(is_under(os.path.abspath(path), place) for place in places)  # noqa: PTH100


def _pack_script_folder(
    folder: Path,
    name: str,
    target: Path,
    data: Mapping[str, str],
    search: Sequence[Path],
    within: Path | None = None,
) -> Bundle:
    scripts = [path.name for path in folder.glob("*.py") if is_visible(path.name)]
    entries = scripts if len(scripts) == 1 else [name for name in SCRIPT_ENTRIES if name in scripts]
    if not entries:
        raise BadInput(f"{name} has no train.py or main.py at its top. Give the script that name.", "job")
    outline = outline_of_script(folder, entries[0], within=within)
    _write_folder(folder, entries[0], outline, target, data, search)
    return Bundle(name, entries[0], outline)


def _named(folder: Path, beside: Path, modules: Iterable[Path], args: Sequence[str]) -> Iterator[Path]:
    """The files that a script's code or arguments name, and the YAML files of such a folder, as Hydra has."""
    trees = (parse(path.name, read_source(path) or b"") for path in modules)
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    texts = {
        glob.escape(constant)
        for constant in constants
        if isinstance(constant, str) and 0 < len(constant) < 200
    }
    texts |= {PLACEHOLDER.sub("*", glob.escape(part)) for arg in args for part in arg.split("=")}
    root = os.path.abspath(folder)  # noqa: PTH100 (resolving would follow links out of the folder)
    for text, base, suffix in product(texts, {folder, beside}, ("", ".yaml")):
        if "\0" in text or not text.isprintable() or not text.strip("*./"):
            continue
        for match in glob.glob(text + suffix, root_dir=base):  # noqa: PTH207 (it takes any text)
            relative = Path(os.path.relpath(base / match, root))
            if relative.parts and all(part != ".." and is_visible(part) for part in relative.parts):
                if (path := folder / relative).is_dir():
                    found = islice(visible_files(path), MAX_SEARCHED_FILES)
                    yield from (file for file in found if file.suffix in (".yaml", ".yml"))
                elif path.is_file() and path.stat().st_size <= MAX_NAMED_BYTES:
                    yield path


def _pack_folder(
    folder: Path, name: str, target: Path, data: Mapping[str, str], search: Sequence[Path]
) -> Bundle:
    if not (folder / FOLDER_ENTRY).is_file():
        likely = (path for path in sorted(folder.glob("*.py")) if b"make_model" in (read_source(path) or b""))
        main = next((path.name for path in likely), "the main file")
        raise BadInput(f"{name} has no {FOLDER_ENTRY} at its top. Give {main} that name.", "job")
    outline = _outline(folder, FOLDER_ENTRY)
    _write_folder(folder, FOLDER_ENTRY, outline, target, data, search)
    return Bundle(name, FOLDER_ENTRY, outline)


def _outline(folder: Path, entry: str) -> Outline:
    return read_outline(entry, lambda path: read_source(folder / path))


def visible_files(folder: Path, is_data: Callable[[Path], bool] = lambda path: False) -> Iterator[Path]:
    """Leaves out hidden files, which often hold secrets, virtual environments, and links that lead back."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if is_visible(name) and _is_content(Path(parent, name))]
        folders[:] = [name for name in folders if not is_data(Path(parent, name))]
        yield from (Path(parent, name) for name in files if is_visible(name))


def _is_content(folder: Path) -> bool:
    leads_back = folder.is_symlink() and any(map(folder.samefile, folder.absolute().parents))
    return not (leads_back or (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists())


def _checked_modules(folder: Path, entry: str, search: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """A folder may hold scripts for another Python, so only modules that the job surely imports count."""
    total = 0
    for name, path in _imported(folder, entry, search, _surely_run):
        if (total := total + path.stat().st_size) > MAX_CHECKED_BYTES:
            break
        yield name, path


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
    search: Sequence[Path],
    nodes: Callable[[str, ast.AST], Iterator[ast.AST]] = lambda _, tree: ast.walk(tree),
    by_name: Iterable[str] = (),
) -> Iterator[tuple[str, Path]]:
    """Finds the modules that the job imports, each with its name in the bundle.

    Parsing them on the way refuses any syntax error. Those from `search` are put beside the main file.
    """
    home = PurePosixPath(entry).parent
    roots = [(folder / home, home), (folder, PurePosixPath()), *((extra, home) for extra in search)]
    seen = set()
    waiting = [*by_name, PurePosixPath(entry).name]
    while waiting:
        if (module := waiting.pop()) in seen or module.partition("/")[0] in OURS:
            continue
        seen.add(module)
        # Path would raise on a name that is too long.
        places = ((root / module, str(inside / module)) for root, inside in roots)
        path, name = next((place for place in places if os.path.isfile(place[0])), (None, ""))  # noqa: PTH113
        if path is None:
            continue
        yield name, path
        for node in nodes(name, parse(name, read_source(path) or b"")):
            if isinstance(node, ast.Import | ast.ImportFrom):
                parent = getattr(node, "module", None)
                level = getattr(node, "level", 0)
                for alias in node.names:
                    waiting += module_paths(module, f"{parent}.{alias.name}" if parent else alias.name, level)


def _included(folder: Path, globs: list[str]) -> Iterator[Path]:
    for pattern in globs:
        if not pattern.strip("./") or Path(pattern).is_absolute() or ".." in Path(pattern).parts:
            raise BadInput(f"include cannot be {pattern!r}. Name files inside the job's folder.", "job")
        try:
            matches = list(folder.glob(pattern))
        except ValueError as error:
            raise BadInput(f"include cannot be {pattern!r}. {error}.", "job") from None
        if not matches:
            raise BadInput(
                f"include names {pattern}, but no such file is beside the job. To upload both, zip them.",
                "job",
            )
        for match in matches:
            yield from visible_files(match) if match.is_dir() else [match]


def _write_folder(
    folder: Path, entry: str, outline: Outline, target: Path, data: Mapping[str, str], search: Sequence[Path]
) -> None:
    is_data = data_test(folder, outline, data)
    files = chain(visible_files(folder, is_data), _included(folder, outline.include))
    write_bundle(dict(_checked_modules(folder, entry, search)), folder, files, target, is_data)


def write_bundle(
    modules: Mapping[str, Path],
    folder: Path,
    files: Iterable[Path],
    target: Path,
    is_data: Callable[[Path], bool],
    *,
    keeps_executables: bool = False,
) -> None:
    files = filterfalse(is_data, files)
    paths: dict[str, Path] = {}
    total = 0
    for name, path in chain(modules.items(), ((file.relative_to(folder).as_posix(), file) for file in files)):
        if name not in paths and path.is_file():
            paths[name], total = path, total + path.stat().st_size
            check_limits(len(paths), total)
    with zipfile.ZipFile(target, "w") as bundle:
        for name in sorted(paths, key=PurePosixPath):
            member = zipfile.ZipInfo(name)
            path = paths[name]
            if os.fsencode(member.filename).decode(errors="ignore") != member.filename:
                raise BadInput(f"The name of {member.filename!a} is not UTF-8. Rename that file.", "job")
            member.compress_type = zipfile.ZIP_DEFLATED
            if keeps_executables and path.stat().st_mode & stat.S_IXUSR:
                member.external_attr = (stat.S_IFREG | 0o755) << 16
            member.file_size = path.stat().st_size
            source = read_source(path) if path.suffix.lower() == ".py" else None
            with BytesIO(source) if source else path.open("rb") as reader, bundle.open(member, "w") as writer:
                shutil.copyfileobj(reader, writer)


def own_or_example(path: Path, name: str, examples: Mapping[str, Path]) -> Path:
    """The user's code at `path` wins over the example `name`, but a folder of data called mnist does not."""
    return examples[name] if name in examples and not (path.is_file() or any(path.rglob("*.py"))) else path
