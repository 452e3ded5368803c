"""A little disk space held back, so that a full disk still lets a run record why it ended."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from django.conf import settings

SIZE = 8 << 20


def _path() -> Path:
    return Path(settings.ROUNDHOUSE_HOME, "reserve")


def disk_is_full() -> bool:
    return shutil.disk_usage(settings.ROUNDHOUSE_HOME).free < SIZE // 8


def hold() -> None:
    with suppress(OSError):
        if not _path().exists() and shutil.disk_usage(settings.ROUNDHOUSE_HOME).free > 2 * SIZE:
            _path().write_bytes(os.urandom(SIZE))  # zeros would take no room on a disk that compresses


def spend() -> bool:
    """False if there was none left."""
    with suppress(OSError):
        _path().unlink()
        return True
    return False
