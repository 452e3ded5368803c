"""The entries of the `env` setting: NAME for a secret, and NAME=VALUE for an ordinary variable.

No refusal here repeats a value, since it may be a secret that was typed by mistake.
"""

import re
from typing import Any

MAX_ENTRIES = 1000
MAX_VALUE_LENGTH = 8192
NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# Only whole words count, so that TOKENIZERS_PARALLELISM and MAX_TOKENS are not taken for secrets.
SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORDS?|PASSWD|PASSPHRASE|CREDENTIALS?|(API|ACCESS|PRIVATE|SECRET)KEY"
    r"|(^|_)(KEY|PASS|PWD|PAT|AUTH|AUTHORIZATION|COOKIE|WEBHOOK))\d*(_|$)",
    re.IGNORECASE,
)
PASSWORD_IN_URL = re.compile(r"://[^\s/:@]*:[^\s/@]+@")
ANOTHER_ENTRY = re.compile(r", *[A-Z_][A-Z\d_]*=")


def as_entries(given: Any) -> Any:
    """YAML, TOML and JSON may also map names to values, where a name with none is a secret."""
    items = [given] if isinstance(given, str | dict) else given
    if not isinstance(items, list):
        return given
    entries = []
    for item in items:
        entries += [_entry(*pair) for pair in item.items()] if isinstance(item, dict) else [item]
    return entries


def checked(entries: list[str]) -> list[str]:
    """Checks the entries for pydantic, which expects a ValueError."""
    if len(entries) > MAX_ENTRIES:
        raise ValueError(f"it is over the limit of {MAX_ENTRIES:,} variables. Put them in the job's files")
    by_name: dict[str, str] = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if name.strip() != name:  # The user wrote NAME = VALUE, with spaces.
            name = name.strip()
            value = value.strip()
        if not NAME.fullmatch(name):
            raise ValueError("write NAME=VALUE, or only the NAME of a secret, in letters, digits and _")
        if name == "VAST_API_KEY":
            raise ValueError("the vast.ai key is never sent to a node, whose owner could spend your credit")
        if equals:
            _check_plain(name, value)
        if by_name.setdefault(name, name + equals + value) != name + equals + value:
            raise ValueError(f"it gives {name} twice. Remove one")
    return list(by_name.values())


def _entry(name: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError("a variable takes one value. Write it as text, in quotes")
    return name if value is None else f"{name}={str(value).lower() if isinstance(value, bool) else value}"


def _check_plain(name: str, value: str) -> None:
    if len(value) > MAX_VALUE_LENGTH:
        raise ValueError(f"{name} is over the limit of {MAX_VALUE_LENGTH:,} characters. Put it in a file")
    if SECRET_NAME.search(name) or PASSWORD_IN_URL.search(value):
        raise ValueError(
            f"give only the variable's name, and export its value. {name} looks like a secret, "
            "and NAME=VALUE is stored and shown"
        )
    if not value.isprintable():
        raise ValueError(f"the value of {name} holds a line break or a control character. Remove it")
    if ANOTHER_ENTRY.search(value):
        raise ValueError(f"another variable follows {name} after a comma. Give each on its own")
