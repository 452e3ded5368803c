"""The `roundhouse` command."""

import os
import sys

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
        migrate_if_needed()
    execute_from_command_line()


def migrate_if_needed() -> None:
    from django.conf import settings
    from django.core.management import call_command
    from django.db import connection
    from django.db.migrations.executor import MigrationExecutor
    from filelock import FileLock

    # Two first commands at once would otherwise both create the tables.
    with FileLock(settings.ROUNDHOUSE_HOME / "migrate.lock"):
        executor = MigrationExecutor(connection)
        if executor.migration_plan(executor.loader.graph.leaf_nodes()):
            call_command("migrate", verbosity=0, interactive=False)
