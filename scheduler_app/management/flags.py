"""A flag for each setting, made from the Settings model. Values stay text until Settings reads them."""

import argparse
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args, get_origin

from scheduler_app.errors import BadInput
from scheduler_app.spec.settings import Settings, plain_name

RENAMED = {"params": "param"}
PLACEHOLDERS = {
    "params": "NAME=VALUE",
    "sweep": "NAME=A,B",
    "data": "[NAME=]PATH",
    "include": "PATTERN",
    "env": "NAME[=VALUE]",
    "init_from": "ID|FILE",
    "best": "METRIC:max|min",
    "mem": "GIB",
    "budget": "USD",
    "max_price": "USD",
}


def add_setting_flags(
    parser: argparse.ArgumentParser, names: Iterable[str], *, defaults: Mapping[str, Any] | None = {}
) -> None:
    """The help shows each setting's default, or the one in `defaults`. With None it shows none."""
    groups: dict[str, argparse._ArgumentGroup] = {}
    for name in names:
        field = Settings.model_fields[name]
        title = Settings.group_of(name)
        group = groups[title] = groups.get(title) or parser.add_argument_group(title)
        help = (field.description or "").replace("%", "%%")
        options: dict[str, Any] = {"metavar": _placeholder(name)}
        if field.annotation is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif isinstance(field.default, dict | list):
            options["action"] = "append"
            help += " (repeatable)"
        elif defaults is not None and (default := defaults.get(name, field.default)) is not None:
            help += f" ({default:g})" if isinstance(default, float) else f" ({default})"
        flag = RENAMED.get(name, name).replace("_", "-")
        group.add_argument(f"--{flag}", dest=name, help=help, **options)
        if "_" in name:  # The spelling of YAML, with underscores, works as a flag too.
            group.add_argument(f"--{name}", dest=name, help=argparse.SUPPRESS, **options)


def given_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: options[name] for name in Settings.model_fields if options.get(name) is not None}
    for name in given:
        if isinstance(Settings.model_fields[name].default, dict):
            given[name] = _assignments(name, given[name])
    for name in given.get("sweep", {}):
        if plain_name(name) in given or name in given.get("params", {}):
            raise BadInput(f"{name} is both swept and given one value. Remove one of the two.", "sweep")
    return given


def as_flags(given: Mapping[str, Any]) -> list[str]:
    """The reverse of `given_settings`."""
    words = []
    for name, value in given.items():
        flag = RENAMED.get(name, name).replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            several = [f"{key}={entry}" for key, entry in value.items()] if isinstance(value, dict) else value
            for word in map(str, several if isinstance(several, list) else [value]):
                words += [f"--{flag}={word}"] if word.startswith("-") else [f"--{flag}", word]
    return words


def _assignments(setting: str, texts: list[str]) -> dict[str, str]:
    flag = RENAMED.get(setting, setting)
    values: dict[str, str] = {}
    for text in texts:
        name, equals, value = map(str.strip, text.partition("="))
        if not name or not equals:
            raise BadInput(
                f"--{flag} {text} needs a name and a value: --{flag} {_placeholder(setting)}.", setting
            )
        if name in values:
            raise BadInput(
                f"--{flag} gives {name} twice. To try several values: --sweep {name}=a,b.", setting
            )
        values[name] = value
    return values


def _placeholder(name: str) -> str:
    annotation = Settings.model_fields[name].annotation
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation))
    numeric = re.search(r"\b(int|float)\b", str(annotation))
    return PLACEHOLDERS.get(name) or ("N" if numeric else "TEXT")
