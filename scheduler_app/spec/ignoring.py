"""What git ignores. Git itself says so where it can, and otherwise the .gitignore files are read."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pathspec import GitIgnoreSpec


class Ignoring(Protocol):
    def ignores(self, path: str, *, is_folder: bool) -> bool: ...

    def within(self, folder: Path) -> "Ignoring":
        """The rules for the entries of a folder, given that these are for the folder itself."""


def ignoring_in(folder: Path) -> Ignoring:
    """A repository around it has no say if it ignores the whole folder."""
    repository = _repository_of(folder)
    if repository and not is_ignored(folder.resolve(), repository):
        names = git(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        if names is not None:
            return ByGit(frozenset(str(folder / name) for name in names.split("\0") if name))
    return ByFiles(()).with_file_of(folder)


def is_ignored(folder: Path, project: Path) -> bool:
    """By the rules of a project around it. Git takes a folder with a tracked file for not ignored."""
    if folder == project or not _repository_of(project):
        return False
    return git(project, "check-ignore", "--quiet", "--", f"./{folder.relative_to(project)}") is not None


def _repository_of(folder: Path) -> Path | None:
    """One of dotfiles in the home folder does not count."""
    top = git(folder, "rev-parse", "--show-toplevel")
    repository = Path(top.removesuffix("\n")) if top else None
    return None if repository and holds_home(repository) else repository


def holds_home(folder: Path) -> bool:
    return Path.home().resolve().is_relative_to(folder.resolve())


def git(folder: Path, *arguments: str) -> str | None:
    """None if git is not installed, or fails."""
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(done.stdout)


@dataclass(frozen=True)
class ByGit:
    ignored: frozenset[str]

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        return path in self.ignored

    def within(self, folder: Path) -> Ignoring:
        """A submodule, or any other repository in this one, has its own rules."""
        return ignoring_in(folder) if (folder / ".git").exists() else self


@dataclass(frozen=True)
class ByFiles:
    rules: tuple[tuple[Path, GitIgnoreSpec], ...]  # by their folders, from the innermost outwards

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        for folder, patterns in self.rules:
            verdict = patterns.check_file(path.removeprefix(f"{folder}/") + "/" * is_folder).include
            if verdict is not None:
                return verdict
        return False

    def within(self, folder: Path) -> Ignoring:
        return ignoring_in(folder) if (folder / ".git").exists() else self.with_file_of(folder)

    def with_file_of(self, folder: Path) -> "ByFiles":
        if not (file := folder / ".gitignore").is_file():
            return self
        lines = file.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
        return ByFiles(((folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines))), *self.rules))


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed line, where the library would refuse the whole file."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True
