"""Makes the database ready before a command uses it."""

import logging

from django.conf import settings
from django.core.management import call_command
from django.db import OperationalError, connection
from django.db.migrations.executor import MigrationExecutor
from django.utils import timezone
from filelock import FileLock

from scheduler_app.errors import RoundhouseError
from scheduler_app.models import Installation, clock

CLOCK_TOLERANCE = 5.0  # seconds
logger = logging.getLogger(__name__)


class Unreachable(RoundhouseError):
    pass


def prepare() -> None:
    if connection.vendor == "sqlite":
        return _migrate_if_needed()
    _check_server()
    _migrate_if_needed()
    return _check_data_folder()


def _migrate_if_needed() -> None:
    # Two first commands at once would otherwise both create the tables.
    with FileLock(settings.ROUNDHOUSE_HOME / "migrate.lock"):
        executor = MigrationExecutor(connection)
        if executor.migration_plan(executor.loader.graph.leaf_nodes()):
            call_command("migrate", verbosity=0, interactive=False)


def _check_server() -> None:
    try:
        tables = connection.introspection.table_names()
    except OperationalError as error:
        cause = str(error).splitlines()[0]
        raise Unreachable(f"Cannot use the database of DATABASE_URL: {cause}") from None
    # Many programs read DATABASE_URL, so a shell may well have one that was not meant for us.
    foreign = set(tables) - {"django_migrations", *connection.introspection.django_table_names()}
    if foreign and Installation._meta.db_table not in tables:
        raise RoundhouseError(
            f"DATABASE_URL names the database {connection.settings_dict['NAME']}, which holds another "
            f"program's table {min(foreign)}. Name an empty one, or unset it to use SQLite."
        )
    before = timezone.now()
    theirs = clock.now()
    after = timezone.now()
    if (apart := max(before - theirs, theirs - after).total_seconds()) > CLOCK_TOLERANCE:
        logger.warning("This host's clock is %.0f s off the database's. Set both by NTP.", apart)


def _check_data_folder() -> None:
    """A scheduler with a folder of its own would fail every run that it claimed."""
    ours = settings.ROUNDHOUSE_INSTALLATION
    known, _ = Installation.objects.get_or_create(pk=1, defaults={"name": ours})
    if known.name != ours:
        raise RoundhouseError(
            f"This database belongs with another data folder than {settings.ROUNDHOUSE_HOME}. "
            f"Set ROUNDHOUSE_HOME to the shared one, whose file `installation` reads {known.name}."
        )
