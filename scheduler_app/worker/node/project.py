"""Lets one cached environment serve every snapshot of a project.

An environment is built beside a copy of the project, whose packages are installed as editable. Such an
install is a few small files that hold the copy's path. After the build those files are taken out of the
environment, and of the copy only what the build wrote is kept. Each start then gets a thin environment of its
own on top, in which those files hold the path of its own snapshot. So an edit installs nothing, and no run
sees another's code.
"""

from __future__ import annotations

import json
import os
import shutil
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import Distribution
from pathlib import Path
from urllib.parse import unquote, urlparse

from scheduler_app.protocol.files import Entry, entries
from scheduler_app.protocol.outside import LEVELS, NEST, entries_around, place_of
from scheduler_app.protocol.snapshot import extract
from scheduler_app.worker.commands.shims import is_python
from scheduler_app.worker.node.environment import Environment
from scheduler_app.worker.resources import installed_version

NATIVE_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".cu", ".cuh", ".pyx", ".pxd", ".rs", ".f90")
POINTERS = ("*.pth", "*.egg-link", "_*.py")  # what editable installs leave in site-packages


@dataclass(frozen=True)
class LocalPackage:
    name: str
    folder: Path
    is_editable: bool
    is_compiled: bool


class ProjectCopy:
    def __init__(self, build: Path) -> None:
        self.nest = build.resolve() / "source"
        self.top = self.nest.joinpath(*[NEST] * LEVELS)
        self.pointers = build / "pointers"
        self._given: dict[str, Entry] = {}
        self._given_folders: list[str] = []

    def path_of(self, name: str) -> Path:
        return Path(*place_of(self.top, name))

    # While it is built.

    def unpack(self, snapshot: Path) -> None:
        self.top.mkdir(parents=True)
        with zipfile.ZipFile(snapshot) as archive:
            extract(archive, archive.infolist(), partial(place_of, self.top))
        self._given = dict(entries_around(self.top))
        self._given_folders = [folder for folder, _, _ in os.walk(self.nest, topdown=False)]

    def names_under(self, folder: Path) -> list[str]:
        return [name for name in self._given if self.path_of(name).is_relative_to(folder)]

    def packages_in(self, environment: Environment) -> list[LocalPackage]:
        """Those that were installed from the snapshot's folders."""
        found = filter(None, map(_local_package, environment.own_packages()))
        return [package for package in found if self.names_under(package.folder)]

    def changed_files(self) -> list[str]:
        """Those of the snapshot that the build wrote to."""
        found = dict(entries_around(self.top))
        return [name for name, entry in self._given.items() if found.get(name, entry) != entry]

    def compiled_sources(self, environment: Environment) -> list[str]:
        """The snapshot's native sources, if the build compiled anything."""
        made = (self.path_of(name) for name, _ in entries_around(self.top) if name not in self._given)
        has_compiled = any(package.is_compiled for package in self.packages_in(environment))
        if has_compiled or any(map(_is_binary, made)):
            return [name for name in self._given if name.endswith(NATIVE_SOURCES)]
        return []

    def take_pointers_out(self, environment: Environment) -> None:
        self.pointers.mkdir()
        for path in {path for pattern in POINTERS for path in environment.site_packages.glob(pattern)}:
            if os.fsencode(self.nest) in path.read_bytes():
                path.rename(self.pointers / path.name)
        # An import hook is asked last, so the node's own release of such a package would be found instead.
        shadowed = [package for package in self.packages_in(environment) if installed_version(package.name)]
        if lines := [f"{package.folder}\n" for package in shadowed if package.is_editable]:
            (self.pointers / "shadowed.pth").write_text("".join(lines))

    def keep_only_what_was_written(self, changed: list[str]) -> None:
        for cache in list(self.nest.rglob("__pycache__")):
            shutil.rmtree(cache, ignore_errors=True)
        for name in self._given.keys() - changed:
            self.path_of(name).unlink(missing_ok=True)
        for folder in self._given_folders:
            with suppress(OSError):  # it is not empty
                Path(folder).rmdir()

    # At each start.

    def add_written_files(self, job: Path, changed: list[str]) -> set[Path]:
        """Copies, since the script may write to them. What the run has there already stays, as does data."""
        nest = job.parents[LEVELS - 1]
        replaced = {Path(*place_of(job, name)) for name in changed}
        added = set()
        for name, _ in entries(self.nest) if self.nest.exists() else ():
            path = nest / name
            if path in replaced:
                path.unlink(missing_ok=True)
            ways = [nest / way for way in Path(name).parents][:-1]
            if not os.path.lexists(path) and not any(way.is_symlink() or way.is_file() for way in ways):
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self.nest / name, path, follow_symlinks=False)
                added.add(path)
        for folder, _, _ in os.walk(self.nest):
            path = nest / Path(folder).relative_to(self.nest)
            if path.parent.resolve().is_relative_to(nest.resolve()):
                with suppress(OSError):  # it is there
                    path.mkdir()
        return added

    def python_for(self, job: Path, shared: Environment, own: Environment) -> str:
        """One that imports the project's packages from `job`. If there are any, `own` is created for that."""
        pointers = list(self.pointers.glob("*"))
        if not pointers:
            return shared.python
        own.create_over(shared.python, [str(shared.site_packages)])
        nest = job.parents[LEVELS - 1]
        for pointer in pointers:
            moved = pointer.read_bytes().replace(os.fsencode(self.nest), os.fsencode(nest))
            (own.site_packages / pointer.name).write_bytes(moved)
        for program in shared.bin.iterdir():
            if os.path.lexists(own.bin / program.name):
                continue
            if is_python(program):
                own.write_command(program.name, [str(program)])
            else:
                (own.bin / program.name).symlink_to(program)
        return own.python


def _local_package(distribution: Distribution) -> LocalPackage | None:
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if "dir_info" not in origin:
        return None
    return LocalPackage(
        name=distribution.metadata["Name"],
        folder=Path(unquote(urlparse(origin["url"]).path)).resolve(),
        is_editable=origin["dir_info"].get("editable", False),
        is_compiled=".so," in (distribution.read_text("RECORD") or ""),
    )


def _is_binary(path: Path) -> bool:
    if path.is_symlink():
        return False
    with path.open("rb") as file:
        return path.suffix == ".so" or file.read(4) == b"\x7fELF"
