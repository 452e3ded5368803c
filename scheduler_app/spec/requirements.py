"""Reads a requirements.txt as far as the coordinator must.

A plain list of packages becomes the outline's dependencies, so that a node which has them all builds nothing.
Any other file is handed to pip as it is.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from scheduler_app.errors import LineError
from scheduler_app.spec.needs import Needs, parsed, text_in
from scheduler_app.spec.packages import note_package
from scheduler_app.spec.project import absolute
from scheduler_app.spec.recipe import VARIABLE

REQUIREMENTS = "requirements.txt"
NAMING_OPTION = re.compile(
    r"""(?:--(requirement|constraint|editable|find-links)|-([rcef]))[ =]*["']?(?P<value>.+?)["']?"""
)
LOCAL = re.compile(
    r"(?:[\w.-]+ *@ *)?(?:file:)?(?P<path>.+?)(?:#.*?)?(?:\[(?P<extras>.*)\])? *(?P<marker>;.*)?"
)
NOT_HERE = re.compile(r".*(://|\$\{)|(.*file:)?[/~]|\w+\+\w+@")  # on the network, or at a path of the node's
TORCH_WHEEL = re.compile(r"://\S+/(torch|torchvision|torchaudio)-(\d[^-/]*)-\S+\.whl")
MAX_LOCATION = 2000
ARCHIVES = (".whl", ".zip", ".tar.gz", ".tgz", ".tar.bz2")


def read_requirements(path: Path, needs: Needs) -> None:
    reader = _Reader(needs, path.parent)
    reader.read(path, is_constraint=False)
    if reader.is_plain:
        needs.dependencies = reader.listed
        return
    needs.recipe.source = "file"
    needs.file = path
    needs.files += reader.files
    needs.note_pins([*reader.listed, *reader.constraints])
    if _names_torch(reader.constraints) and not _names_torch(reader.listed):
        needs.dependencies = ["torch"]  # A constraint binds only what is asked for.


class _Reader:
    def __init__(self, needs: Needs, start: Path) -> None:
        self.needs = needs
        self.start = start  # pip runs here
        self.listed: list[str] = []
        self.constraints: list[str] = []
        self.files: list[Path] = []
        self.is_plain = True
        self._open: list[Path] = []

    def read(self, path: Path, *, is_constraint: bool) -> None:
        self.files.append(path)
        self._open.append(path.resolve())
        for number, line in _lines(text_in(path)):
            try:
                self._take(line, path.parent, is_constraint=is_constraint)
            except _Unusable as error:
                raise LineError(path.name, number, str(error), "job") from None
        self._open.pop()

    def _take(self, line: str, folder: Path, *, is_constraint: bool) -> None:
        if names := VARIABLE.findall(line):
            self.needs.recipe.variables += names
            self.is_plain = False
        if line.startswith("-"):
            self._take_option(line, folder)
            return
        text, *options = map(str.strip, line.split(" --"))
        requirement = None if text.endswith(ARCHIVES) and "://" not in text else parsed(text)
        if requirement and not (requirement.url or "").startswith(("file:", ".")):
            (self.constraints if is_constraint else self.listed).append(str(requirement))
            self.is_plain &= not options
        else:
            self._take_location(text)

    def _take_option(self, line: str, folder: Path) -> None:
        self.needs.note_index(line)
        option = NAMING_OPTION.fullmatch(line)
        letter = (option[1] or option[2])[0] if option else ""
        value = option["value"] if option else ""
        self.is_plain &= letter == "r"
        if letter == "e":
            self._take_location(value.partition(" --")[0].strip())
        elif letter == "f" and not NOT_HERE.match(value):
            self._take_links(value.removeprefix("file:"), folder)
        elif letter in ("r", "c") and ("://" in value or "${" in value):
            self.is_plain = False
        elif letter in ("r", "c"):
            path = self._found(folder, value)
            if path.resolve() in self._open or not path.is_file():
                raise _Unusable(f"{value} cannot be read from here. Name another file of requirements.")
            self.read(path, is_constraint=letter == "c")

    def _take_links(self, value: str, folder: Path) -> None:
        place = self._found(folder if os.path.lexists(folder / value) else self.start, value)
        archives = (path for path in sorted(place.glob("*")) if path.name.endswith(ARCHIVES))
        self.files += archives if place.is_dir() else [place]

    def _take_location(self, text: str) -> None:
        self.is_plain = False
        if len(text) > MAX_LOCATION:
            raise _Unusable("it is too long for a path or a URL. Write lines like peft>=0.10.")
        if wheel := TORCH_WHEEL.search(text):
            self.needs.note_pins([f"{wheel[1]}=={unquote(wheel[2])}"])
        local = LOCAL.fullmatch(text)
        if not local or NOT_HERE.match(text):
            return
        if local["marker"] and not os.path.lexists(self.start / local["path"]):
            return
        path = self._found(self.start, local["path"])
        if path.is_dir():
            note_package(path, self.needs, extras=re.findall(r"[\w.-]+", local["extras"] or ""))
        else:
            self.files.append(path)

    def _found(self, folder: Path, name: str) -> Path:
        path = absolute(folder / name)
        if "\0" not in name and not self.needs.may_read(path):
            raise _Unusable("it names a file outside the zip. Put it inside.")
        if not os.path.exists(path):  # noqa: PTH110 (it never raises)
            advice = "Write lines like peft>=0.10, or name a file or folder that is there."
            raise _Unusable(f"a node cannot install `{name:.80}`. {advice}")
        return path


class _Unusable(Exception):
    """What is wrong with a line."""


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Without comments, and joined where they end in a backslash."""
    line = ""
    for number, part in enumerate([*text.splitlines(), ""], start=1):
        line += re.sub(r"(^|\s)#.*", "", part.replace("\t", " ")).strip()
        if line.endswith("\\"):
            line = f"{line[:-1]} "
            continue
        if line.strip():
            yield number, line.strip()
        line = ""


def _names_torch(lines: list[str]) -> bool:
    return any(requirement.name.lower() == "torch" for requirement in filter(None, map(parsed, lines)))
