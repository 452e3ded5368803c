"""The `roundhouse` command."""

import os
import sys

from scheduler_app.errors import RoundhouseError
from scheduler_app.management.overview import overview

NEEDS_NO_DATABASE = {"", "help", "--help", "-h", "check", "init", "makemigrations", "migrate"}


def main() -> None:
    if sys.argv[1:] in ([], ["help"], ["--help"], ["-h"]):
        print(overview())
        return
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")
    try:
        import django
        from django.core.management import execute_from_command_line
    except ImportError:
        sys.exit("Django is not installed here. Run scripts/setup, then: source .venv/bin/activate")

    if "".join(sys.argv[1:2]) not in NEEDS_NO_DATABASE:
        django.setup()
        from dashboard import database

        try:
            database.prepare()
        except RoundhouseError as error:
            sys.exit(f"Error: {error}")
    execute_from_command_line()
