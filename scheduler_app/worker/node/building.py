"""The steps that build an environment: the dependencies, torch, the project itself, and `setup`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from scheduler_app.protocol import messages as m
from scheduler_app.worker.node.environment import BuildFailed, Environment
from scheduler_app.worker.node.project import ProjectCopy
from scheduler_app.worker.node.torch_limits import BUILT_FOR_ONE_TORCH, TORCH_TO_INSTALL, is_met
from scheduler_app.worker.node.uv_sync import Uv
from scheduler_app.worker.resources import installed_version

ARCHIVAL = f"node: {'0' * 40}\nnode-date: 2000-01-01T00:00:00+00:00\ndescribe-name: v0.0.0\n"


class Builder:
    def __init__(
        self, recipe: m.Recipe, limits: list[str], environment: Environment, copy: ProjectCopy
    ) -> None:
        self.recipe = recipe
        self.limits = limits
        self.environment = environment
        self.copy = copy
        self.scratch = environment.folder.parent

    def build(self) -> list[str]:
        """Returns the snapshot's files that were installed as copies, and so cannot be edited."""
        with self._version_without_git():
            return self._install_all()

    @contextmanager
    def _version_without_git(self) -> Iterator[None]:
        """A project that takes its version from git has no history here, so it is dressed as git's archive.

        The variable of setuptools-scm would also set the version of each dependency that is built.
        """
        self.environment.variables.setdefault("PDM_BUILD_SCM_VERSION", "0.0.0")
        folders = {self.copy.top, *(self.copy.path_of(name).parent for name in self.recipe["inputs"])}
        notes = [folder / ".git_archival.txt" for folder in folders if folder.is_dir()]
        missing = [note for note in notes if not note.exists()]
        for note in missing:
            note.write_text(ARCHIVAL)
        yield
        for note in missing:
            note.unlink(missing_ok=True)

    def _install_all(self) -> list[str]:
        if self.recipe["source"] == "uv":
            self._sync()
        else:
            self.environment.create()
            self._install_dependencies()
        self._install_torch()
        self._match_torch()
        self._install_project()
        self._run_setup()
        return self._make_editable()

    def _sync(self) -> None:
        recipe = self.recipe
        uv = Uv(self.environment, self.copy.path_of(recipe["package"]))
        tools = Environment(self.scratch / "tools", self.environment.variables, self.environment.show)
        uv.create_environment(tools, recipe["python"])
        has_lock = any(name.endswith("uv.lock") for name in recipe["inputs"])
        uv.sync(recipe["pins"], self.limits, has_lock=has_lock)

    def _install_dependencies(self) -> None:
        recipe = self.recipe
        wanted = list(recipe["dependencies"])
        # In a file, pip fills in ${NAME}.
        arguments = ["-r", self._written("listed.txt", [*recipe["indexes"], *wanted])]
        arguments += ["-c", self._written("limits.txt", [*recipe["constraints"], *self.limits])]
        folder = None
        if recipe["source"] == "file":
            file = self.copy.path_of(recipe["file"])
            arguments += ["-r", file.name]
            folder = file.parent
            wanted = [recipe["file"]]
        elif recipe["source"] == "package":
            arguments += ["-e", str(self.copy.path_of(recipe["package"]))]
            wanted = ["the project"]
        if wanted and not self.environment.install(arguments, folder):
            raise BuildFailed(
                f"pip could not install {', '.join(wanted)}. Check the dependencies, and the node's network."
                f"{self.environment.last_words}",
                job_at_fault=True,
            )

    def _install_torch(self) -> None:
        """Apart from the dependencies, since a file with hashes allows nothing beside it."""
        environment = self.environment
        wanted = [TORCH_TO_INSTALL, *self.limits]
        if environment.own_version("torch") or (environment.inherits and all(map(is_met, wanted))):
            return
        if not environment.install(wanted):
            text = f"pip could not install {', '.join(wanted)}. Check the node's network."
            raise BuildFailed(text + environment.last_words)

    def _match_torch(self) -> None:
        """Beside a torch of the environment's own, the node's torchvision would fail on import."""
        environment = self.environment
        release = environment.own_version("torch")
        if not release or not environment.inherits:
            return
        for name in filter(installed_version, BUILT_FOR_ONE_TORCH):
            if not environment.own_version(name):
                # A failure is let pass: there may be no such release, and the job may not need it.
                environment.install([f"torch=={release}", name])

    def _install_project(self) -> None:
        recipe = self.recipe
        if not recipe["package"] or recipe["source"] in ("package", "uv"):
            return
        folder = self.copy.path_of(recipe["package"])
        is_installed = any(package.folder == folder for package in self.copy.packages_in(self.environment))
        if is_installed or self.environment.install(["--no-deps", "-e", str(folder)]):
            return
        if recipe["must_install_package"]:
            raise BuildFailed(
                "pip could not install the project. Check that `pip install -e .` works without its hidden "
                "and ignored files, and that the node reaches what its build needs."
                f"{self.environment.last_words}",
                job_at_fault=True,
            )
        self.environment.show("The project is no package that pip can build, so it runs from its folder.\n")

    def _run_setup(self) -> None:
        if not (command := self.recipe["setup"]):
            return
        if status := self.environment.run(["sh", "-ec", command], self.copy.path_of(self.recipe["start"])):
            raise BuildFailed(
                f"The setup command ended with status {status}. Mend it, and try again."
                f"{self.environment.last_words}",
                job_at_fault=True,
            )

    def _make_editable(self) -> list[str]:
        copied = []
        for package in self.copy.packages_in(self.environment):
            # To compile it a second time might take long, or need the options that it was first given.
            may_repeat = not package.is_editable and not package.is_compiled
            is_editable = package.is_editable or (
                may_repeat and self.environment.install(["--no-deps", "-e", str(package.folder)])
            )
            if not is_editable:
                copied += self.copy.names_under(package.folder)
        return copied

    def _written(self, name: str, lines: list[str]) -> str:
        (self.scratch / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return str(self.scratch / name)
