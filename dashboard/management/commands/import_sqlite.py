import sqlite3
from contextlib import closing
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.db.migrations.recorder import MigrationRecorder

from scheduler_app.errors import BadInput
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.models import Batch, Coordinator, Experiment, Installation, Node
from scheduler_app.models.coordinators import process_start


class Command(RoundhouseCommand):
    help = "Copy the data folder's SQLite database into the empty PostgreSQL one of DATABASE_URL."

    def handle(self, *args: Any, **options: Any) -> None:
        path = settings.ROUNDHOUSE_HOME / "roundhouse.sqlite3"
        if connection.vendor != "postgresql":
            raise BadInput("Set DATABASE_URL to the PostgreSQL database that is to take the records.")
        if not path.exists():
            raise BadInput(f"There is no {path}. Set ROUNDHOUSE_HOME to the data folder that has one.")
        with closing(sqlite3.connect(path, timeout=20)) as source, transaction.atomic():
            source.execute("BEGIN IMMEDIATE")
            _check(source)
            tables = set(connection.introspection.django_table_names()) - {Installation._meta.db_table}
            for table in tables:  # foreign keys are checked at the commit
                connection.cursor().execute(f'DELETE FROM "{table}"')
            rows = sum(_copy(source, table) for table in tables)
        self.stdout.write(f"Copied {rows:,} rows. {path} is unchanged, and unused while DATABASE_URL is set.")


def _check(source: sqlite3.Connection) -> None:
    if any(model.objects.exists() for model in (User, Experiment, Node, Batch, Coordinator)):
        raise BadInput("The PostgreSQL database is in use already. Name a new, empty one in DATABASE_URL.")
    applied = set(source.execute("SELECT app, name FROM django_migrations"))
    if applied != set(MigrationRecorder(connection).applied_migrations()):
        raise BadInput("The SQLite database is of another version. Run `status` without DATABASE_URL first.")
    for pid, start in source.execute(f"SELECT pid, process_start FROM {Coordinator._meta.db_table}"):
        if process_start(pid) == start:
            raise BadInput(f"Process {pid} is still using the SQLite database. Stop it first.")


def _copy(source: sqlite3.Connection, table: str) -> int:
    rows = source.execute(f'SELECT * FROM "{table}"')
    count = 0
    columns = ", ".join(f'"{column[0]}"' for column in rows.description)
    with connection.cursor() as cursor:
        with cursor.copy(f'COPY "{table}" ({columns}) FROM STDIN') as copy:
            for row in rows:
                copy.write_row(
                    [value.replace("\0", "\ufffd") if type(value) is str else value for value in row]
                )
                count += 1
        # Not the highest id that is left: the history still knows those of deleted experiments.
        for (last,) in source.execute("SELECT seq FROM sqlite_sequence WHERE name = ? AND seq > 0", [table]):
            cursor.execute("SELECT setval(pg_get_serial_sequence(%s, 'id'), %s)", [table, last])
    return count
