"""The `roundhouse` command."""

import gc
import os
import sys

from scheduler_app import __version__
from scheduler_app.errors import RoundhouseError
from scheduler_app.management.overview import overview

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
        if sys.argv[1] not in NEEDS_NO_DATABASE:
            from dashboard import database

            database.prepare()
    except RoundhouseError as error:
        sys.exit(f"Error: {error}")

    from django.core.management import execute_from_command_line

    execute_from_command_line()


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
