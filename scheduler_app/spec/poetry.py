"""Writes Poetry's tables as pip's requirements."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from scheduler_app.errors import BadInput
from scheduler_app.spec.needs import parsed

CLAUSE = re.compile(r"(\^|~=|~|[<>!=]=|[<>=])? *(\d[^\s,|]*)")


def dependencies_of(table: dict[str, Any]) -> Iterator[str]:
    """Those of `[tool.poetry]` that are neither optional nor a path."""
    listed = table.get("dependencies")
    for name, given in listed.items() if isinstance(listed, dict) else ():
        for choice in given if isinstance(given, list) else [given]:
            wish = choice if isinstance(choice, dict) else {"version": choice}
            if name.lower() == "python" or wish.get("optional") or "path" in wish:
                continue
            if not (requirement := parsed(_requirement(name, wish))):
                advice = 'Write each dependency like peft = "^0.10".'
                raise BadInput(f"In pyproject.toml, a node cannot install `{name:.80}`. {advice}", "job")
            yield str(requirement)


def versions_in(locked: list[dict[str, Any]]) -> list[str]:
    """Of the packages of a lock that come from an index, in one version for all machines."""
    counts = Counter(str(package.get("name")) for package in locked)
    pins = []
    for package in locked:
        source = package.get("source")
        is_from_index = not isinstance(source, dict) or source.get("type") == "legacy"
        pin = parsed(f"{package.get('name')}=={package.get('version')}")
        if pin and is_from_index and counts[pin.name] == 1:
            pins.append(str(pin))
    return pins


def _requirement(name: str, wish: dict[str, Any]) -> str:
    extras = wish.get("extras")
    text = f"{name}[{','.join(map(str, extras))}]" if isinstance(extras, list) else name
    if "git" in wish:
        revision = wish.get("rev") or wish.get("tag") or wish.get("branch")
        text += f" @ git+{wish['git']}" + f"@{revision}" * bool(revision)
        text += f"#subdirectory={wish.get('subdirectory')}" * ("subdirectory" in wish)
    elif "url" in wish:
        text += f" @ {wish['url']}"
    else:
        text += ",".join(operator + version for operator, version in _bounds(wish.get("version", "")))
    markers = [
        f"python_version {operator} '{version}'" for operator, version in _bounds(wish.get("python", ""))
    ]
    if "platform" in wish:
        markers.append(f"sys_platform == '{wish['platform']}'")
    if "markers" in wish:
        markers.append(f"({wish['markers']})")
    return f"{text} ; {' and '.join(markers)}" if markers else text


def _bounds(constraint: Any) -> Iterator[tuple[str, str]]:
    """pip knows no alternatives, so the last one is taken, which is the newest as a rule."""
    for operator, version in CLAUSE.findall(str(constraint).rpartition("|")[2]):
        if operator not in ("^", "~"):
            yield ("==" if operator in ("", "=") else operator), version
            continue
        parts = [int(part) for part in re.findall(r"\d{1,9}", version)[:3]]
        first_above_zero = next((index for index, part in enumerate(parts) if part), len(parts) - 1)
        last = first_above_zero if operator == "^" else min(1, len(parts) - 1)
        yield ">=", version
        yield "<", ".".join(map(str, [*parts[:last], parts[last] + 1]))
