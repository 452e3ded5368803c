"""Finds a Python with torch and all that the job needs, building a cached environment if need be.

An environment is known by what it was made from: the recipe, the files that this names, and the variables
that steer it. Code is not among those (see project.py). But a build may turn out to have compiled, copied or
changed some of the code. It records those files, and a snapshot that differs in them gets another
environment.
"""

from __future__ import annotations

import hashlib
import json
import posixpath
import re
import shutil
import sys
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from scheduler_app.protocol import messages as m
from scheduler_app.worker.folders import in_use
from scheduler_app.worker.node.building import Builder
from scheduler_app.worker.node.environment import Environment
from scheduler_app.worker.node.project import ProjectCopy
from scheduler_app.worker.node.torch_limits import TORCH_TO_INSTALL, has_torch, is_met, torch_limits
from scheduler_app.worker.processes import locked
from scheduler_app.worker.resources import installed_version

STEERING = ("PIP_", "UV_")


@dataclass(frozen=True)
class Built:
    """What a finished build has recorded."""

    changed: list[str]  # the snapshot's files that it wrote to
    baked_in: list[str]  # those, and whichever others it depends on
    versions: str  # of the latter


@dataclass(frozen=True)
class Provided:
    python: str
    added: set[Path]  # what the build wrote in the project, now in the job's folder


@dataclass
class Provider:
    recipe: m.Recipe
    variables: dict[str, str]
    snapshot: Path
    home: Path
    announce: Callable[[str], None]
    show: Callable[[str], None]
    for_gpu: bool = False

    def provide(self, job: Path, own_folder: Path) -> Provided:
        """`job` has the unpacked snapshot. `own_folder` is for this start alone."""
        wanted = [*self.recipe["dependencies"], *self._limits]
        if not self._needs_project and has_torch() and all(map(is_met, wanted)):
            return Provided(sys.executable, set())
        identity = self._identity()
        folder, built = self._built(identity)
        while (versions := self._versions_of(built.baked_in)) != built.versions:
            identity += versions + built.versions
            folder, built = self._built(identity)
        copy = ProjectCopy(folder)
        shared = Environment(folder / "venv", {}, self.show)
        python = copy.python_for(job, shared, Environment(own_folder, {}, self.show))
        return Provided(python, copy.add_written_files(job, built.changed))

    @property
    def _needs_project(self) -> bool:
        return bool(self.recipe["source"] != "list" or self.recipe["package"] or self.recipe["setup"])

    @cached_property
    def _limits(self) -> list[str]:
        pins = [*self.recipe["dependencies"], *self.recipe["pins"]]
        return torch_limits(pins, has_index=bool(self.recipe["cuda"])) if self.for_gpu else []

    @cached_property
    def _checksums(self) -> dict[str, tuple[int, int]]:
        with zipfile.ZipFile(self.snapshot) as archive:
            return {member.filename: (member.CRC, member.file_size) for member in archive.infolist()}

    def _versions_of(self, names: Iterable[str]) -> str:
        return _hash(repr([(name, self._checksums.get(name)) for name in names]))

    def _identity(self) -> str:
        recipe = self.recipe
        facts = dict(recipe, dependencies=sorted(recipe["dependencies"]))
        if not self._needs_project:  # Other jobs may share it.
            del facts["project"]
        if not recipe["setup"]:
            del facts["start"]
        words = re.findall(r"[\w./-]+", recipe["setup"])
        named_by_setup = [posixpath.normpath(posixpath.join(recipe["start"], word)) for word in words]
        files = self._versions_of([*recipe["inputs"], *named_by_setup])
        node = (sys.executable, sys.version, installed_version("torch"), self._limits)
        return repr((node, facts, files, self._steering_variables()))

    def _steering_variables(self) -> list[tuple[str, str]]:
        """With their values, so that what one user's token fetched is not there for another."""
        texts = " ".join([self.recipe["setup"], *self.recipe["dependencies"]])
        used = {*self.recipe["variables"], *re.findall(r"\$\{?(\w+)", texts)}
        given = sorted(self.variables.items())
        return [(name, value) for name, value in given if name in used or name.startswith(STEERING)]

    def _built(self, identity: str) -> tuple[Path, Built]:
        folder = self.home / "environments" / _hash(identity)
        record = folder / "complete"
        if not record.exists():
            self.announce(self._announcement())
            with locked(folder):
                if not record.exists():
                    shutil.rmtree(folder, ignore_errors=True)
                    draft = record.with_suffix(".part")
                    draft.write_text(json.dumps(asdict(self._build(folder))))
                    draft.replace(record)
        in_use(folder)
        return folder, Built(**json.loads(record.read_text()))

    def _announcement(self) -> str:
        recipe = self.recipe
        wanted = [recipe["file"]] if recipe["file"] else sorted(recipe["dependencies"])
        wanted += [] if has_torch() else [TORCH_TO_INSTALL]
        wanted += self._limits
        wanted += ["the project"] if recipe["package"] else []
        if not wanted:
            return "Running setup"
        return f"Installing {', '.join(wanted)}" + ", and running setup" * bool(recipe["setup"])

    def _build(self, folder: Path) -> Built:
        folder.mkdir()
        environment = Environment(folder / "venv", self.variables, self.show)
        copy = ProjectCopy(folder)
        if self._needs_project:
            copy.unpack(self.snapshot)
        copied = Builder(self.recipe, self._limits, environment, copy).build()
        if not self._needs_project:
            return Built([], [], self._versions_of([]))
        changed = copy.changed_files()
        baked_in = sorted({*changed, *copied, *copy.compiled_sources(environment)})
        copy.take_pointers_out(environment)
        copy.keep_only_what_was_written(changed)
        return Built(changed, baked_in, self._versions_of(baked_in))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
