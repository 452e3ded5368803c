import os
import re
from contextlib import suppress
from pathlib import Path

from scheduler_app.backends.cloud.vast.errors import AccountError
from scheduler_app.text import decode_leniently


def account_key() -> tuple[str, str]:
    """The key and where it was found, looked for where the official client keeps it."""
    key, source = _find()
    if not re.fullmatch(r"[!-~]+", key):
        raise AccountError(f"The vast.ai key in {source} is not one word of plain characters. Copy it again.")
    return key, source


def _find() -> tuple[str, str]:
    if key := os.environ.get("VAST_API_KEY", "").strip():
        return key, "VAST_API_KEY"
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    for path in (config / "vastai" / "vast_api_key", Path.home() / ".vast_api_key"):
        with suppress(OSError):
            if key := decode_leniently(path.read_bytes()).strip():
                return key, str(path)
    raise AccountError(
        "There is no vast.ai key. Make one under Keys in vast.ai's console, then export it as VAST_API_KEY "
        "or save it in ~/.config/vastai/vast_api_key. To rehearse without one, run the `standin` command."
    )
