"""The clock of leases is the database's, since those of two hosts may differ."""

from datetime import datetime, timedelta

from django.conf import settings
from django.db import connection
from django.utils import timezone


def now() -> datetime:
    return _now_and_start()[0]


def lease_end() -> datetime:
    return now() + timedelta(seconds=settings.ROUNDHOUSE_LEASE_SECONDS)


def has_run_out(lease_until: datetime) -> bool:
    """No lease can be renewed while the database is down, so its restart gives each a new term."""
    present, started = _now_and_start()
    if started and lease_until > started - timedelta(seconds=settings.DATABASE_PATIENCE):
        lease_until = max(lease_until, started + timedelta(seconds=settings.ROUNDHOUSE_LEASE_SECONDS))
    return lease_until < present


def _now_and_start() -> tuple[datetime, datetime | None]:
    if connection.vendor == "sqlite":
        return timezone.now(), None
    with connection.cursor() as cursor:
        cursor.execute("SELECT clock_timestamp(), pg_postmaster_start_time()")
        return cursor.fetchone()
