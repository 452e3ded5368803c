"""What Django loads: its own backend, with one writer at a time, and connections that outlast a restart."""

import select
import time
from collections.abc import Callable
from typing import Any

import psycopg
from django.conf import settings
from django.db import transaction
from django.db.backends.postgresql import base

from dashboard.postgresql import turns, values

WRITES = ("INSERT", "UPDATE", "DELETE")


class DatabaseWrapper(base.DatabaseWrapper):
    """One thread's connection."""

    ops_class = values.Operations
    data_types = base.DatabaseWrapper.data_types | values.COLUMN_TYPES
    data_types_suffix = base.DatabaseWrapper.data_types_suffix | values.COLLATIONS
    data_type_check_constraints = base.DatabaseWrapper.data_type_check_constraints | values.CHECKS

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.execute_wrappers.append(self._write_in_turn)
        self._has_connected = False
        self._give_up_at: float | None = None

    def _start_transaction_under_autocommit(self) -> None:
        """`atomic` calls this, as it does for SQLite's BEGIN IMMEDIATE."""
        with self.wrap_database_errors:
            turns.begin(self.connection)

    def _write_in_turn(self, execute: Callable[..., Any], sql: str, *rest: Any) -> Any:
        if self.in_atomic_block or not sql.startswith(WRITES):
            return execute(sql, *rest)
        with transaction.atomic(self.alias):
            return execute(sql, *rest)

    def close_if_health_check_failed(self) -> None:
        """Django calls this before each statement. Between transactions a server speaks only to hang up."""
        if self.connection is None or self.in_atomic_block or not self.autocommit:
            return
        if not self.connection.closed:
            socket = select.poll()
            socket.register(self.connection, select.POLLIN)
            if not socket.poll(0):
                return
        self.close()

    def get_new_connection(self, conn_params: dict[str, Any]) -> psycopg.Connection:
        """Work that is under way waits for the server's return. A new command or request fails at once."""
        while True:
            try:
                connection = super().get_new_connection(conn_params)
                break
            except psycopg.OperationalError:
                self._give_up_at = self._give_up_at or time.monotonic() + settings.DATABASE_PATIENCE
                if not self._has_connected or time.monotonic() > self._give_up_at:
                    raise
                time.sleep(0.5)
        self._has_connected, self._give_up_at = True, None
        connection.adapters.register_dumper(str, values.TextDumper)
        return connection
