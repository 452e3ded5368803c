"""The images and texts among a run's files, as series by step.

A node wrote them, so a name proves nothing: an image is served only if its first bytes are a raster format's.
"""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from scheduler_app.models import JobRun
from scheduler_app.protocol.contract import LOGGED_SAMPLE
from scheduler_app.reports.run.files import file_in

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
NOT_SAMPLES = ("vocab.txt", "merges.txt", "requirements.txt")  # saved with models
RASTER_TYPES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}
MOST_IMAGE_BYTES = 32 << 20
MOST_CHARACTERS = 20_000
MOST_POSITIONS = 200  # of a slider
COUNTED = re.compile(r"(step|iter|epoch|round)[a-z]*[-_= ]?([0-9]{1,12})(?![0-9])", re.IGNORECASE)
LAST_NUMBER = re.compile(r"()(?<![0-9])([0-9]{1,12})(?=[^0-9]*$)")


@dataclass(frozen=True)
class Series:
    name: str
    is_image: bool
    unit: str  # what its numbers count, or "" if the names do not say
    files: list[tuple[int, str]]  # each with its number, in order


def sample_series(run: JobRun) -> list[Series]:
    """Those of `run.log` first."""
    found: dict[tuple[bool, str, bool, str], list[tuple[int, str]]] = defaultdict(list)
    root = str(run.files_folder)
    for parent, _, names in os.walk(root):
        for name in names:
            if (image := is_image(name)) or _is_text(name):
                path = f"{parent}/{name}"[len(root) + 1 :]
                is_other, title, unit, number = _place_of(path)
                found[is_other, title, image, unit].append((number, path))
    return [Series(*key[1:], _spread(sorted(files))) for key, files in sorted(found.items())]


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def read_sample(run: JobRun, name: str) -> tuple[bytes, str] | None:
    """Its content and media type, unless it is no sample that may be shown."""
    try:
        if not (path := file_in(run.files_folder, name)):
            return None
        return _read_image(path) if is_image(name) else _read_text(path) if _is_text(path.name) else None
    except (OSError, ValueError):
        return None


def _is_text(name: str) -> bool:
    return name.lower().endswith(".txt") and name not in NOT_SAMPLES


def _place_of(path: str) -> tuple[bool, str, str, int]:
    if logged := LOGGED_SAMPLE.fullmatch(path):
        return False, unquote(logged["name"]), "step", int(logged["step"])
    if not (match := [None, *COUNTED.finditer(path)][-1] or LAST_NUMBER.search(path)):
        return True, path, "", 0
    return True, f"{path[: match.start(2)]}*{path[match.end(2) :]}", match[1].lower(), int(match[2])


def _spread(files: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Evenly, and in a way that changes little as more come."""
    stride = 1 << ((len(files) - 1) // MOST_POSITIONS).bit_length()
    return [*files[:-1:stride], files[-1]]


def _read_image(path: Path) -> tuple[bytes, str] | None:
    if path.stat().st_size > MOST_IMAGE_BYTES:
        return None
    content = path.read_bytes()
    kinds = (kind for kind, start in RASTER_TYPES.items() if re.match(start, content, re.DOTALL))
    return next(((content, kind) for kind in kinds), None)


def _read_text(path: Path) -> tuple[bytes, str]:
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(MOST_CHARACTERS) + ("\n… Download the file for the rest." if file.read(1) else "")
    return text.encode(), "text/plain; charset=utf-8"
