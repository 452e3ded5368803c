"""A job's PEP 723 header. One that is almost right is read or refused, and never passed over."""

import re
import tomllib
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from scheduler_app.errors import BadInput, LineError
from scheduler_app.spec.parameters import as_json
from scheduler_app.spec.recipe import credentials_refusal, has_credentials
from scheduler_app.spec.settings import Settings, plain_name, with_plain_names

OPENING = re.compile(r"#\s*///\s*script", re.I)
CLOSING = re.compile(r"#\s*///")
STANDARD_KEYS = ("dependencies", "requires_python", "tool")


@dataclass(frozen=True)
class Header:
    dependencies: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    has_dependencies: bool = False  # even an empty list of them


def read_header(entry: str, source: str) -> Header:
    if not (lines := _block(entry, source)):
        return Header()
    first = min(lines)
    try:
        # Blank lines in front make TOML count lines as the file does.
        return _header(as_json(tomllib.loads("\n" * (first - 1) + "\n".join(lines.values()) + "\n")))
    except BadInput as error:
        keys = {plain_name(line.partition("=")[0].strip("[] ")): number for number, line in lines.items()}
        line = keys.get(error.field or "", first)
        cause = str(error)
    except (ValueError, TypeError, RecursionError) as error:
        problem, _, place = str(error).partition(" (at ")
        line = int(found[1]) if (found := re.match(r"line (\d+)", place)) else first
        cause = f"{problem}. Write TOML: each key once, text in straight quotes, numbers like 0.01."
    raise LineError(entry, line, f"In the header: {cause}", "job")


def _block(entry: str, source: str) -> dict[int, str]:
    """The header's TOML by line number, with its opening line left blank."""
    lines: dict[int, str] = {}
    closed = False
    for number, line in enumerate(source.replace("\xa0", " ").split("\n"), start=1):
        line = line.rstrip()
        if OPENING.fullmatch(line):
            if lines:
                raise LineError(entry, number, "a second header starts here. Join the two.", "job")
            lines[number] = ""
        elif lines and not closed:
            if line and not line.startswith("#"):
                break
            closed = bool(CLOSING.fullmatch(line))
            lines[number] = "" if closed else line[1:].removeprefix(" ")
    if lines and not closed:
        raise LineError(entry, min(lines), "this header has no end. Close it with the line `# ///`.", "job")
    return lines


def _header(table: dict[str, Any]) -> Header:
    table = with_plain_names(table)
    if stray := next((key for key in table if key not in STANDARD_KEYS), None):
        advice = "Give `dependencies` first, then `[tool.roundhouse]` with settings below it."
        raise BadInput(f"{stray} means nothing here. {advice}", stray)
    own = _table(_table(table, "tool"), "roundhouse")
    if "dependencies" in own:
        raise BadInput("Move dependencies above [tool.roundhouse].", "dependencies")
    Settings.parse(own, partial=True)
    if any(map(has_credentials, _texts(table, "dependencies"))):
        raise BadInput(credentials_refusal(), "dependencies")
    try:
        dependencies = [str(Requirement(line)) for line in _texts(table, "dependencies")]
        return Header(dependencies, own, "dependencies" in table)
    except InvalidRequirement as error:
        raise BadInput(f'Write each dependency like "peft>=0.10". {error}', "dependencies") from None


def _table(parent: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := parent.get(key, {}), dict):
        raise BadInput(f"{key} must be a table. Write [tool.roundhouse] on a line of its own.", key)
    return with_plain_names(table)


def _texts(table: dict[str, Any], key: str) -> list[str]:
    given = table.get(key, [])
    texts = given if isinstance(given, list) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise BadInput(f'{key} takes a list of texts, as in ["a", "b"].', key)
    return texts
