"""The `roundhouse` command."""

import gc
import os
import sys

from scheduler_app import __version__
from scheduler_app.errors import RoundhouseError, suggestion
from scheduler_app.management.overview import overview, typed

NEEDS_NO_DATABASE = {"help", "--help", "-h", "check", "init", "makemigrations", "migrate"}


def main() -> None:
    if sys.argv[1:] in ([], ["help"], ["--help"], ["-h"]):
        print(overview())
        return
    if sys.argv[1:] in (["version"], ["--version"]):  # Django would give its own
        print(f"Roundhouse {__version__}")
        return
    try:
        _load_django()
        _check_command(sys.argv[2] if sys.argv[1] == "help" and sys.argv[2] != "--commands" else sys.argv[1])
        if sys.argv[1] not in NEEDS_NO_DATABASE:
            from dashboard import database

            database.prepare()
    except RoundhouseError as error:
        sys.exit(f"Error: {error}")

    from django.core.management import execute_from_command_line

    execute_from_command_line()


def _check_command(name: str) -> None:
    """Django would exit with 1, which here means that a run failed."""
    from django.core.management import get_commands

    if name not in {*get_commands(), *NEEDS_NO_DATABASE}:
        hint = suggestion(name, get_commands())
        print(f"Error: There is no command {name!r}.{hint} `{typed('--help')}` lists them.", file=sys.stderr)
        sys.exit(2)


def _load_django() -> None:
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")
    try:
        import django
    except ImportError:
        sys.exit("Django is not installed here. Run scripts/setup, then: source .venv/bin/activate")

    # What is imported stays for good. Searching it for garbage would take a quarter of a short command.
    gc.disable()
    django.setup()
    gc.freeze()
    gc.enable()
