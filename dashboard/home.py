"""The data folder, made on first use and private to the user."""

import secrets
from pathlib import Path

from filelock import FileLock


def open_home(path: Path) -> Path:
    home = path.expanduser().resolve()
    home.mkdir(parents=True, exist_ok=True)
    if home.stat().st_mode & 0o007:
        home.chmod(0o700)
    return home


def generated_once(path: Path, *, size: int) -> str:
    """The random text kept in `path`, made now if there is none yet."""
    with FileLock(path.with_name("generate.lock")):
        if not path.exists() or not path.stat().st_size:
            path.touch(mode=0o600)
            path.write_text(secrets.token_hex(size))
        return path.read_text().strip()
