"""Reads what a folder with pyproject.toml or setup.py says of itself. None of its code is run."""

import ast
import configparser
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from scheduler_app.errors import BadInput
from scheduler_app.spec import poetry
from scheduler_app.spec.needs import Needs, parsed, text_in
from scheduler_app.spec.project import PYPROJECT, absolute
from scheduler_app.spec.recipe import credentials_refusal
from scheduler_app.spec.source import parse, read_source

# A build is likely to read these.
BUILD_FILES = (PYPROJECT, "setup.py", "setup.cfg", "uv.toml", "*requirements*.txt", "requirements/*.txt")
NO_CREDENTIALS = credentials_refusal(
    "Leave it out, and pass UV_INDEX_<NAME>_PASSWORD or PIP_EXTRA_INDEX_URL with --env"
)


class Toml:
    """A table in which whatever is missing, or of another type, is empty. pip or uv says what is wrong."""

    def __init__(self, content: Any) -> None:
        self.content: dict[str, Any] = content if isinstance(content, dict) else {}

    @classmethod
    def read(cls, path: Path) -> "Toml":
        try:
            return cls(tomllib.loads(text_in(path, NO_CREDENTIALS)) if path.is_file() else {})
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise BadInput(f"{path.name} is not TOML: {error}. Mend it.", "job") from None

    def __contains__(self, key: str) -> bool:
        return key in self.content

    def __getitem__(self, key: str) -> "Toml":
        return Toml(self.content.get(key))

    def text(self, key: str) -> str:
        return next(iter(self.texts(key)), "")

    def texts(self, key: str) -> list[str]:
        return [item for item in self._items(key) if isinstance(item, str)]

    def tables(self, key: str) -> list["Toml"]:
        return [Toml(item) for item in self._items(key) if isinstance(item, dict)]

    def _items(self, key: str) -> list[Any]:
        value = self.content.get(key)
        return value if isinstance(value, list) else [value]


def is_package(folder: Path) -> bool:
    """A setup.py may also be somebody's own script."""
    script = read_source(folder / "setup.py") or b""
    return (folder / PYPROJECT).is_file() or b"setuptools" in script or b"distutils" in script


def note_package(folder: Path, needs: Needs, extras: Sequence[str] = ()) -> None:
    """For a package that pip installs with its dependencies."""
    needs.packages.append(folder)
    pyproject = Toml.read(folder / PYPROJECT)
    project = pyproject["project"]
    needs.note_pins(project.texts("dependencies"))
    needs.note_pins(line for extra in extras for line in project["optional-dependencies"].texts(extra))
    needs.note_pins(poetry.dependencies_of(pyproject["tool"]["poetry"].content))
    needs.note_pins(_of_setup_py(folder))
    needs.note_pins(_of_setup_cfg(folder))
    for name in pyproject["tool"]["setuptools"]["dynamic"]["dependencies"].texts("file"):
        path = absolute(folder / name)
        if needs.may_read(path) and path.is_file():
            needs.files.append(path)
            needs.note_pins(_without_comments(text_in(path)))


def read_package(folder: Path, needs: Needs) -> None:
    """Where nothing else lists the dependencies."""
    pyproject = Toml.read(folder / PYPROJECT)
    project = pyproject["project"]
    of_poetry = pyproject["tool"]["poetry"]
    listed = _listed(project)
    if "project" in pyproject:
        # Hatch and PDM fill in the braces of a path.
        only_build_knows = "dependencies" in project.texts("dynamic") or any("{" in line for line in listed)
    else:
        only_build_knows = True
    if of_poetry.content:
        _read_poetry(folder, of_poetry, needs)
    if not only_build_knows:
        needs.dependencies = listed
    elif needs.recipe.package == "no":
        needs.dependencies = list(poetry.dependencies_of(of_poetry.content))
    else:
        needs.recipe.source = "package"
        note_package(folder, needs)


def note_own_package(folder: Path, needs: Needs) -> None:
    """Whether the project itself is to be installed."""
    pyproject = Toml.read(folder / PYPROJECT)
    tools = pyproject["tool"]
    has_setup = (folder / "setup.py").is_file() or "[options]" in _text_of_setup_cfg(folder)
    is_described = "project" in pyproject or "poetry" in tools or has_setup
    is_refused = tools["poetry"].content.get("package-mode") is False
    is_refused |= tools["uv"].content.get("package") is False
    if is_refused or not is_described:
        needs.recipe.package = "no"
        return
    needs.packages.append(folder)
    if "project" in pyproject and ("build-system" in pyproject or "scripts" in pyproject["project"]):
        needs.recipe.package = "yes"


def build_inputs(folder: Path) -> Iterator[Path]:
    """An editable install also remembers which packages lie at the top, though not what is in them."""
    for pattern in BUILD_FILES:
        yield from sorted(folder.glob(pattern))
    yield from sorted(path.parent for path in folder.glob("*/__init__.py"))


def _listed(project: Toml) -> list[str]:
    lines = project.content.get("dependencies", [])
    if not isinstance(lines, list):
        raise BadInput(f'In {PYPROJECT}, write [project] and below it dependencies = ["peft>=0.10"].', "job")
    for line in lines:
        if not isinstance(line, str) or not parsed(line):
            advice = 'Write each dependency like "peft>=0.10".'
            raise BadInput(f"In {PYPROJECT}, a node cannot install `{line!s:.80}`. {advice}", "job")
    return [str(parsed(line)) for line in lines]


def _read_poetry(folder: Path, table: Toml, needs: Needs) -> None:
    for source in table.tables("source"):
        if url := source.text("url"):
            is_main = source.text("priority") in ("primary", "default")
            needs.recipe.indexes.append(f"--{'' if is_main else 'extra-'}index-url {url}")
            needs.note_index(url)
    locked = [package.content for package in Toml.read(folder / "poetry.lock").tables("package")]
    needs.recipe.constraints = poetry.versions_in(locked)
    needs.note_pins(needs.recipe.constraints)


def _of_setup_py(folder: Path) -> Iterator[str]:
    """What it writes out under install_requires, or else the requirements.txt that it names."""
    source = read_source(folder / "setup.py") or b""
    with suppress(BadInput):
        for node in ast.walk(parse("setup.py", source)):
            if isinstance(node, ast.keyword) and node.arg == "install_requires":
                values = (inner.value for inner in ast.walk(node) if isinstance(inner, ast.Constant))
                yield from (value for value in values if isinstance(value, str))
    if b"requirements.txt" in source and (folder / "requirements.txt").is_file():
        yield from _without_comments(text_in(folder / "requirements.txt"))


def _of_setup_cfg(folder: Path) -> list[str]:
    config = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error):
        config.read_string(_text_of_setup_cfg(folder))
    return _without_comments(config.get("options", "install_requires", fallback=""))


def _text_of_setup_cfg(folder: Path) -> str:
    path = folder / "setup.cfg"
    return text_in(path, NO_CREDENTIALS) if path.is_file() else ""


def _without_comments(text: str) -> list[str]:
    return [line.partition(" #")[0].strip() for line in text.splitlines()]
