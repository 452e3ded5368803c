"""The data folder, made on first use and private to the user."""

import os
import secrets
import sys
from pathlib import Path
from typing import NoReturn

from filelock import FileLock


def open_home(path: Path) -> Path:
    home = path.expanduser().resolve()
    try:
        home.mkdir(parents=True, exist_ok=True)
        if home.stat().st_mode & 0o007:
            home.chmod(0o700)
        problem = "" if os.access(home, os.R_OK | os.W_OK | os.X_OK) else "you may not write to it"
    except FileExistsError:
        problem = "it is a file"
    except OSError as error:
        problem = str(error.strerror)
    if problem:
        _refuse(home, problem)
    return home


def generated_once(path: Path, *, size: int) -> str:
    """The random text kept in `path`, made now if there is none yet."""
    try:
        if _is_missing(path):  # otherwise not even a lock is written, as the disk may be full
            with FileLock(path.with_name("generate.lock")):
                if _is_missing(path):
                    path.touch(mode=0o600)
                    path.write_text(secrets.token_hex(size))
        return path.read_text().strip()
    except OSError as error:
        _refuse(path.parent, str(error.strerror))


def _is_missing(path: Path) -> bool:
    return not path.exists() or not path.stat().st_size


def _refuse(home: Path, problem: str) -> NoReturn:
    sys.exit(f"Cannot keep data in {home}: {problem}. Set ROUNDHOUSE_HOME to a folder of your own.")
