"""Setting up a connection to PostgreSQL, and getting another after the server's restart.

Django and Channels replace a broken connection at the start of each request or message. Threads and commands
that keep theirs for longer do it here.
"""

import math
import select
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.db import Error, OperationalError, connection

LONGEST_WAIT = 20.0  # seconds for a lock, as on SQLite
LONGEST_SILENCE = 10.0  # seconds inside a transaction
# The SQLSTATEs of a lost connection, our own silence, a deadlock, a lock that never came, and a shutdown.
CUT_OFF = ("08", "25P03", "40P01", "55P03", "57P")

# None while the server answers. A process that has never reached it does not wait for it.
_give_up_at: float | None = -math.inf


def set_up(connection: Any, **signal: Any) -> None:
    """Receives `connection_created`."""
    global _give_up_at
    if connection.vendor != "postgresql":
        return
    from psycopg.types.string import StrDumperUnknown  # only the extra `scale` has it

    class WithoutNul(StrDumperUnknown):
        """PostgreSQL's text cannot hold a NUL, but jobs print them and requests search for them."""

        def dump(self, text: str) -> Any:
            return super().dump(text.replace("\0", "\ufffd"))

    connection.connection.adapters.register_dumper(str, WithoutNul)
    # A frozen process loses its locks no later than its lease, whether it sends nothing or reads nothing.
    silence = round(1000 * min(LONGEST_SILENCE, settings.ROUNDHOUSE_LEASE_SECONDS))
    with connection.cursor() as cursor:
        cursor.execute(
            f"""SET default_transaction_isolation = 'read committed';
            SET lock_timeout = {round(1000 * LONGEST_WAIT)};
            SET idle_in_transaction_session_timeout = {silence};
            SET tcp_user_timeout = {silence}"""
        )
    _give_up_at = None


def was_cut_off(error: Exception) -> bool:
    """Whether PostgreSQL ended work that was not itself at fault, and that may succeed next time."""
    state = getattr(error.__cause__, "sqlstate", "")
    if state is None:  # the driver's own error
        return isinstance(error, OperationalError)
    return isinstance(error, Error) and state.startswith(CUT_OFF)


def wait_for_database() -> None:
    """Replaces this thread's connection if it is broken, and waits for the server if that is down."""
    global _give_up_at
    if connection.vendor != "postgresql" or connection.in_atomic_block or _is_connected():
        return None
    while True:
        connection.close()
        try:
            return connection.ensure_connection()
        except OperationalError:
            _give_up_at = deadline = _give_up_at or time.monotonic() + settings.DATABASE_PATIENCE
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


@contextmanager
def skipped_if_cut_off() -> Iterator[None]:
    """Around one pass of a loop that polls, so that the loop outlasts a restart of the server."""
    try:
        yield
    except Error as error:
        if not was_cut_off(error):
            raise
        wait_for_database()


def _is_connected() -> bool:
    """Costs no round trip: between transactions the server speaks only to hang up."""
    if connection.connection is None or connection.connection.closed:
        return False
    socket = select.poll()
    socket.register(connection.connection, select.POLLIN)
    return not socket.poll(0)
