"""The entries of the `data` setting: PATH, NAME=PATH, or NAME=upload:DIGEST."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from scheduler_app.errors import BadInput
from scheduler_app.spec.parameters import as_json

MAX_ENTRIES = 100
UPLOAD = re.compile(r"upload:([0-9a-f]{64})")


def as_data_entries(given: Any) -> Any:
    """YAML, TOML and JSON may also map names to paths."""
    items = [given] if isinstance(given, str | dict | os.PathLike) else given
    if not isinstance(items, list | tuple):
        return given
    entries: list[Any] = []
    for item in items:
        if isinstance(item, dict):
            if not all(isinstance(path, str | os.PathLike) for path in item.values()):
                raise ValueError("each name takes one path. Write it as text")
            entries += [f"{name}={path}" for name, path in item.items()]
        else:
            entries.append(os.fspath(item) if isinstance(item, os.PathLike) else item)
    return entries


def checked_data(entries: list[str]) -> list[str]:
    """Checks the entries for pydantic, which expects a ValueError."""
    if len(entries) > MAX_ENTRIES:
        raise ValueError(f"it is over the limit of {MAX_ENTRIES} entries. Name a folder that holds them")
    for entry in as_json(entries):
        name, path = split(entry)
        if not path or not entry.isprintable():
            raise ValueError("write PATH or NAME=PATH, without control characters")
        if "://" in path:
            raise ValueError("it takes a file or folder. Download a URL in prepare(), or in the script")
        if name is None and UPLOAD.fullmatch(path):
            raise ValueError("an upload needs a name. Write NAME=upload:DIGEST")
        if name is not None and not is_near(name):
            raise ValueError("NAME is a path within the working folder, such as tokens.bin or data/train")
    return list(dict.fromkeys(entries))


def split(entry: str) -> tuple[str | None, str]:
    """A path with = in it, as Parquet's partitions have, is written from ./ or /."""
    name, equals, path = entry.partition("=")
    is_located = path.startswith(("/", "upload:"))  # as `as_setting` writes it
    is_path = entry.startswith(("./", "/", "~")) or (entry.startswith("../") and not is_located)
    return (name.strip(), path.strip()) if equals and not is_path else (None, entry)


def is_near(name: str) -> bool:
    """Inside the working folder, or after some steps up from it."""
    return is_inside(re.sub(r"^(\.\./)+", "", name))


def is_inside(name: str) -> bool:
    parts = PurePosixPath(name).parts
    fits = len(name) <= 1000 and all(len(os.fsencode(part)) <= 255 for part in parts)
    return bool(parts) and fits and not name.startswith("/") and ".." not in parts


def located(entries: Iterable[str], base: Path, folder: Path | None = None) -> dict[str, str]:
    """Each entry's absolute path or upload, by its name in the working folder.

    Paths are relative to `base`. What lies in the job's own `folder` keeps its place there.
    """
    found: dict[str, str] = {}
    for entry in entries:
        name, given = split(entry)
        # Links are not resolved, so that they keep their names.
        path = os.path.abspath(base / os.path.expanduser(given))  # noqa: PTH100, PTH111
        if name is None:
            own = os.path.relpath(path, folder) if folder else given
            if own == "." or os.path.normpath(given) == ".":
                advice = "Name a file or folder within it, or write NAME=PATH."
                raise BadInput(f"data cannot be {given}, the working folder itself. {advice}", "data")
            names = (own, os.path.expanduser(given), Path(path).name)  # noqa: PTH111
            name = next((other for other in names if is_inside(other)), "")
            if own == os.path.normpath(given) and is_near(own):  # The code will look for it by that path.
                name = own
            if not name or "=" in name:
                raise BadInput(f"data needs a plain name for {given}. Write NAME={given}.", "data")
        name = str(PurePosixPath(name))
        place = given if UPLOAD.fullmatch(given) else path
        for other in found:
            if (is_under(name, other) or is_under(other, name)) and (other, found[other]) != (name, place):
                advice = "Leave one out, or give it a name of its own: NAME=PATH."
                raise BadInput(f"Two entries of data would appear at {min(name, other)}. {advice}", "data")
        found[name] = place
    return found


def with_header(header: Mapping[str, Any], folder: Path, given: Mapping[str, str]) -> dict[str, str]:
    """A job's header names paths from its own folder. What is `given` replaces them name by name."""
    return laid_over(located(as_data_entries(header.get("data", [])), folder, folder), given)


def laid_over(earlier: Mapping[str, str], later: Mapping[str, str]) -> dict[str, str]:
    """`../tokens.bin` also appears as `tokens.bin`, so it replaces that too."""
    replaced = {PurePosixPath(name).name for name in later if name.startswith("../")}
    return {name: place for name, place in earlier.items() if name not in replaced} | dict(later)


def is_under(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def as_setting(places: dict[str, str]) -> list[str]:
    return [f"{name}={place}" for name, place in places.items()]
