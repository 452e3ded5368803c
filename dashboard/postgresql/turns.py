"""Transactions take turns, by one advisory lock.

So what a transaction has read stays true until it commits, ids commit in order, and nothing deadlocks.
Reads outside a transaction never wait.
"""

import logging
import time
from contextlib import suppress

import psycopg
from django.conf import settings

LOCK = 0x526F756E
LONGEST_WAIT = 20.0  # as on SQLite
logger = logging.getLogger(__name__)

BEGIN = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = %s;
    SELECT pg_advisory_xact_lock({LOCK});
    SET LOCAL lock_timeout = DEFAULT
"""
# Waiting for its client covers one that sends nothing, and one that reads no more of an answer.
END_SILENT_HOLDER = f"""
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND objid = {LOCK} AND granted AND datname = current_database()
        AND wait_event_type = 'Client' AND state_change < clock_timestamp() - make_interval(secs => %s)
"""


def begin(connection: psycopg.Connection) -> None:
    """Waits for the turn, and takes it from a frozen process before other coordinators' leases run out."""
    silence = min(8.0, 0.4 * settings.ROUNDHOUSE_LEASE_SECONDS)
    deadline = time.monotonic() + LONGEST_WAIT
    while True:
        try:
            # In short waits, or each connection of a frozen process would get the turn and sit on it.
            connection.execute(BEGIN, [round(silence / 4 * 1000)])
            return
        except BaseException as error:
            with suppress(psycopg.Error):
                connection.rollback()
            if not isinstance(error, psycopg.errors.LockNotAvailable) or time.monotonic() > deadline:
                raise
        if connection.execute(END_SILENT_HOLDER, [silence]).fetchall():
            logger.warning("Another process fell silent inside a transaction, which was rolled back.")
