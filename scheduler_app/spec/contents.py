"""What is known of a snapshot beside its files: where the code starts in it, and what stayed behind."""

import posixpath
import shlex
from collections import defaultdict
from enum import StrEnum
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from scheduler_app.protocol.files import stays_inside
from scheduler_app.protocol.messages import storable
from scheduler_app.protocol.outside import is_in_the_way, name_for
from scheduler_app.spec.data import is_under
from scheduler_app.units import counted, size

MAX_LEFT_BEHIND = 500
MAX_HELD_NAMES = 100
NAMES_SHOWN = 4


def _inside(folder: str) -> str:
    if folder != "." and not (stays_inside(folder) and folder.isprintable()):
        raise ValueError("it must be a folder of the project, with a plain name")
    return folder


Text = Annotated[str, Field(max_length=4096), AfterValidator(storable)]
Folder = Annotated[Text, AfterValidator(_inside)]


class Reason(StrEnum):
    """Those that matter most come first."""

    LARGE = "too large to go unasked"
    LINK = "a link that leads out of the project"
    KEY = "a private key"
    SECRET = "named like a secret"
    IGNORED = "ignored by git"
    UNNAMED = "not imported or named"
    HIDDEN = "hidden"
    ENVIRONMENT = "a virtual environment"


class LeftBehind(BaseModel):
    path: Text  # from the snapshot's top
    why: Reason
    is_folder: bool = False
    holds: list[Text] | None = Field(None, max_length=MAX_HELD_NAMES)  # a folder's names, unless it has many


class Layout(BaseModel):
    """Folders of the snapshot."""

    start: Folder = "."  # the working folder
    package: Folder | None = None  # It has pyproject.toml or setup.py.
    python_path: list[Folder] = Field([], max_length=100)

    def from_top(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.start, path))

    def place_of_data(self, name: str) -> str:
        """Its name in the snapshot. Data that is too far above to keep its path gets only its own name."""
        place = name_for(self.from_top(name))
        is_possible = stays_inside(place) and not is_in_the_way(place) and not is_under(self.start, place)
        return place if is_possible else self.from_top(posixpath.basename(name))

    def from_start(self, path: str) -> str:
        anchor = "/top" * 10  # Either may begin with a few steps up.
        return posixpath.relpath(f"{anchor}/{path}", f"{anchor}/{self.start}")


class Contents(BaseModel):
    project: Text = ""  # the name of its folder, if a whole one went
    files: int = Field(0, ge=0, lt=2**53)
    size: int = Field(0, ge=0, lt=2**53)
    asked_for: list[Text] = Field([], max_length=MAX_LEFT_BEHIND)  # These went only because they were named.
    left_behind: list[LeftBehind] = Field([], max_length=MAX_LEFT_BEHIND)


def fix_for(left: LeftBehind, layout: Layout) -> str:
    path = layout.from_start(left.path)
    if posixpath.basename(path).startswith(".env") or path.endswith(".env"):
        return f"Pass its variables with --env NAME, or send it with --include {shlex.quote(path)}."
    if path.rpartition("/")[2] in (".", ".."):
        return "If it is needed, name it with --include or --data."
    if left.why in (Reason.LARGE, Reason.LINK):
        return f"If it is needed, add --data {shlex.quote(path)}."
    return f"If it is needed, add --include {shlex.quote(path)}, or --data if it is large."


def summary_of(contents: Contents, layout: Layout) -> dict[str, str]:
    """By heading. It is empty for a job that went whole, and for a snapshot of an earlier format."""
    if not contents.files:
        return {}
    going = f"{counted(contents.files, 'file')}, {size(contents.size)}"
    if contents.project:
        going = f"{contents.project}/ ({going})"
    if contents.asked_for:
        going += f", with {_some([layout.from_start(path) for path in contents.asked_for])} as named"
    if layout.start != ".":
        going += f", starting in {layout.start}/"
    by_reason = defaultdict(list)
    for left in contents.left_behind:
        by_reason[left.why].append(layout.from_start(left.path) + "/" * left.is_folder)
    staying = "; ".join(f"{_some(paths)} ({why})" for why, paths in by_reason.items())
    return {"Goes along": going, "Stays behind": staying} if staying else {"Goes along": going}


def _some(paths: list[str]) -> str:
    more = f" and {len(paths) - NAMES_SHOWN:,} more" if len(paths) > NAMES_SHOWN else ""
    return ", ".join(paths[:NAMES_SHOWN]) + more
