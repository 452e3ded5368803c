"""Files kept by their hash."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scheduler_app.models.jobs import stored_file


@contextmanager
def draft() -> Iterator[Path]:
    """A path to write to, on the store's file system."""
    folder = stored_file("")
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix="draft-") as scratch:
        yield Path(scratch, "file")


def keep(path: Path) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        os.fsync(file.fileno())
    path.replace(stored_file(digest))
    return digest
