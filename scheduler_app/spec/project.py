"""Packs the folder of a command or a shell script. Nobody can tell what those read, so it goes whole."""

import ast
import os
import re
import subprocess
import tempfile
import tomllib
import unicodedata
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from packaging.requirements import InvalidRequirement, Requirement

from scheduler_app.errors import BadInput
from scheduler_app.spec.archive import unzip
from scheduler_app.spec.bundle import Bundle, Label, data_test, visible_files, write_bundle
from scheduler_app.spec.outline import Outline, names_adam
from scheduler_app.spec.scripts import REQUIREMENTS, read_requirements
from scheduler_app.spec.source import MAX_BYTES, parse
from scheduler_app.text import decode

COMMAND = ""  # the entry of a command's bundle
PYPROJECT = "pyproject.toml"
GENERIC_STEMS = ("", "run", "train", "main")
# The key's own text must follow, so that code which only mentions the heading still goes along.
PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z\d ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn]|[\w-]+: .*\n)++[A-Za-z\d+/]{40}"
    rb"|\APuTTY-User-Key-File-"
)
KEY_SEARCH_BYTES = 32 << 10


def goes_whole(entry: str) -> bool:
    return entry == COMMAND or entry.lower().endswith(".sh")


def whole_entry(entry: str) -> str | None:
    """What to pack new code with, for it to take the place of a bundle with this entry."""
    return entry if goes_whole(entry) else None


def pack_project(source: Path, entry: str, target: Path, data: Mapping[str, str] = {}) -> Bundle:
    """`source` is a folder or a zip, and `entry` is COMMAND or the path of a shell script in it."""
    if source.is_dir():
        if Path.home().resolve().is_relative_to(source.resolve()):
            raise BadInput(
                f"A command or a .sh script takes its whole folder along, and {source.resolve()} holds all "
                "your files. Put the project in a folder of its own, and start it there.",
                "job",
            )
        dependencies = _dependencies(source, entry, within=None)
        _write(source, entry, target, data, _ignored_by_git(source))
        return Bundle(_name(entry, source.resolve().name), entry, _outline(target, entry, dependencies))
    if source.suffix.lower() != ".zip":
        raise BadInput(f"A command runs in a folder, and {source.name} is none. Give a folder or zip.", "job")
    with tempfile.TemporaryDirectory() as scratch:
        folder = unzip(source, Path(scratch))
        if folder != Path(scratch) and (folder / "__init__.py").exists():
            folder = folder.parent  # A lone package is no wrapping around the project.
        dependencies = _dependencies(folder, entry, within=Path(scratch))
        _write(folder, entry, target, data, set())
    return Bundle(_name(entry, source.stem), entry, _outline(target, entry, dependencies))


def repack_project(source: Path, label: Label, target: Path) -> Bundle:
    """Gives a project that was packed elsewhere the bytes that packing it here would."""
    entry = unicodedata.normalize("NFC", label.entry)  # as `unzip` names files
    with tempfile.TemporaryDirectory() as scratch:
        unzip(source, Path(scratch))
        _write(Path(scratch), entry, target, {}, set())
    outline = _outline(target, entry, label.dependencies or [])
    return Bundle(label.name, entry, outline, label.commit, label.branch)


def _name(entry: str, folder_name: str) -> str:
    stem = PurePosixPath(entry).stem
    return folder_name if stem in GENERIC_STEMS else stem


def _outline(bundle: Path, entry: str, dependencies: list[str]) -> Outline:
    uses_adam = names_adam(_python_in(bundle))
    return Outline(
        is_script=True, is_command=entry == COMMAND, uses_adam=uses_adam, dependencies=dependencies
    )


def _python_in(bundle: Path) -> ast.Module:
    """As much of its code as is quick to read. A file that does not parse may never be run."""
    statements = []
    bytes_left = MAX_BYTES
    with zipfile.ZipFile(bundle) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".py") and member.file_size <= bytes_left:
                bytes_left -= member.file_size
                with suppress(BadInput):
                    statements += parse(member.filename, archive.read(member)).body
    return ast.Module(statements, [])


def _write(folder: Path, entry: str, target: Path, data: Mapping[str, str], ignored: set[Path]) -> None:
    script = folder / entry
    is_inside = not PurePosixPath(entry).is_absolute() and ".." not in PurePosixPath(entry).parts
    if entry != COMMAND and not (is_inside and os.path.isfile(script)):  # noqa: PTH113 (it never raises)
        raise BadInput(f"The folder lacks the script {entry}. Put it there.", "job")
    is_data = data_test(folder, Outline(), data)

    def stays(path: Path) -> bool:
        return path in ignored or is_data(path)

    files = (path for path in visible_files(folder, stays) if not stays(path) and not _is_private_key(path))
    named = {} if entry == COMMAND else {entry: script}
    write_bundle(named, folder, files, target, is_data, keeps_executables=True)


def _is_private_key(path: Path) -> bool:
    if not path.is_file():  # Opening a pipe would wait for ever.
        return False
    with path.open("rb") as file:
        return bool(PRIVATE_KEY.search(file.read(KEY_SEARCH_BYTES)))


def _ignored_by_git(folder: Path) -> set[Path]:
    """Nothing outside a repository, or if the folder is ignored whole and so is no part of one."""
    listing = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        names = subprocess.run(listing, cwd=folder, capture_output=True, check=False).stdout.split(b"\0")
    except FileNotFoundError:  # Git is not installed.
        return set()
    ignored = {folder / os.fsdecode(name) for name in names if name}
    return set() if folder in ignored else ignored


def _dependencies(folder: Path, entry: str, within: Path | None) -> list[str]:
    for listed in (folder / PurePosixPath(entry).parent / REQUIREMENTS, folder / REQUIREMENTS):
        if listed.is_file():
            return read_requirements(listed, within, own=lambda: list(_declared(folder)))
    return list(_declared(folder))


def _declared(folder: Path) -> Iterator[str]:
    """The dependencies in pyproject.toml."""
    path = folder / PYPROJECT
    if not path.is_file():
        return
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
