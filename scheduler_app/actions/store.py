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

from django.db import transaction

from scheduler_app.disk import noticing_full_disk
from scheduler_app.models import Experiment, Job
from scheduler_app.models.jobs import stored_file
from scheduler_app.models.locks import lock_key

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


@contextmanager
def locked() -> Iterator[None]:
    """A transaction during which nobody else adds or removes a job or a file."""
    with transaction.atomic():
        lock_key("store")
        yield


@contextmanager
def keeping(path: Path) -> Iterator[str]:
    """Moves a draft into the store, and gives its digest to a transaction that stores a row to name it."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        os.fsync(file.fileno())
    try:
        with locked():
            path.replace(stored_file(digest))
            yield digest
    except Exception:
        drop_if_unused(digest)
        raise


@locked()
def drop_if_unused(digest: str) -> None:
    if digest and not (Job.objects.filter(digest=digest) or Experiment.objects.filter(init_digest=digest)):
        stored_file(digest).unlink(missing_ok=True)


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
                drop_if_unused(path.name)
