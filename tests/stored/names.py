"""Prints this version's public names: python -m tests.stored.names > tests/stored/N.names.txt

Each line is a subject, a colon, and its names. Add a file for each release, and never remake an older one.
The JSON keys are those of the answers about the data folder in 1.zip.
"""

import io
import json
import os
import pkgutil
import re
import shutil
import tempfile
import textwrap
from argparse import ArgumentParser
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

STORED = Path(__file__).with_name("1.zip")
PACKAGES = ("dashboard", "scheduler_app")
DOCUMENTED = [
    "dashboard.asgi:application",
    "dashboard.manage:main",
    "dashboard.settings:DATABASES",
    "dashboard.settings:ROUNDHOUSE_HOME",
    "scheduler_app.consumers:SchedulerConsumer",
    "scheduler_app.reports.tables:Table",
]
VARIABLE = re.compile(r'"((?:ROUNDHOUSE|VAST|RAY|DATABASE|REDIS|XDG)_[A-Z_]+)"')
JSON_COMMANDS = ["status", "status 1"]
JSON_ROUTES = ["experiments", "experiments/1", "nodes", "train/v2/runs"]
JSON_ROUTES += [f"runs/1.2/{part}" for part in ("events", "metrics", "output")]


def commands():
    from django.core.management import get_commands, load_command_class

    ours = sorted((name, app) for name, app in get_commands().items() if app.startswith(PACKAGES))
    parsers = {name: load_command_class(app, name).create_parser("", name) for name, app in ours}
    shared = set.intersection(*(set(parser._option_string_actions) for parser in parsers.values()))
    yield "every command", shared
    for name, parser in parsers.items():
        for subject, flags in _flags(f"command {name}", parser):
            yield subject, set(flags) - shared


def _flags(subject: str, parser: ArgumentParser):
    yield subject, parser._option_string_actions
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for verb, inner in action.choices.items():
                yield from _flags(f"{subject} {verb}", inner)
        elif action.choices:
            yield subject, [f"{flag}={choice}" for flag in action.option_strings for choice in action.choices]


def environment():
    """The variables that the code names and the manual describes."""
    manual = "".join(path.read_text() for path in Path("docs").glob("*.md"))
    for package in PACKAGES:
        for path in Path(package).rglob("*.py"):
            yield "environment", [name for name in VARIABLE.findall(path.read_text()) if name in manual]


def jobs():
    from scheduler_app.protocol.contract import COMMON_ARGUMENTS, FUNCTIONS
    from scheduler_app.spec.settings import Settings

    yield "YAML keys", Settings.model_fields
    for name, field in Settings.model_json_schema()["properties"].items():
        if "enum" in field:
            yield f"values of {name}", field["enum"]
    yield "arguments of every job function", COMMON_ARGUMENTS
    yield from ((f"job function {name}", arguments) for name, arguments in FUNCTIONS.items())


def routes():
    from django.contrib import admin
    from django.contrib.admindocs.views import extract_views_from_urlpatterns
    from django.urls import get_resolver

    from dashboard.api.urls import api
    from dashboard.asgi import websocket_urlpatterns

    paths = [view[1] for view in extract_views_from_urlpatterns(get_resolver().url_patterns)]
    yield "pages", ["/" + re.sub("<.*?>", "*", path) for path in paths if not re.match("admin/|api/", path)]
    yield "admin", [model._meta.label for model in admin.site._registry]
    yield "websockets", [str(route.pattern) for route in websocket_urlpatterns]
    for path, methods in api.get_openapi_schema()["paths"].items():
        for method, described in methods.items():
            query = [
                parameter["name"]
                for parameter in described.get("parameters", [])
                if parameter["in"] == "query"
            ]
            yield f"{method.upper()} {re.sub('{.*?}', '*', path)}", query


def models():
    from django.apps import apps

    for model in apps.get_models():
        if model.__module__.startswith(PACKAGES):
            yield f"model {model._meta.label}", [field.name for field in model._meta.get_fields()]


def importable():
    from scheduler_app import models

    yield "from scheduler_app.models import", models.__all__
    for name in DOCUMENTED:
        with suppress(ImportError, AttributeError):
            pkgutil.resolve_name(name)
            yield "documented", [name]


def json_keys(token: str):
    from django.core.management import call_command
    from django.test import Client

    for command in JSON_COMMANDS:
        call_command(*command.split(), "--json", stdout=(printed := io.StringIO()))
        yield from _keys(f"JSON of {command} --json ", json.loads(printed.getvalue()))
    client = Client(headers={"Authorization": f"Bearer {token}", "Host": "localhost"})
    for route in JSON_ROUTES:
        yield from _keys(f"JSON of /api/{route} ", client.get(f"/api/{route}").json())


def _keys(subject: str, value):
    if isinstance(value, list):
        for inner in value:
            yield from _keys(subject, inner)
    elif isinstance(value, dict):
        yield subject.strip(), list(value)
        for key, inner in value.items():
            if key != "settings":  # These are the YAML keys, and test_stored.py compares their values.
                yield from _keys(f"{subject}.{key}", inner)


def read(text: str) -> dict[str, set[str]]:
    entries = (line.partition(":") for line in text.replace("\n ", " ").splitlines())
    return {subject: set(names.split()) for subject, _, names in entries}


def main() -> None:
    import django

    with tempfile.TemporaryDirectory() as stored:
        shutil.unpack_archive(STORED, stored)
        os.environ.update(ROUNDHOUSE_HOME=f"{stored}/home", DJANGO_SETTINGS_MODULE="dashboard.settings")
        django.setup()
        from dashboard import database

        database.prepare()
        token = json.loads(Path(stored, "expected.json").read_text())["token"]
        found = defaultdict(set)
        for kind in (commands(), environment(), jobs(), routes(), models(), importable(), json_keys(token)):
            for subject, names in kind:
                found[subject].update(names)
    wrapper = textwrap.TextWrapper(110, subsequent_indent="    ", break_on_hyphens=False)
    for subject, names in found.items():
        print(wrapper.fill(f"{subject}: {' '.join(sorted(names))}"))


if __name__ == "__main__":
    main()
