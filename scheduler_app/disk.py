"""A full disk, which files and each database report in their own way, as one error."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.conf import settings

from scheduler_app.errors import RoundhouseError

SQLITE_FULL = ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")  # the second as it opens, even only to read
POSTGRESQL_FULL = "53100"


class DiskFull(RoundhouseError):
    def __init__(self, where: object) -> None:
        super().__init__(f"The disk of {where} is full. Make room on it, then try again.")


def as_disk_full(error: BaseException) -> DiskFull | None:
    """Also looks at what led to `error`, which may blame something else, such as the zip being unpacked."""
    if isinstance(error, DiskFull):
        return error
    home = settings.ROUNDHOUSE_HOME
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        # A failed write does not name its file, and uploads and zips pass through the temporary folder.
        scratch = Path(tempfile.gettempdir())
        return DiskFull(home if scratch.stat().st_dev == home.stat().st_dev else f"{home} or {scratch}")
    if getattr(error, "sqlite_errorname", "") in SQLITE_FULL:
        return DiskFull(home)
    if getattr(error, "sqlstate", "") == POSTGRESQL_FULL:
        return DiskFull("the PostgreSQL server")
    return as_disk_full(error.__context__) if error.__context__ else None


@contextmanager
def noticing_full_disk() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if full := as_disk_full(error):
            raise full from None
        raise
