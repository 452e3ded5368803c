"""Reads a project of uv's: one with uv.lock, or with sources, indexes or a workspace that only uv knows."""

from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from scheduler_app.errors import BadInput
from scheduler_app.spec.needs import Needs, parsed
from scheduler_app.spec.packages import Toml, note_package
from scheduler_app.spec.project import PYPROJECT, absolute, folders_up
from scheduler_app.spec.recipe import LINUX

LOCK = "uv.lock"
OWN_KEYS = ("sources", "index", "workspace", "index-url", "extra-index-url", "find-links")


def root_of(package: Path, top: Path) -> Path | None:
    """The folder that has the lock, or would have. None if the package is not uv's."""
    pyproject = Toml.read(package / PYPROJECT)
    for folder in folders_up(package, top)[1:]:
        if package in _members(folder):
            return folder
    is_uvs = (package / LOCK).is_file() or any(key in pyproject["tool"]["uv"] for key in OWN_KEYS)
    return package if is_uvs and "project" in pyproject else None


def read_uv_project(package: Path, root: Path, needs: Needs) -> None:
    pyproject = Toml.read(package / PYPROJECT)
    needs.recipe.source = "uv"
    needs.recipe.python = pyproject["project"].text("requires-python")
    for folder in dict.fromkeys([package, root, *_members(root)]):
        _note_sources(folder, needs)
    if not (root / LOCK).is_file():
        note_package(package, needs)
        return
    needs.files.append(root / LOCK)
    lock = Toml.read(root / LOCK)
    needs.recipe.python = lock.text("requires-python") or needs.recipe.python
    installed = _installed(lock, canonicalize_name(pyproject["project"].text("name")))
    needs.note_pins(f"{entry.text('name')}=={entry.text('version')}" for entry in installed)


def _members(root: Path) -> list[Path]:
    patterns = Toml.read(root / PYPROJECT)["tool"]["uv"]["workspace"].texts("members")
    inside = [pattern for pattern in patterns if not pattern.startswith("/") and ".." not in pattern]
    try:
        return sorted(path.parent for pattern in inside for path in root.glob(f"./{pattern}/{PYPROJECT}"))
    except ValueError as error:
        raise BadInput(f"In {PYPROJECT}, the workspace's members cannot be read: {error}.", "job") from None


def _note_sources(folder: Path, needs: Needs) -> None:
    needs.packages.append(folder)
    uv = Toml.read(folder / PYPROJECT)["tool"]["uv"]
    urls = {index.text("name"): index.text("url") for index in uv.tables("index")}
    for source in uv["sources"].tables("torch"):
        if _applies(source) and "extra" not in source:
            needs.note_index(urls.get(source.text("index"), ""))
    for index in uv.tables("index"):
        if not index.content.get("explicit"):
            needs.note_index(index.text("url"))
    named = (source.text("path") for name in uv["sources"].content for source in uv["sources"].tables(name))
    for name in named:
        path = absolute(folder / name)
        if name and not name.startswith("/") and "\0" not in name and needs.may_read(path):
            (needs.packages if path.is_dir() else needs.files).append(path)


def _installed(lock: Toml, project: str) -> Iterator[Toml]:
    """What `uv sync` takes from the lock on Linux. A lock may have several torches, by system or by extra."""
    entries: dict[str, list[Toml]] = {}
    for entry in lock.tables("package"):
        entries.setdefault(entry.text("name"), []).append(entry)
    waiting = [Toml({"name": project})]
    for own in entries.get(project, []):
        waiting += own["dev-dependencies"].tables("dev")
    seen = set()
    while waiting:
        edge = waiting.pop()
        key = (edge.text("name"), edge.text("version"), *edge.texts("extra"))
        if key in seen or not _applies(edge):
            continue
        seen.add(key)
        for entry in entries.get(edge.text("name"), []):
            if edge.text("version") in ("", entry.text("version")):
                yield entry
                waiting += entry.tables("dependencies")
                for extra in edge.texts("extra"):
                    waiting += entry["optional-dependencies"].tables(extra)


def _applies(table: Toml) -> bool:
    requirement = parsed(f"any ; {table.text('marker')}")
    return not (requirement and requirement.marker) or requirement.marker.evaluate(LINUX)
