"""Finds the index files under a folder, and the logs beside them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from scheduler_app.reports.formats import natural
from scheduler_app.spec.archive import is_visible

INDEX = "index"
LOG_FOLDERS = {
    "training": ("train_log",),
    "profiled": ("train_log", "profiler_log"),
    "profiler": ("profiler_log",),
}
NOT_CASES = {"train_log", "profiler_log", "mail.html"}
IMPLEMENT_TYPES = ("static_graph", "dynamic_graph", "dynamic_to_static")
VERSION = r"(v?\d.*|develop(?:[-_.].*)?)"


@dataclass(frozen=True)
class LogFolder:
    """What the benchmark system leaves of one batch."""

    home: Path  # This folder holds train_log/ and profiler_log/.
    index: Path

    @property
    def named_facts(self) -> dict[str, str]:
        """What a name like log_VERSION or VERSION/IMPLEMENT_TYPE says."""
        if self.home.name in IMPLEMENT_TYPES:
            version = re.fullmatch(f"(?:log_)?{VERSION}", self.home.parent.name)
            return {"implement_type": self.home.name} | ({"framework": version[1]} if version else {})
        version = re.fullmatch(f"log_{VERSION}", self.home.name)
        return {"framework": version[1]} if version else {}

    def files(self) -> Iterator[Path]:
        """Includes any folder that cannot be listed, so that the attempt to read it reports why."""
        unlisted: list[OSError] = []
        for parent, folders, names in os.walk(self.index, onerror=unlisted.append):
            folders[:] = sorted(filter(_may_be_a_case, folders), key=natural)
            yield from (Path(parent, name) for name in sorted(filter(_may_be_a_case, names), key=natural))
        yield from (Path(error.filename) for error in unlisted)

    def log(self, kind: str, name: str) -> Path | None:
        """Everyone who can sign in will read it, so no link may lead out of the batch."""
        for folder in LOG_FOLDERS[kind]:
            path = self.home / folder / name
            if os.path.isfile(path) and self.holds(path):  # noqa: PTH113 (Path.is_file raises for odd names)
                return path
        return None

    def holds(self, path: Path) -> bool:
        return os.path.realpath(path).startswith(os.path.join(self.home, ""))  # noqa: PTH118


def find_folders(root: Path) -> list[LogFolder]:
    """`root` is a batch, a folder of batches at any depth, an index/ itself, or just some index files."""
    if root.name == INDEX:
        return [LogFolder(root.parent, root)]
    found = []
    for parent, folders, _ in os.walk(root):
        if INDEX in folders:
            found.append(LogFolder(Path(parent), Path(parent, INDEX)))
        folders[:] = sorted((name for name in folders if name != INDEX and _may_be_a_case(name)), key=natural)
    return found or [LogFolder(root, root)]


def _may_be_a_case(name: str) -> bool:
    return is_visible(name) and name not in NOT_CASES
