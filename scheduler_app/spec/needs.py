"""What the readers of requirements.txt and pyproject.toml find out.

pip and uv read those files on the node. Here we learn only what must be known sooner: which files they will
want, which torch they will choose, and whether a credential would be stored.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from scheduler_app.errors import BadInput, LineError
from scheduler_app.spec.recipe import Recipe, credentials_refusal, has_credentials
from scheduler_app.text import decode

MAX_BYTES = 16 << 20
TORCH_AND_KIN = ("torch", "torchvision", "torchaudio")
CUDA_INDEX = re.compile(r"/(cu\d{3})\b")


@dataclass
class Needs:
    within: Path | None  # No file outside it is read, since a zip may have been uploaded.
    dependencies: list[str] = field(default_factory=list)
    recipe: Recipe = field(default_factory=Recipe)
    file: Path | None = None  # the requirements that pip is handed
    files: list[Path] = field(default_factory=list)  # These must go along, and so must the packages.
    packages: list[Path] = field(default_factory=list)

    def may_read(self, path: Path) -> bool:
        return not self.within or Path(os.path.realpath(path)).is_relative_to(self.within.resolve())

    def note_pins(self, lines: Iterable[str]) -> None:
        for requirement in filter(None, map(parsed, lines)):
            if requirement.name.lower() in TORCH_AND_KIN and str(requirement) not in self.recipe.pins:
                self.recipe.pins.append(str(requirement))

    def note_index(self, url: str) -> None:
        if found := CUDA_INDEX.search(url):
            self.recipe.cuda = found[1]


def parsed(line: str) -> Requirement | None:
    try:
        return Requirement(line)
    except InvalidRequirement:
        return None


def text_in(path: Path, refusal: str = credentials_refusal()) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path.name} is over the limit of 16 MiB. List only what the code needs.", "job")
    text = decode(path.read_bytes(), path.name)
    for number, line in enumerate(text.splitlines(), start=1):
        if has_credentials(line):
            raise LineError(path.name, number, refusal, "job")
    return text
