"""Whoever typed a command, and the files on their machine."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path

from django.contrib.auth.models import User

from roundhouse.client.files import copy_files
from scheduler_app.errors import BadInput, RoundhouseError

INPUT_SUFFIXES = (".py", ".yaml", ".yml", ".zip")


class Needs(Enum):
    """What a command asks of a user of a server elsewhere. It is what the pages ask for the same deed."""

    VIEWER = auto()
    OWNER = auto()  # of the experiment that the command's `id` names; staff own them all
    OWNER_WITH_BACKEND = auto()  # who may also still use its backend
    RENTER = auto()
    STAFF = auto()


class Caller:
    """One who is at this machine, and so is staff. dashboard/hosted_command.py has one elsewhere."""

    user: User | None = None

    @property
    def is_remote(self) -> bool:
        return self.user is not None

    @property
    def is_staff(self) -> bool:
        return self.user is None or self.user.is_staff

    def check(self, needs: Needs, id: str | None) -> None:
        """Refuses one who lacks what a command `needs`, for the experiment or run `id`."""

    def is_file(self, path: Path) -> bool:
        return path.exists() and not path.is_dir()

    def writable(self, name: str) -> Path:
        """Refuses a file that could not be written, before any work goes into it. Leaves nothing behind."""
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        try:
            if path.is_dir() or name.endswith("/"):
                raise BadInput(f"{name or '.'} is a folder. Name a file in it.")
            if not path.parent.is_dir():
                raise BadInput(f"Cannot write {name}: there is no folder {path.parent}. Make it first.")
            if path.suffix.lower() in INPUT_SUFFIXES and path.exists():
                raise BadInput(
                    f"{name} looks like a job or its settings, and would be overwritten. Choose another name."
                )
            if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
                raise BadInput(
                    f"Cannot write {name}: it is read-only, or no ordinary file. Choose another name."
                )
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise BadInput(f"Cannot write {name}: {error.strerror}. Choose another place.") from None
        return path

    @contextmanager
    def reading(self, source: Path, most_bytes: int) -> Iterator[Path]:
        """Gives the path at which to read their file or folder. The limit is for one that must be sent."""
        yield source

    @contextmanager
    def writing(self, target: Path) -> Iterator[Path]:
        """Gives the path at which to make their file or folder."""
        with explained(target):
            yield target

    def copy_folder(self, source: Path, target: Path) -> None:
        with explained(target):
            copy_files(source, target)


@contextmanager
def explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RoundhouseError(f"Cannot write {target}: {error.strerror or error}.") from None
