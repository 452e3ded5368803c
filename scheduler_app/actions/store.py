"""Files kept by their hash."""

import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from scheduler_app.disk import noticing_full_disk
from scheduler_app.models import Experiment, Job
from scheduler_app.models.jobs import stored_file

DIGEST = re.compile("[0-9a-f]{64}")
UNUSED_SECONDS = 86400  # for which what no experiment uses is kept, as a form may be open on it


@contextmanager
def draft() -> Iterator[Path]:
    """A path to write to, on the store's file system."""
    folder = stored_file("")
    with noticing_full_disk():
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix="draft-") as scratch:
            yield Path(scratch, "file")


def keep(path: Path) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        os.fsync(file.fileno())
    path.replace(stored_file(digest))
    return digest


def drop_if_unused(digest: str) -> None:
    if digest and not (Job.objects.filter(digest=digest) or Experiment.objects.filter(init_digest=digest)):
        stored_file(digest).unlink(missing_ok=True)


@contextmanager
def dropped_on_failure(digest: str) -> Iterator[None]:
    """Around the storing of the row that is to name a file just kept."""
    try:
        yield
    except Exception:
        drop_if_unused(digest)
        raise


def drop_leftovers() -> None:
    """A process that was killed leaves its draft behind, or a file that no row names."""
    named = {
        *Job.objects.values_list("digest", flat=True),
        *Experiment.objects.exclude(init_digest="").values_list("init_digest", flat=True),
    }
    for path in stored_file("").glob("*"):
        with suppress(OSError):  # its owner has just removed it
            if path.name in named or time.time() - path.stat().st_mtime <= UNUSED_SECONDS:
                continue
            if path.name.startswith("draft-"):
                shutil.rmtree(path)
            elif DIGEST.fullmatch(path.name):
                path.unlink()
